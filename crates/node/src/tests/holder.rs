//! What `--ignore` covers.

use super::fixtures::*;
use crate::holder::{Holder, HolderKind};
use crate::place::Place;

#[test]
fn ignore_covers_an_unknown_holder_by_its_own_id_or_its_services() {
    let cases = [
        (Some(WEB), WEB, true),
        (Some(PROXY), PROXY, true),
        (Some(PROXY), WEB, true),
        (Some(WEB), PROXY, false),
        (Some(WEB), "another", false),
        (None, "", false),
    ];
    for (id, ignored, is_covered) in cases {
        let holder = Holder::unknown(id, "web", "");
        assert_eq!(holder.is_ignored_by(&[ignored.into()]), is_covered, "{id:?} by {ignored}");
    }
}

#[test]
fn ignore_has_no_effect_on_what_was_seen_to_hold_the_token() {
    for kind in [HolderKind::Agent, HolderKind::Stream, HolderKind::Service, HolderKind::Check] {
        assert!(!Holder::new(kind, Some(WEB), "web", "").is_ignored_by(&[WEB.into()]), "{kind:?}");
    }
}

#[test]
fn a_socket_goes_by_its_task_and_its_allocation_or_by_its_unit() {
    let (task, unit) = (place("web"), Place { allocation: None, task: "web".into() });
    assert_eq!([task.id(), task.to_string()], ["0e0e0e0e/web", "web in 0e0e0e0e"]);
    assert_eq!([unit.id(), unit.to_string()], ["unit/web", "web"]);
}
