//! The keeper and its commands, with the variables and files that Nomad gives a task.

use std::process::Command;

use lab::keeper::Launch;
use lab::process::outcome;
use lab::*;

const NOMADS_ID: &str = "_nomad-task-0f1e2d3c-group-web-web-8080-sidecar-proxy";

/// A sidecar's task, whose allocation is the folder `alloc` of `group`.
struct Task<'a> {
    lab: &'a Lab,
    variables: Vec<(&'static str, String)>,
}

impl<'a> Task<'a> {
    fn new(lab: &'a Lab, group: &Lab, service: &str) -> Self {
        group.write("alloc/tmp/.keep", "");
        let id = NOMADS_ID.replace("web", service);
        let mut bootstrap = lab.bootstrap(FIRST);
        bootstrap["node"]["id"] = id.clone().into();
        lab.write("secrets/envoy_bootstrap.json", bootstrap.to_string());
        lab.xds.edit(|mesh| mesh.proxies = [(id, lab.layout)].into());
        let variables = vec![
            ("NOMAD_ALLOC_DIR", group.arg("alloc")),
            ("NOMAD_SECRETS_DIR", lab.arg("secrets")),
            ("NOMAD_TASK_NAME", format!("connect-proxy-{service}")),
        ];
        Self { lab, variables }
    }

    fn keeper(&self) -> Launch<'a> {
        let launch = self.lab.bare_keeper();
        self.variables.iter().fold(launch, |launch, (name, value)| launch.env(name, value))
    }

    /// What `nomad alloc exec` would show.
    fn exec(&self, line: &str) -> (i32, String) {
        let mut command = Command::new(keeper::program());
        command.env_clear().envs(self.variables.clone()).args(line.split(' '));
        let (status, (out, err)) = outcome(&mut command);
        (status, out + &err)
    }
}

#[test]
fn each_of_two_sidecars_in_a_group_finds_its_own_keeper() {
    let (web, api) = (Lab::new(), Lab::new());
    let tasks = [("web", Task::new(&web, &web, "web")), ("api", Task::new(&api, &web, "api"))];
    let _keepers = tasks.each_ref().map(|(_, task)| task.keeper().start());
    for (service, task) in &tasks {
        let status: Value = serde_json::from_str(&task.exec("status --json").1).unwrap();
        assert_eq!(status["proxy_id"], NOMADS_ID.replace("web", service));
        assert_eq!([task.exec("health").0, task.exec("wait").0], [0, 0]);
    }
}

#[test]
fn a_healthy_allocation_passes_doctor_and_gets_no_advice() {
    let lab = Lab::new();
    let task = Task::new(&lab, &lab, "web");
    let _keeper = task.keeper().start();
    let (status, said) = task.keeper().args("--json").doctor();
    let report: Value = serde_json::from_str(&said).unwrap();
    assert_eq!((status, &report["ok"]), (0, &json!(true)), "{said}");
    let findings = report["findings"].as_array().unwrap();
    let listen = findings.iter().find(|finding| finding["subject"] == "listen").unwrap();
    assert_eq!(listen["result"], "ok");
    for said in [said, task.exec("status").1] {
        assert!(!said.contains("does not exist") && !said.contains("create it"), "{said}");
    }
}

#[test]
fn a_dead_agent_token_and_a_restart_of_nomad_get_advice_that_fits() {
    let lab = Lab::new();
    let task = Task::new(&lab, &lab, "web");
    let keeper = task.keeper().args("--recheck-interval 1s").start();
    lab.xds.revoke(FIRST);
    keeper.await_health(503, "acl_not_found");
    for said in [task.exec("status").1, task.keeper().doctor().1] {
        assert!(said.contains("restart the Nomad client with a new token"), "{said}");
        assert!(!said.contains("service:write"), "{said}");
    }

    lab.write("secrets/envoy_bootstrap.json", "");
    let says_to_wait = |said: String| said.contains("so wait") && !said.contains("in full");
    assert!(says_to_wait(task.keeper().doctor().1));
    soon("status says to wait", || says_to_wait(task.exec("status").1));
}

#[test]
fn a_second_sidecar_on_the_first_ones_port_is_told_the_label_of_its_own() {
    let lab = Lab::new();
    let taken = std::net::TcpListener::bind(lab.at(0)).unwrap();
    let launch = Task::new(&lab, &lab, "web-api").keeper().option("LISTEN", "");
    let mut keeper = launch.env("NOMAD_PORT_keeper", taken.local_addr().unwrap().port()).spawn();
    assert_eq!(keeper.process.exit_code(SOON), Some(78));
    assert!(keeper.log().contains("keeper_web_api") && !keeper.log().contains("--listen"));
}

/// With `command = "envoy"`, Docker puts that word before the arguments.
#[test]
fn a_task_that_names_envoy_as_its_command_runs() {
    let lab = Lab::new();
    let mut command = Command::new(keeper::program());
    command.env_clear().envs(Task::new(&lab, &lab, "web").variables);
    command
        .env("ENVOY_KEEPER_ENVOY", &lab.envoy)
        .env("ENVOY_KEEPER_LISTEN", lab.at(20400).to_string());
    command.args(["run", "--", "envoy", "-c", &lab.arg("secrets/envoy_bootstrap.json")]);
    let _keeper = process::Process::start(&mut command, &lab.path("keeper.log"));
    keeper::Routes(lab.at(20400)).await_health(200, "ok");
}

#[test]
fn doctor_with_no_options_says_what_to_give_it() {
    let (status, said) = Lab::new().bare_keeper().doctor();
    assert!(
        status == 78 && said.contains("--bootstrap") && said.contains("--sidecar-for"),
        "{said}"
    );
    assert!(!said.contains("does not exist"), "{said}");
}

#[test]
fn a_refused_token_file_of_the_jobs_own_does_not_get_the_remedy_of_nomads() {
    for is_named in [false, true] {
        let lab = Lab::new();
        let task = Task::new(&lab, &lab, "web");
        let mut bootstrap = lab.bootstrap("");
        bootstrap["node"]["id"] = NOMADS_ID.into();
        lab.write("secrets/envoy_bootstrap.json", bootstrap.to_string());
        lab.xds.restrict("powerless");
        lab.write(if is_named { "own.token" } else { "secrets/consul_token" }, "powerless");
        let keeper =
            task.keeper().args(if is_named { "--token-file own.token" } else { "" }).spawn();
        keeper.await_condition("permission_denied", "service:write");
        let said = task.exec("status").1;
        assert_eq!(said.contains("--agent-token-file"), !is_named, "{said}");
    }
}
