use lab::traffic::Connection;
use lab::xds::Code;
use lab::*;

#[test]
fn a_hundred_hot_restarts_lose_no_request() {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    let load = lab.load();
    let (mut envoy, mut old) = (keeper.envoy(), FIRST.to_owned());
    for round in 0..100 {
        let token = format!("token-{round}");
        lab.supply(&token);
        envoy = keeper.await_successor(envoy);
        // A token that comes while a slow parent still drains rightly moves in place.
        keeper.await_one_generation();
        lab.xds.revoke(&std::mem::replace(&mut old, token));
    }
    assert!(lab.admin("/config_dump").unwrap().contains(&keeper::fingerprint("token-99")));
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
    assert_eq!(keeper.metric("restarts_total{outcome=\"succeeded\"}"), Some(100.0));
    assert_eq!(keeper.metric("restarts_total{outcome=\"failed\"}"), Some(0.0));
}

#[test]
fn a_hundred_rotations_in_place_keep_envoy_and_a_long_connection() {
    let lab = Lab::new();
    let keeper = lab.keeper().envoy_args("--disable-hot-restart").start();
    let (load, envoy) = (lab.load(), keeper.envoy());
    let mut long = Connection::established(lab.layout.tcp);
    let mut old = FIRST.to_owned();
    for round in 0..100 {
        let token = format!("token-{round}");
        lab.supply(&token);
        keeper.await_token(&token);
        lab.xds.revoke(&std::mem::replace(&mut old, token));
        long.request().unwrap();
        assert!(keeper.has_health(200, "ok"));
    }
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
    assert_eq!(keeper.envoy(), envoy);
    assert!(lab.admin("/config_dump").unwrap().contains(&keeper::fingerprint(FIRST)));
}

#[test]
fn a_deleted_token_fails_health_on_an_idle_stream_and_a_good_one_mends_it() {
    let lab = Lab::new();
    // After the first refusal, the next retry is minutes away.
    let keeper = lab
        .keeper()
        .args("--recheck-interval 1s --retry-backoff 10m --retry-max-backoff 10m")
        .start();
    let load = lab.load();
    lab.xds.revoke(FIRST);
    let detail = keeper.await_health_within(secs(5), 503, "acl_not_found");
    assert!(detail.contains("ACL not found"), "{detail}");
    throughout(secs(2), "health stays critical, and Envoy stays ready", || {
        keeper.has_health(503, "acl_not_found") && keeper.is_ready()
    });

    lab.supply("second");
    keeper.await_health_within(secs(3), 200, "ok");
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
}

#[test]
fn a_refused_token_waits_until_consul_accepts_it() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--retry-max-backoff 500ms").start();
    let envoy = keeper.envoy();
    lab.write("token", "lagging");
    assert!(keeper.await_health(200, "candidate_rejected").contains("ACL not found"));
    lab.xds.restrict("lagging");
    keeper.await_condition("candidate_rejected", "Permission denied");
    lab.assert_updates_arrive();
    assert!(lab.xds.feeds_only(FIRST) && keeper.envoy() == envoy);

    lab.xds.grant("lagging");
    keeper.await_token("lagging");
    keeper.await_successor(envoy);
    keeper.await_health(200, "ok");
}

#[test]
fn a_start_on_a_dead_token_recovers() {
    let lab = Lab::new();
    lab.xds.revoke(FIRST);
    let keeper = lab.keeper().spawn();
    keeper.await_health(503, "acl_not_found");
    assert!(!keeper.is_ready());
    lab.supply("second");
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
}

#[test]
fn a_cluster_without_acls_needs_no_token() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| mesh.acls_off = true);
    lab.write_bootstrap("", |_| {});
    let keeper = lab.keeper().start();
    let old = keeper.envoy();
    keeper.signal(Signal::SIGHUP);
    keeper.await_successor(old);
    lab.assert_updates_arrive();
    assert!(lab.xds.streams().iter().all(|stream| stream.tokens.is_empty()));
}

#[test]
fn the_best_source_that_works_is_used() {
    let lab = Lab::new();
    lab.supply("workload");
    lab.write("agent.env", "CONSUL_HTTP_TOKEN=agent\n");
    lab.xds.grant("agent");
    lab.xds.grant("environment");
    let keeper = (lab.keeper().env("CONSUL_HTTP_TOKEN", "environment"))
        .args("--agent-token-file agent.env --rotation in-place --recheck-interval 100ms")
        .start();
    for (dying, next) in [("workload", "agent"), ("agent", FIRST), (FIRST, "environment")] {
        keeper.await_token(dying);
        lab.xds.revoke(dying);
        keeper.await_token(next);
        keeper.await_health(200, "token_fallback");
    }
    lab.supply("renewed");
    keeper.await_token("renewed");
    keeper.await_health(200, "ok");
}

#[test]
fn a_rewritten_bootstrap_rotates_and_only_the_new_token_is_sent() {
    let lab = Lab::new();
    let keeper = lab.keeper().hot_restarting().start();
    let envoy = keeper.envoy();
    let _long = Connection::established(lab.layout.tcp);
    lab.xds.grant("second");
    lab.write_bootstrap("second", |_| {});
    keeper.await_successor(envoy);
    // The draining Envoy still sends the first token, and the relay replaces it.
    lab.xds.revoke(FIRST);
    lab.assert_updates_arrive();
    assert!(lab.xds.feeds_only("second"));
    assert_eq!(lab.xds.streams_ended_with(Code::Unauthenticated), 0);
    let logged = format!(
        "rotated from token {} to token {}",
        keeper::fingerprint(FIRST),
        keeper::fingerprint("second")
    );
    keeper.await_log(&logged);
}
