//! The keeper's image beside a base that is laid out like Envoy's own, under plain `docker run`.

use std::process::Command;

use lab::nomad::Cluster;
use lab::process::{outcome, run};
use lab::xds::Feature;
use lab::*;

const BARE: &str = "envoy-keeper-test-base:v1.40.2";
const KEEPER: &str = "envoy-keeper:dev";
/// In a command, `ARGS` stands for these arguments of Envoy's.
const ARGS: &str = "-c /secrets/bootstrap.json --concurrency 1 --disable-hot-restart";

/// One way in which a job starts Envoy's image.
struct Form {
    /// The options of `docker run`, where `SECRETS` stands for the bootstrap's folder. Nomad's
    /// `entrypoint` is `--entrypoint` and the command's start.
    options: &'static str,
    /// The container's command, which is Nomad's `command` and `args`.
    command: &'static [&'static str],
    /// The uid and gid of Envoy in Envoy's image, and then in the keeper's.
    users: [&'static str; 2],
    log_level: &'static str,
}

const STOCK: Form =
    Form { options: "", command: &["ARGS"], users: ["101:101"; 2], log_level: "info" };
/// Without its entry point, Envoy's image stays root. The keeper's never starts as root unasked.
const NO_ENTRY_POINT: Form = Form { users: ["0:0", "101:101"], ..STOCK };

const FORMS: [Form; 13] = [
    Form { options: "--env loglevel=error", log_level: "error", ..STOCK },
    Form { options: "--user root", command: &["envoy", "ARGS"], ..STOCK },
    Form {
        options: "--user root --env ENVOY_UID=1234 --env ENVOY_GID=4321",
        command: &["/docker-entrypoint.sh", "ARGS"],
        users: ["1234:4321"; 2],
        ..STOCK
    },
    Form {
        options: "--user root --env ENVOY_UID=0",
        command: &["/usr/local/bin/envoy", "ARGS"],
        users: ["0:0"; 2],
        ..STOCK
    },
    Form { command: &["sh", "-c", "exec envoy ARGS"], ..STOCK },
    Form {
        options: "--volume SECRETS/bootstrap.json:/etc/envoy/envoy.yaml",
        command: &[],
        ..STOCK
    },
    Form { options: "--entrypoint /bin/sh", command: &["/docker-entrypoint.sh", "ARGS"], ..STOCK },
    Form {
        options: "--entrypoint /bin/sh",
        command: &[
            "-c",
            "env -i ENVOY_KEEPER_TOKEN_FILE=/secrets/token /usr/local/bin/envoy ARGS; exit",
        ],
        ..NO_ENTRY_POINT
    },
    // `consul connect envoy` hands the bootstrap over through a pipe.
    Form {
        command: &[
            "sh",
            "-c",
            "mkfifo /dev/shm/pipe; cat /secrets/bootstrap.json >/dev/shm/pipe & \
             exec envoy --config-path /dev/shm/pipe --concurrency 1 --disable-hot-restart",
        ],
        ..STOCK
    },
    // The distroless variant has this entry point, and no shell.
    Form { options: "--tmpfs /bin --entrypoint /usr/local/bin/envoy", ..NO_ENTRY_POINT },
    Form {
        options: "--user 101 --cap-drop ALL --read-only --security-opt no-new-privileges --init",
        ..STOCK
    },
    // Only the keeper's image can run the next two forms.
    Form {
        options: "--entrypoint envoy-keeper",
        command: &["run", "--envoy", "envoy", "--", "ARGS"],
        users: [NEVER_SERVES, "101:101"],
        ..STOCK
    },
    Form {
        options: "--tmpfs /bin --cap-drop ALL --env loglevel=error",
        command: &["ARGS", "-l", "warning"],
        users: [NEVER_SERVES, "101:101"],
        log_level: "warning",
    },
];
/// This value stands for the user where Envoy's image cannot run a form, so that it is not tried.
const NEVER_SERVES: &str = "";

/// A Docker engine, and the surroundings of one proxy.
struct Engine {
    lab: Lab,
    cluster: Cluster,
}

impl Engine {
    fn start() -> Self {
        let cluster = Cluster::with_docker();
        let lab = Lab::new();
        lab.write("secrets/bootstrap.json", lab.bootstrap(FIRST).to_string());
        Self { lab, cluster }
    }

    fn docker_run(&self, options: &str, image: &str, command: &[&str]) -> Command {
        let mut docker = self.cluster.docker();
        docker.args(["run", "--network", "host", "--no-healthcheck", "--volume"]);
        docker.arg(format!("{}:/secrets:ro", self.lab.arg("secrets")));
        docker.args(["--env", "ENVOY_KEEPER_TOKEN_FILE=/secrets/token"]);
        docker
            .args(options.replace("SECRETS", &self.lab.arg("secrets")).split_whitespace())
            .arg(image);
        for word in command {
            match *word {
                "ARGS" => docker.args(ARGS.split(' ')),
                _ => docker.arg(word.replace("ARGS", ARGS)),
            };
        }
        docker
    }

    fn container(&self, options: &str, image: &str, command: &[&str]) -> Container<'_> {
        let id = run(&mut self.docker_run(&format!("--detach {options}"), image, command));
        Container { cluster: &self.cluster, id }
    }

    #[track_caller]
    fn await_serving(&self, port: u16) {
        within(secs(60), "the proxy serves", || traffic::edition(self.lab.at(port)).is_some());
    }

    /// The uid and gid of the one Envoy that runs.
    fn envoys_user(&self) -> String {
        let script =
            "for comm in $(grep -slx envoy /proc/[0-9]*/comm); do stat -c %u:%g $comm; done";
        run(self.cluster.sandbox.command("sh").args(["-c", &format!("{script} | sort -u")]))
    }

    /// Only a keeper can move a running Envoy to a token that appears in a file.
    #[track_caller]
    fn assert_rotates(&self, token: &str) {
        self.lab.xds.grant(token);
        self.lab.write("secrets/token", token);
        within(secs(60), "the new token is in use", || self.lab.xds.feeds_only(token));
    }
}

/// A running container, which is removed when this value is dropped.
struct Container<'a> {
    cluster: &'a Cluster,
    id: String,
}

impl Container<'_> {
    fn log(&self) -> String {
        let (_, (out, err)) = outcome(self.cluster.docker().args(["logs", &self.id]));
        out + &err
    }
}

impl Drop for Container<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let notable = log.lines().filter(|line| !line.contains("][info]["));
            notable.take(30).for_each(|line| eprintln!("{line}"));
        }
        outcome(self.cluster.docker().args(["rm", "--force", &self.id]));
    }
}

#[test]
fn each_form_that_serves_in_envoys_image_serves_under_the_keeper() {
    let engine = Engine::start();
    // Envoy refuses its listeners unless its user may open the container's output.
    let logger = "extensions.access_loggers.file.v3.FileAccessLog";
    engine.lab.switch_on([Feature::AccessLog(logger, json!({"path": "/dev/stdout"}))]);
    for (number, form) in FORMS.iter().enumerate() {
        let images = [BARE, KEEPER].into_iter().zip(form.users);
        for (image, user) in images.filter(|(_, user)| *user != NEVER_SERVES) {
            eprintln!("docker run {} {image} {}", form.options, form.command.join(" "));
            let container = engine.container(form.options, image, form.command);
            engine.await_serving(engine.lab.layout.inbound.port());
            assert_eq!(engine.envoys_user(), user);
            let info: Value = engine.lab.admin("/server_info").unwrap().parse().unwrap();
            assert_eq!(info["command_line_options"]["log_level"], form.log_level);
            if image == KEEPER {
                engine.assert_rotates(&format!("token-{number}"));
                assert!(!container.log().contains("has no effect"));
            }
        }
    }

    // The keeper cannot supervise an Envoy without xDS. It must run that Envoy, and not itself again.
    let admin = json!({"admin": {"address": socket_address(engine.lab.at(19001))}});
    engine.lab.write("secrets/static.json", admin.to_string());
    let options = "--env ENVOY_KEEPER_ENVOY=/usr/local/bin/envoy --env ENVOY_KEEPER_TOKEN_FILE=";
    let _bare = engine.container(options, KEEPER, &["-c", "/secrets/static.json"]);
    let ready = format!("http://{}/ready", engine.lab.at(19001));
    within(secs(60), "Envoy runs by itself", || traffic::get(&ready).is_some());

    let runs_once: [(&[&str], i32); 5] = [
        (&["--version"], 0),
        (&["envoy", "--mode", "validate", "-l", "off", "ARGS"], 0),
        (&["id"], 0),
        (&["sh", "-c", "exit 7"], 7),
        (&["no-such-program"], 127),
    ];
    for (command, status) in runs_once {
        let [bare, keeper] = [BARE, KEEPER].map(|image| {
            let (status, (out, _)) = outcome(&mut engine.docker_run("--user root", image, command));
            (status, out.replace("/usr/local/libexec/", ""))
        });
        assert_eq!((&keeper, keeper.0), (&bare, status), "{command:?}");
    }
}

#[test]
fn each_remedy_for_a_containers_user_leads_to_a_proxy_that_serves() {
    let engine = Engine::start();
    let lab = &engine.lab;
    let refusal = |options: &str| {
        let (status, (_, said)) = outcome(&mut engine.docker_run(options, KEEPER, &["ARGS"]));
        assert_eq!(status, 78, "{said}");
        said
    };
    for id in ["envoy", "-1", "4294967295"] {
        let options = format!("--user root --env ENVOY_UID={id}");
        assert!(refusal(&options).contains("ENVOY_UID is not a numeric ID"));
    }
    assert!(refusal("--user root --cap-drop ALL").contains("as the user 101:101"));
    let hardened = engine.container("--user 101:101 --cap-drop ALL", KEEPER, &["ARGS"]);
    engine.await_serving(lab.layout.inbound.port());
    drop(hardened);

    let bootstrap = lab.arg("secrets/bootstrap.json");
    run(Command::new("chmod").args(["600", &bootstrap]));
    let said = refusal("--entrypoint envoy");
    assert!(said.contains("cannot be read") && said.contains("--user root"), "{said}");
    let as_root = engine.container("--entrypoint envoy --user root", KEEPER, &["ARGS"]);
    engine.await_serving(lab.layout.inbound.port());
    drop(as_root);
    run(Command::new("chmod").args(["644", &bootstrap]));

    lab.xds.edit(|mesh| mesh.gateway = true);
    lab.set_layout(Some(Layout { inbound: lab.at(443), ..lab.layout }));
    let gateway = "--env ENVOY_UID=0 --env ENVOY_KEEPER_GATEWAY=ingress";
    let before_the_swap = engine.container(gateway, BARE, &["ARGS"]);
    engine.await_serving(443);
    let (_, said) = engine.cluster.node("doctor");
    assert!(said.contains("may not be able to run") && said.contains("user = \"root\""), "{said}");
    drop(before_the_swap);
    let unprivileged = engine.container(gateway, KEEPER, &["ARGS"]);
    let keeper = keeper::Routes(([127, 0, 0, 1], 20400).into());
    within(secs(60), "health names the remedy", || keeper.get("/health").1.contains("--user root"));
    assert!(unprivileged.log().contains("ENVOY_UID has no effect"));
    assert_eq!(traffic::edition(lab.at(443)), None);
    drop(unprivileged);

    let _root = engine.container(&format!("{gateway} --user root"), KEEPER, &["ARGS"]);
    engine.await_serving(443);
    engine.assert_rotates("second");
    keeper.await_health(200, "ok");
}
