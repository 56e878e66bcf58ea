//! When a mark is set, looked at and taken back.

use std::time::{Duration, Instant};

use keeper_core::consul::ConsulError;
use keeper_host::consul::mark::Mark;

use super::fixtures::*;
use crate::inventory::Inventory;
use crate::marks::{self, MarkFailure, Schedule, Step};

/// A `node` command that has `web` to move. Its times are seconds since its start.
struct Command {
    schedule: Schedule,
    start: Instant,
}

impl Command {
    fn new() -> Self {
        Self { schedule: Schedule::default(), start: Instant::now() }
    }

    fn time(&self, second: u64) -> Instant {
        self.start + Duration::from_secs(second)
    }

    /// Takes the step that is due, which has `result`.
    fn look(
        &mut self,
        node: &Inventory,
        second: u64,
        result: Result<(), ConsulError>,
    ) -> Option<Step> {
        let now = self.time(second);
        let (step, _) = self.schedule.steps(node, &marks::due(node, &[token("old")]), now).pop()?;
        self.schedule.on_done(&key(WEB), step, result, now);
        Some(step)
    }
}

fn unmarked() -> Inventory {
    node().with_services_on("old")
}

fn marked(mark: Mark) -> Inventory {
    unmarked().with_saved(WEB, |web| web.mark = Some(mark))
}

/// The pauses between the first tries, if each has `result` and leaves no mark.
fn pauses(result: Result<(), ConsulError>) -> Vec<u64> {
    let (mut command, node) = (Command::new(), unmarked());
    let tries = (0..1200).filter(|second| command.look(&node, *second, result.clone()).is_some());
    tries.take(12).collect::<Vec<_>>().windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[test]
fn a_mark_that_nomad_leaves_standing_is_taken_back_after_75_s_and_tried_ever_less_often() {
    let (mut command, mut node) = (Command::new(), unmarked());
    let mut steps = Vec::new();
    for second in 0..800 {
        let Some(step) = command.look(&node, second, Ok(())) else { continue };
        node = if step == Step::Mark { marked(Mark::ByNodeCommand) } else { unmarked() };
        steps.push((second, step));
    }
    assert_eq!(steps[..2], [(0, Step::Mark), (75, Step::Unmark)]);
    let marks: Vec<u64> = steps.iter().step_by(2).map(|(second, _)| *second).collect();
    assert!(marks[1] >= 150 && marks[2] - marks[1] > marks[1], "{steps:?}");
}

#[test]
fn a_refused_mark_is_tried_ever_less_often_up_to_five_minutes() {
    assert_eq!(pauses(Err(answer(403))), [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]);
}

#[test]
fn an_outage_does_not_lengthen_the_pause() {
    assert_eq!(pauses(Err(answer(500))), [2; 11]);
}

#[test]
fn a_mark_that_goes_without_moving_the_service_is_tried_ever_less_often() {
    let pauses = pauses(Ok(()));
    assert!(pauses[..8].is_sorted_by(|earlier, later| earlier < later), "{pauses:?}");
}

#[test]
fn a_restart_of_nomad_or_a_new_token_in_its_file_ends_the_pause() {
    let restarted = unmarked().with_nomad(|nomad| nomad.agent.pid = 9);
    let down = |next| unmarked().with_next_token(next);
    for (before, after) in [(unmarked(), restarted), (down("new"), down("next"))] {
        let mut command = Command::new();
        command.look(&before, 0, Err(answer(403)));
        assert_eq!(command.look(&before, 0, Ok(())), None);
        assert_eq!(command.look(&after, 0, Ok(())), Some(Step::Mark));
    }
}

#[test]
fn a_waiting_mark_is_guarded_only_if_its_service_may_lose_something() {
    let waiting = || marked(Mark::ByNodeCommand);
    let step = |node| Command::new().look(&node, 0, Ok(()));
    assert_eq!(step(waiting()), None);
    assert_eq!(step(waiting().with_check(WEB, "by-hand", NONE)), Some(Step::Guard));
    assert_eq!(
        step(waiting().with_saved(PROXY, |it| it.has_tag_override = true)),
        Some(Step::Guard)
    );
}

#[test]
fn guarding_a_mark_does_not_prolong_it() {
    let node = marked(Mark::ByNodeCommand).with_saved(WEB, |web| web.has_tag_override = true);
    let mut command = Command::new();
    let steps = [0, 74, 75].map(|second| command.look(&node, second, Ok(())).unwrap());
    assert_eq!(steps, [Step::Guard, Step::Guard, Step::Unmark]);
    assert!(command.schedule.failure(&key(WEB)) == Some(&MarkFailure::Unanswered));
}

#[test]
fn a_keepers_mark_is_never_taken_back_and_after_75_s_is_guarded_rarely() {
    let node = marked(Mark::ByKeeper).with_saved(WEB, |web| web.has_tag_override = true);
    let mut command = Command::new();
    let steps = [0, 75, 76, 149, 150].map(|second| command.look(&node, second, Ok(())));
    assert_eq!(steps, [Some(Step::Guard), Some(Step::Guard), None, None, Some(Step::Guard)]);
}

#[test]
fn a_command_knows_its_own_marks_also_after_a_restart_of_nomad() {
    let (mut setter, mut other) = (Command::new(), Command::new());
    setter.look(&unmarked(), 0, Ok(()));
    let restarted = marked(Mark::ByNodeCommand).with_nomad(|nomad| nomad.agent.pid = 9);
    setter.look(&restarted, 1, Ok(()));
    other.look(&restarted, 1, Ok(()));
    assert!(setter.schedule.is_own(&key(WEB)));
    assert!(!other.schedule.is_own(&key(WEB)));
}

#[test]
fn a_failure_is_remembered_until_a_mark_is_set() {
    let mut command = Command::new();
    command.look(&unmarked(), 0, Err(answer(403)));
    assert!(command.schedule.failure(&key(WEB)) == Some(&MarkFailure::Failed(answer(403))));
    assert_eq!(command.schedule.next(), Some(command.time(1)));
    command.look(&unmarked(), 1, Ok(()));
    assert!(command.schedule.failure(&key(WEB)).is_none());
}

#[test]
fn nothing_is_left_to_do_once_the_service_has_moved() {
    let mut command = Command::new();
    command.look(&unmarked(), 0, Ok(()));
    assert_eq!(command.look(&node(), 30, Ok(())), None);
    assert_eq!(command.schedule.next(), None);
}
