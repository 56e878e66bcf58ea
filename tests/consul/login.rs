use std::collections::HashSet;

use lab::consul::Consul;
use lab::gateway::{Gateway, Mode};
use lab::keeper::{Launch, fingerprint};
use lab::pki::Issuer;
use lab::xds::Code;
use lab::*;

const METHOD: &str = "workloads";

fn setup(life: &str) -> (Lab, Consul, Issuer) {
    let (lab, issuer) = (Lab::new(), Issuer::default());
    let consul = lab.consul();
    let config = json!({"JWTValidationPubKeys": [issuer.public_key()], "JWTSupportedAlgs": ["ES256"], "BoundAudiences": ["envoy-keeper"]});
    consul.auth_method(METHOD, life, config);
    consul.bind(METHOD, "", "web");
    lab.write("jwt", issuer.jwt(3600) + "\n");
    lab.write_bootstrap("", |_| {});
    (lab, consul, issuer)
}

fn launch(lab: &Lab) -> Launch<'_> {
    lab.keeper()
        .args(crate::http(lab))
        .args(format!("--jwt-file jwt --auth-method {METHOD} --log-level trace"))
}

#[track_caller]
fn only_login(consul: &Consul) -> String {
    await_some("one token of the keeper's is left", SOON, || {
        let mut logins = consul.logins(METHOD);
        logins.pop().filter(|_| logins.is_empty())
    })
}

fn logins(keeper: &Keeper, outcome: &str) -> f64 {
    keeper.metric(&format!("logins_total{{outcome=\"{outcome}\"}}")).unwrap()
}

#[test]
fn tokens_of_one_minute_are_renewed_in_time_and_none_is_left_behind() {
    let (lab, consul, issuer) = setup("1m");
    let mut keeper = launch(&lab).start();
    let load = lab.load();
    let mut seen = HashSet::from([only_login(&consul)]);
    let jwt = issuer.jwt(7200);
    lab.write("jwt", &jwt);
    throughout(secs(3), "a renewed JWT changes nothing", || logins(&keeper, "succeeded") == 1.0);
    assert!(
        keeper.metric("token_expiry_seconds{source=\"login\",fate=\"active\"}").unwrap() < 60.0
    );

    // The fifth token comes after the first three would have expired, or nearly so.
    within(secs(200), "four renewals", || {
        assert_eq!(keeper.get("/health").0, 200);
        seen.insert(only_login(&consul));
        seen.len() == 5
    });
    assert!(keeper.status()["uptime_seconds"].as_u64().unwrap() > 140, "each at about two thirds");
    lab.assert_updates_arrive();
    load.assert_nothing_lost();
    assert!(lab.xds.streams().iter().all(|stream| stream.ending.is_none()));

    keeper.signal(Signal::SIGTERM);
    assert_eq!(keeper.process.exit_code(SOON), Some(0));
    assert_eq!(consul.logins(METHOD), [""; 0]);
    assert!(!seen.iter().chain([&jwt]).any(|secret| keeper.log().contains(secret)));
}

#[test]
fn a_deleted_login_token_is_replaced_without_touching_other_tokens() {
    let (lab, consul, _) = setup("");
    let other = consul.token();
    lab.write("token", &other);
    let mut keeper = launch(&lab).start();
    let load = lab.load();
    for _ in 0..3 {
        let old = only_login(&consul);
        keeper.await_token(&old);
        consul.revoke(&old);
        within(secs(6), "it is replaced", || {
            consul.logins(METHOD).iter().any(|new| lab.xds.feeds_only(new))
        });
    }
    load.assert_nothing_lost();
    assert_eq!(logins(&keeper, "succeeded"), 4.0);
    assert!(lab.xds.streams().iter().all(|stream| stream.tokens != [other.as_str()]));
    keeper.signal(Signal::SIGTERM);
    keeper.process.exit_code(SOON);
    assert!(consul.knows(&other) && consul.logins(METHOD).is_empty());
}

#[test]
fn while_login_fails_the_token_stays_the_cause_shows_and_retries_back_off() {
    let (lab, consul, issuer) = setup("2m");
    let way = Gateway::tcp_to(&lab.xds, lab.at(8600), consul.address, Mode::Pass);
    let keeper = lab
        .keeper()
        .args(format!(
            "--jwt-file jwt --auth-method {METHOD} --http-addr {} --retry-max-backoff 2s",
            lab.at(8600)
        ))
        .start();
    let (load, first) = (lab.load(), only_login(&consul));
    let shows = |cause: &str| {
        within(secs(100), cause, || {
            keeper.status()["sources"][0]["problem"]
                .as_str()
                .is_some_and(|problem| problem.contains(cause))
        });
        assert_eq!(keeper.status()["active_token"]["sha256"], fingerprint(&first));
    };
    drop(way);
    shows("refused");
    lab.write("jwt", issuer.jwt(-3600));
    let _way = Gateway::tcp_to(&lab.xds, lab.at(8600), consul.address, Mode::Pass);
    shows("expired");
    consul.delete(&format!(
        "acl/binding-rule/{}",
        consul.get("acl/binding-rules")[0]["ID"].as_str().unwrap()
    ));
    lab.write("jwt", issuer.jwt(3600));
    shows("binding rule");
    let before = logins(&keeper, "failed");
    throughout(secs(4), "there is no storm", || logins(&keeper, "failed") <= before + 6.0);

    consul.bind(METHOD, "", "web");
    soon("it has a new token", || keeper.status()["active_token"]["sha256"] != fingerprint(&first));
    keeper.await_token(&only_login(&consul));
    assert_eq!(lab.xds.streams_ended_with(Code::Unauthenticated), 0);
    load.assert_nothing_lost();
}

#[test]
fn a_token_that_the_registration_holds_outlives_the_keeper() {
    let (lab, consul, _) = setup("");
    lab.register(&consul, &consul.token(), json!({}));
    let mut keeper = launch(&lab).args("--reregister always").start();
    let token = only_login(&consul);
    keeper.await_log("moved the registration");
    keeper.signal(Signal::SIGTERM);
    keeper.process.exit_code(SOON);
    assert_eq!(consul.registration_token(PROXY_ID).as_ref(), Some(&token));
    assert!(consul.knows(&token));
}
