//! `make demo`: real Envoy under the keeper, through a rotation, a revocation and a recovery.

use lab::keeper::fingerprint;
use lab::traffic::Load;
use lab::*;

fn show(keeper: &Keeper, load: &Load) {
    load.await_more();
    let (code, status) = (keeper.get("/health").0, keeper.status());
    let (reason, envoy) = (status["reason"].as_str().unwrap_or("?"), keeper.envoy());
    println!("   /health {code} {reason}; /ready {}", keeper.get("/ready").0);
    println!("   Envoy pid {envoy}; {} requests served so far\n", load.served());
}

fn main() {
    let lab = Lab::new();
    println!(
        "\n1. Start Envoy under the keeper on token {}, and send traffic.",
        fingerprint(FIRST)
    );
    let keeper = lab.keeper().args("--recheck-interval 1s").start();
    let load = lab.load();
    show(&keeper, &load);

    println!(
        "2. Rotate: write token {} to the token file, then delete the old one.",
        fingerprint("second")
    );
    let envoy = keeper.envoy();
    lab.supply("second");
    let envoy = keeper.await_successor(envoy);
    lab.xds.revoke(FIRST);
    lab.assert_updates_arrive();
    println!("   Envoy was hot-restarted, and a later xDS update arrived.");
    show(&keeper, &load);

    println!("3. Revoke the token, with no successor. Bare Envoy would stay green here.");
    lab.xds.revoke("second");
    println!("   {}", keeper.await_health(503, "acl_not_found"));
    show(&keeper, &load);

    println!("4. Supply token {}.", fingerprint("third"));
    lab.supply("third");
    keeper.await_successor(envoy);
    keeper.await_health(200, "ok");
    lab.assert_updates_arrive();
    show(&keeper, &load);

    let (served, failures) = load.finish();
    println!("{served} requests served, {} failed.", failures.len());
    assert_eq!(failures, [""; 0]);
}
