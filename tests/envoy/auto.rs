//! By default a new token gets a hot restart only where that costs nothing.

use lab::lasting::Lasting;
use lab::process::is_running;
use lab::*;

/// Supplies a token, deletes the one before it, and waits for the verdict that it stays in place.
#[track_caller]
fn rotate_in_place(lab: &Lab, keeper: &Keeper, [old, new]: [&str; 2], because: &str) {
    lab.supply(new);
    keeper.await_token(new);
    lab.xds.revoke(old);
    soon("the token stays in place", || {
        assert!(keeper.has_health(200, "ok"), "{}", keeper.status());
        keeper.status()["in_place_because"].as_str().is_some_and(|cause| cause.contains(because))
    });
    lab.assert_updates_arrive();
}

#[test]
fn no_kind_of_lasting_connection_is_cut_and_the_hot_restart_returns_once_it_has_left() {
    let kinds: [fn(&Layout) -> Lasting; 4] = [
        |layout| Lasting::plain(layout.tcp),
        |layout| Lasting::half_closed(layout.tcp),
        |layout| Lasting::websocket(layout.inbound),
        |layout| Lasting::grpc(layout.inbound),
    ];
    let run = |open: fn(&Layout) -> Lasting| {
        let lab = Lab::new();
        let keeper = lab.keeper().args("--drain-timeout 1s").start();
        let (load, envoy, mut lasting) = (lab.load(), keeper.envoy(), open(&lab.layout));
        for pair in [FIRST, "second", "third"].array_windows() {
            rotate_in_place(&lab, &keeper, *pair, "lasting connections (1)");
        }
        for token in (0..20).map(|number| number.to_string()) {
            lab.supply(&token);
            keeper.await_token(&token);
        }
        assert!(lasting.flows() && keeper.envoys() == [envoy] && keeper.has_health(200, "ok"));
        drop(lasting);
        lab.supply("last");
        keeper.await_successor(envoy);
        load.assert_nothing_lost();
    };
    std::thread::scope(|scope| {
        kinds.map(|open| scope.spawn(move || run(open))).map(|run| run.join().unwrap())
    });
}

#[test]
fn a_connection_of_the_last_moment_has_no_deadline_until_a_restart_is_needed() {
    let lab = Lab::new();
    // The child waits for this file, so that a client can come after the check.
    let wait = format!(
        "case \"$*\" in *'epoch 1'*) until [ -e go ]; do sleep 0.05; done; esac; exec {} \"$@\"",
        lab.envoy.display()
    );
    lab.write("wrapper", wait);
    let keeper = lab
        .keeper()
        .option("ENVOY", lab.script("envoy", "exec bash wrapper \"$@\""))
        .args("--drain-timeout 1s")
        .start();
    let old = keeper.envoy();
    lab.supply("second");
    keeper.await_child(old);
    let mut lasting = Lasting::plain(lab.layout.tcp);
    lab.write("go", "");
    let new = keeper.await_successor(old);
    rotate_in_place(&lab, &keeper, ["second", "third"], "still draining");
    throughout(secs(4), "the connection lives", || lasting.flows() && keeper.has_health(200, "ok"));

    keeper.signal(Signal::SIGHUP);
    keeper.await_successor(new);
    assert!(!is_running(old) && !lasting.flows());
}

#[test]
fn a_deny_in_an_update_that_is_too_large_to_read_still_ends_a_replaced_envoy() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--replay-limit 0").envoy_args("--drain-time-s 1").start();
    let (old, mut lasting) = (keeper.envoy(), Lasting::plain(lab.layout.tcp));
    keeper.signal(Signal::SIGHUP);
    keeper.await_successor(old);
    let comment: &str = "--".repeat(1 << 20).leak();
    lab.xds.edit(|mesh| (mesh.denies, mesh.lua) = (true, Some(comment)));
    soon("the client is cut", || !lasting.flows());
}

#[test]
fn what_consul_has_lost_keeps_the_envoy_that_still_has_it() {
    for lost in ["app", "routes"] {
        let lab = Lab::new();
        let keeper = lab.keeper().start();
        let (load, envoy) = (lab.load(), keeper.envoy());
        lab.xds.edit(|mesh| mesh.lost = vec![lost]);
        lab.supply("second");
        keeper.await_in_place(&format!(" {lost} again"));
        assert!(keeper.envoys() == [envoy] && keeper.has_health(200, "ok"));
        load.assert_nothing_lost();
    }
}

#[test]
fn an_envoy_that_would_end_without_a_drain_gets_no_restart_for_a_token_and_survives_another() {
    let lab = Lab::new();
    let wrapper = lab.script(
        "envoy",
        &format!("exec dash -c '/bin/true; exec \"$0\" \"$@\"' {} \"$@\"", lab.envoy.display()),
    );
    let keeper = lab.keeper().option("ENVOY", wrapper).start();
    rotate_in_place(&lab, &keeper, [FIRST, "second"], "unblocked SIGTERM");
    for _ in 0..5 {
        let old = keeper.envoy();
        keeper.signal(Signal::SIGHUP);
        keeper.await_successor(old);
        keeper.await_one_generation();
    }
    lab.assert_updates_arrive();
}
