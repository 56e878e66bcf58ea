//! Two keepers with the default options on one network, as in containers on the host's.

use std::process::Command;

use lab::host::isolate;
use lab::process::{Process, children, outcome};
use lab::*;

fn start(lab: &Lab, through: &[&str]) -> Process {
    let mut command = lab.keeper().through(through).command("run");
    let keeper = Process::start(command.env_remove("ENVOY_KEEPER_LISTEN"), &lab.path("keeper.log"));
    soon("Envoy serves", || traffic::edition(lab.layout.inbound).is_some());
    keeper
}

/// The exit status and all the output of a command of the keeper, run through `through`.
fn ask(through: &str, line: &str) -> (i32, String) {
    let line = format!("{through} {} {line}", keeper::program().display());
    let (status, (out, errors)) = outcome(Command::new("env").args(line.split_whitespace()));
    (status, out + &errors)
}

#[test]
fn in_its_container_each_command_asks_its_own_keeper_or_fails() {
    isolate();
    let labs = [Lab::new(), Lab::new()];
    let container = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];
    let holders = labs.each_ref().map(|lab| start(lab, &container));
    let empty = Process::start(
        Command::new(container[0]).args(&container[1..]).args(["sleep", "600"]),
        &labs[0].path("empty.log"),
    );
    let inside = |holder: &Process| {
        let first = await_some("it runs", SOON, || children(holder.pid()).first().copied());
        format!("nsenter --pid --mount --target {first}")
    };
    let [first, second] = holders.each_ref().map(inside);
    labs[1].xds.revoke(FIRST);
    soon("the second keeper answers for itself", || {
        ask(&second, "health").1.contains("acl_not_found")
    });
    assert!(ask(&second, "status").1.contains("refused"));
    assert!(ask(&first, "health").1.starts_with("passing ok"));
    labs[1].post_to_admin("/drain_listeners");
    soon("only the first is ready", || ask(&second, "wait --timeout 1s").0 == 1);
    assert_eq!(ask(&first, "wait").0, 0);
    for line in ["health", "status", "wait --timeout 1s"] {
        assert_ne!(ask(&inside(&empty), line).0, 0);
    }
}

#[test]
fn on_the_host_a_command_does_not_guess_between_two_keepers() {
    isolate();
    let labs = [Lab::new(), Lab::new()];
    let [mut first, _second] = labs.each_ref().map(|lab| start(lab, &[]));
    for line in ["health", "status", "wait --timeout 1s"] {
        let (status, said) = ask("", line);
        assert!(status != 0 && said.contains("several keepers"), "{said}");
    }
    let of_first = format!("ENVOY_KEEPER_BOOTSTRAP={}", labs[0].arg("bootstrap.json"));
    soon("its variables tell them apart", || ask(&of_first, "health").0 == 0);
    first.kill();
    assert_eq!(ask(&of_first, "health").0, 2);
    soon("the one that is left answers, though it has no port", || ask("", "health").0 == 0);
    let task = format!("NOMAD_ALLOC_DIR={} NOMAD_TASK_NAME=connect-proxy-db", labs[0].arg("alloc"));
    assert_eq!(ask(&task, "health").0, 2, "a task's own keeper is not running");
}
