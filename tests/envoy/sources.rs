use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use lab::gateway::{Gateway, Mode};
use lab::process::sh;
use lab::*;

#[test]
fn a_spoiled_source_leaves_envoy_and_the_working_token_alone() {
    let lab = Lab::new();
    lab.supply("working");
    let keeper = lab.keeper().start();
    let (load, envoy) = (lab.load(), keeper.envoy());
    for (file, cut_off) in [("token", "{\"SecretID\": \"3f"), ("bootstrap.json", "{\"admin\": {")] {
        let (path, whole) = (lab.arg(file), fs::read(lab.path(file)).unwrap());
        for (spoil, cause) in [
            (format!(": > {path}"), "is empty"),
            (format!("rm {path}"), "does not exist"),
            (format!("printf '{cut_off}' > {path}"), "cut off"),
            (format!("truncate -s 17M {path}"), "is larger than"),
            (format!("rm {path}; mkfifo {path}"), "is not a regular file"),
        ] {
            let before = keeper.log().len();
            sh(&spoil);
            let warns =
                |line: &str| line.contains("WARN") && line.contains(&path) && line.contains(cause);
            soon(&format!("a warning says that {file} {cause}"), || {
                keeper.log()[before..].lines().any(warns)
            });
        }
        fs::remove_file(&path).unwrap();
        lab.write(file, &whole);
        keeper.await_health(200, "ok");
        lab.write(file, &whole);
    }
    throughout(secs(1), "nothing changes", || {
        keeper.generations().len() == 1 && keeper.envoy() == envoy
    });
    assert_eq!(lab.xds.streams().len(), 1, "not even a proof was needed");
    assert!(lab.xds.feeds_only("working"));
    load.assert_nothing_lost();
}

#[test]
fn every_way_of_replacing_a_file_is_noticed() {
    let lab = Lab::new();
    let keeper = lab.keeper().args("--token-file secrets/token --rotation in-place").start();
    for (round, replace) in [
        "mkdir secrets; echo $T > secrets/token",
        "echo $T > secrets/token",
        "echo $T > new; mv new secrets/token",
        "rm secrets/token; echo $T > secrets/token",
        "rm -r secrets; mkdir secrets; echo $T > secrets/token",
        "mkdir next; echo $T > next/token; mv secrets old; mv next secrets",
        "mkdir secrets/v1; echo $T > secrets/v1/token; ln -s v1 secrets/data; ln -sf data/token secrets/token",
        "mkdir secrets/v2; echo $T > secrets/v2/token; ln -s v2 secrets/swap; mv -T secrets/swap secrets/data",
        "echo $T > secrets/v2/token",
        "echo $T > new; touch -r secrets/v2/token new; cp -p new secrets/v2/token",
    ]
    .into_iter()
    .enumerate()
    {
        let token = format!("token-{round}");
        lab.xds.grant(&token);
        sh(&format!("cd {}; T={token}; {replace}", lab.arg("")));
        // The limit is shorter than the keeper's poll, so only inotify can meet it every time.
        within(std::time::Duration::from_millis(1500), replace, || lab.xds.feeds_only(&token));
        keeper.await_token(&token);
    }
}

#[test]
fn a_token_is_found_even_if_its_file_shows_no_new_time() {
    let lab = Lab::new();
    // Only the first write to a mapped page sets the file's times, unless it goes to a disk meanwhile.
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let file = folder.path().join("token");
    lab.xds.grant("token-0");
    std::fs::write(&file, "token-0").unwrap();
    let keeper = lab.keeper().option("TOKEN_FILE", file.display()).start();
    let script = "import mmap, sys\nfile = open('token', 'r+b')\npage = mmap.mmap(file.fileno(), 0)\n\
                  for line in sys.stdin: page[:] = line.strip().encode()";
    let mut python = Command::new("python3");
    python.args(["-c", script]).current_dir(folder.path()).stdin(Stdio::piped());
    let mut writer = python.spawn().unwrap();
    for token in ["token-1", "token-2"] {
        lab.xds.grant(token);
        writeln!(writer.stdin.as_mut().unwrap(), "{token}").unwrap();
        keeper.await_token(token);
    }
    assert!(writer.wait().unwrap().success());
}

#[test]
fn nomads_files_and_its_relative_socket_are_found_in_a_deep_folder() {
    let lab = Lab::new();
    let alloc = "a".repeat(120);
    lab.write(&format!("{alloc}/tmp/unused"), "");
    symlink(lab.path(&alloc), lab.path("short")).unwrap();
    let _socket = Gateway::unix(&lab.xds, &lab.path("short/tmp/consul_grpc.sock"), Mode::Pass);
    let keeper = lab
        .bare_keeper()
        .env("NOMAD_SECRETS_DIR", lab.arg("secrets"))
        .env("NOMAD_ALLOC_DIR", lab.arg(&alloc))
        .spawn();
    assert!(keeper.await_health(503, "starting").contains("envoy_bootstrap.json does not exist"));

    let mut bootstrap = lab.bootstrap(FIRST);
    *agent_address(&mut bootstrap) = json!({"pipe": {"path": "alloc/tmp/consul_grpc.sock"}});
    lab.write("secrets/envoy_bootstrap.json", bootstrap.to_string());
    keeper.await_token(FIRST);
    for name in ["consul_token", "si_token"] {
        lab.xds.grant(name);
        lab.write(&format!("secrets/{name}"), name);
        keeper.await_token(name);
    }
}

#[test]
fn a_consul_token_without_rights_is_no_reason_for_a_warning() {
    let lab = Lab::new();
    lab.xds.restrict("for-templates");
    lab.write("secrets/consul_token", "for-templates");
    let keeper = lab
        .bare_keeper()
        .env("NOMAD_SECRETS_DIR", lab.arg("secrets"))
        .envoy_args("-c bootstrap.json")
        .start();
    keeper.await_token(FIRST);
}

#[test]
fn a_bootstrap_command_runs_for_each_token_and_its_failure_costs_nothing() {
    let lab = Lab::new();
    lab.write_bootstrap("@TOKEN@", |_| {});
    let make = lab.script(
        "make",
        r#"echo "$CONSUL_HTTP_TOKEN $*" >> runs
        [ ! -e fail ] || { echo "no luck with $CONSUL_HTTP_TOKEN" >&2; exit 3; }
        sed "s/@TOKEN@/$CONSUL_HTTP_TOKEN/" bootstrap.json"#,
    );
    lab.supply("one");
    let keeper = lab
        .bare_keeper()
        .option("BOOTSTRAP_COMMAND", make)
        .args("--token-file token --retry-max-backoff 1s")
        .start();
    let (load, mut envoy) = (lab.load(), keeper.envoy());
    lab.supply("two");
    envoy = keeper.await_successor(envoy);
    assert_eq!(fs::read_to_string(lab.path("runs")).unwrap(), "one \ntwo \n");

    // While the first Envoy drains, a restart would be pending for that reason.
    keeper.await_one_generation();
    lab.write("fail", "");
    lab.supply("three");
    assert!(
        keeper.await_health(200, "restart_pending").contains("status 3: no luck with [redacted]")
    );
    keeper.await_token("three");
    assert_eq!(keeper.envoy(), envoy);
    fs::remove_file(lab.path("fail")).unwrap();
    keeper.await_successor(envoy);
    keeper.await_health(200, "ok");
    load.assert_nothing_lost();
}

#[test]
fn a_bootstrap_command_that_hangs_is_ended_with_its_children() {
    let lab = Lab::new();
    let make = "if [ -e hang ]; then sleep 600 & echo $! > pid; wait; fi; cat bootstrap.json";
    let keeper = lab
        .bare_keeper()
        .option("BOOTSTRAP_COMMAND", make)
        .args("--retry-backoff 1m --retry-max-backoff 1m")
        .start();
    let load = lab.load();
    lab.write("hang", "");
    keeper.signal(Signal::SIGHUP);
    assert!(
        keeper.await_health_within(secs(45), 200, "restart_pending").contains("longer than 30s")
    );
    let sleeper = fs::read_to_string(lab.path("pid")).unwrap().trim().parse().unwrap();
    soon("the command's child is gone", || !process::is_running(sleeper));
    load.assert_nothing_lost();
}

#[test]
fn a_command_that_makes_its_own_tokens_is_not_run_again_for_them() {
    let lab = Lab::new();
    lab.xds.edit(|mesh| mesh.acls_off = true);
    lab.write_bootstrap("@TOKEN@", |_| {});
    let make = "echo >> runs; sed s/@TOKEN@/made-$(wc -l < runs)/ bootstrap.json";
    let keeper = lab.bare_keeper().option("BOOTSTRAP_COMMAND", make).start();
    keeper.signal(Signal::SIGHUP);
    keeper.await_token("made-2");
    throughout(secs(2), "the command ran twice", || fs::read(lab.path("runs")).unwrap().len() == 2);
}
