//! `node release` and `node status` on a node with many allocations.

use std::fs;
use std::net::SocketAddr;

use lab::nomad::{Cluster, NODE};
use lab::traffic::Load;
use lab::*;

use crate::MANUAL;

const PROXIES: usize = 8;

pub fn release(cluster: &Cluster, old: &str, timeout: &str) -> (i32, String) {
    let file = cluster.path("old.token");
    fs::write(&file, old).unwrap();
    let line = format!("release --old-token-file {} --timeout {timeout}", file.display());
    let (status, said) = cluster.node(&line);
    assert!(!said.contains(old), "a token was printed");
    (status, said)
}

/// Waits until `count` proxies serve, and returns where.
pub fn await_proxies(cluster: &Cluster, count: usize) -> Vec<SocketAddr> {
    await_some("all proxies serve", secs(120), || {
        let services = cluster.consul.get("agent/services");
        let proxies = services.as_object()?.values().filter(|service| service["Kind"].is_string());
        let proxies: Vec<SocketAddr> =
            proxies.map(|proxy| (NODE, proxy["Port"].as_u64().unwrap() as u16).into()).collect();
        let all_serve = proxies.iter().all(|proxy| traffic::edition(*proxy).is_some());
        (proxies.len() == count && all_serve).then_some(proxies)
    })
}

/// The job with the keeper as its sidecar's command, and a second service outside the mesh.
pub fn unchanged_job(cluster: &Cluster, options: &str, identity: &str) -> String {
    let (keeper, envoy) = (keeper::program(), tool(ENVOYS[1]));
    let command = format!("{} run --envoy {} {options} --", keeper.display(), envoy.display());
    with_plain_service(&crate::job(cluster, &command, identity), identity)
}

pub fn with_plain_service(job: &str, identity: &str) -> String {
    let plain = format!(
        r#"group "web" {{
          service {{
            name = "plain"
            port = "app"
            tags = ["first"]
            enable_tag_override = true
            {identity}
            check {{
              type     = "http"
              path     = "/healthy"
              interval = "1s"
              timeout  = "5s"
            }}
          }}"#
    );
    job.replace("group \"web\" {", &plain)
}

/// Makes an auth method for Nomad's services, and returns the block that gives one its identity.
pub fn workload_identity(cluster: &Cluster) -> &'static str {
    let (selector, name) = ("\"nomad_service\" in value", "${value.nomad_service}");
    cluster.trust_identities("nomad-workloads", "consul.io", selector, name);
    "identity {\n aud = [\"consul.io\"]\n ttl = \"1h\"\n }"
}

/// Runs a job, and waits until both its services are healthy in the catalog, and its keeper is too.
#[track_caller]
pub fn run(cluster: &Cluster, job: &str) -> SocketAddr {
    cluster.submit(job);
    let proxy = cluster.await_serving();
    within(secs(60), "both services pass", || passing(cluster) == [true; 2]);
    if job.contains(keeper::program().to_str().unwrap()) {
        cluster.await_keeper();
    }
    proxy
}

pub fn passing(cluster: &Cluster) -> [bool; 2] {
    let passes =
        |name| cluster.consul.get(&format!("health/service/{name}?passing"))[0].is_object();
    ["web", "plain"].map(passes)
}

#[track_caller]
pub fn assert_failing_checks_arrive(cluster: &Cluster) {
    within(secs(60), "both services pass", || passing(cluster) == [true; 2]);
    fs::remove_file(cluster.path("site/healthy")).unwrap();
    // If a restarted agent's first full sync fails, the agent syncs no check for up to 30 s.
    within(secs(75), "every failing check reaches the catalog", || passing(cluster) == [false; 2]);
}

/// Gives the job's sidecar an upstream. With this type, Nomad does not register it at every sync.
pub fn with_upstream(job: &str) -> String {
    let upstream =
        "destination_name = \"db\"\n destination_type = \"service\"\n local_bind_port = 9191";
    let sidecar =
        format!("sidecar_service {{\n proxy {{\n upstreams {{\n {upstream}\n }}\n }}\n }}");
    job.replace("sidecar_service {}", &sidecar)
}

/// Consul's own xDS shows that the registration lives, and the stand-in that the stream does.
#[track_caller]
pub fn assert_new_endpoints_arrive(cluster: &Cluster) {
    let (consul, address) = (&cluster.consul, "10.99.0.77");
    let (token, id) = (consul.token(), cluster.service_id() + "-sidecar-proxy");
    let proxy = json!({"DestinationServiceName": "db"});
    let db = json!({"Name": "db-proxy", "Kind": "connect-proxy", "Address": address, "Port": 1, "Proxy": proxy});
    consul.register(&token, db);
    soon("a new endpoint is offered", || {
        consul.offers_endpoint_to(&id, &cluster.xds, &token, address)
    });
    cluster.assert_updates_arrive();
}

#[test]
fn a_token_that_dies_with_no_release_is_shown_and_release_finds_it() {
    let mut cluster = Cluster::durable();
    run(&cluster, &unchanged_job(&cluster, "", ""));
    let count = |cluster: &Cluster, kind: &str, count: usize| {
        let series = format!("envoy_keeper_node_registrations{{token=\"{kind}\"}} {count}\n");
        cluster.await_node("metrics", |_, page| page.contains(&series));
    };
    count(&cluster, "current", 3);
    let page = cluster.node("metrics").1;
    let own: String = page
        .split_inclusive('\n')
        .filter(|line| line.contains("envoy_keeper_node_registrations"))
        .collect();
    sample::assert_matches(
        MANUAL,
        "envoy-keeper node metrics | grep envoy_keeper_node_registrations",
        &own,
    );
    cluster.await_node("status", |status, _| status == 0);
    let (status, said) = cluster.node("release");
    assert!(status == 0 && !said.contains("safe"), "{said}");

    let old = cluster.rotate_agent_token();
    // Once Nomad has restored the allocation, the agent learns of other tags for one service.
    cluster.keeper().await_token(&cluster.token);
    let mut plain = cluster.consul.get(&format!("agent/service/{}", cluster.id_of("plain")));
    let fields = ["ID", "Address", "Port", "Meta", "EnableTagOverride"];
    plain = fields.into_iter().map(|field| (field, plain[field].take())).collect();
    (plain["Name"], plain["Tags"]) = (json!("plain"), json!(["leader"]));
    cluster.consul.register(&old, plain);
    for kind in ["superseded", "dead"] {
        count(&cluster, kind, 3);
        let names_plain = |line: &str| line.starts_with("plain in ") && line.contains(kind);
        cluster.await_node("status", |status, said| status == 2 && said.lines().any(names_plain));
        if kind == "superseded" {
            cluster.await_node("status", |_, said| {
                sample::matches(MANUAL, "envoy-keeper node status", said)
            });
            cluster.consul.revoke(&old);
        }
    }
    let (status, said) = cluster.node("release --json");
    let report: Value = serde_json::from_str(&said[..=said.rfind('}').unwrap()]).unwrap();
    assert_eq!((status, &report["tokens"]), (0, &json!([keeper::fingerprint(&old)])), "{said}");
    assert!(!cluster.consul.has_saved(&old) && !cluster.consul.has_marks());
    cluster.await_node("status", |status, _| status == 0);
    assert_failing_checks_arrive(&cluster);
    assert_eq!(cluster.consul.tags("plain"), json!(["leader"]));
}

#[test]
fn nomad_is_proven_wherever_it_has_its_token_and_its_allocations() {
    let mut cluster = Cluster::durable();
    cluster.hide_token = true;
    cluster.hcl = format!("client {{ alloc_dir = {:?} }}", cluster.path("elsewhere"));
    cluster.restart_client();
    // One sidecar serves, and the other waits in its restart delay.
    let job = unchanged_job(&cluster, "", workload_identity(&cluster));
    run(&cluster, &job);
    let failing = crate::job(&cluster, "/bin/false -", "").replace("\"web\"", "\"waits\"");
    let delay = "restart {\n delay = \"1h\"\n interval = \"9h\"\n }\n network {";
    let before = cluster.consul.saved();
    let assert_held = |cluster: &Cluster, old: &str, flags: &str, words: &str| {
        let (status, said) = release(cluster, old, &format!("60s --ignore nomad{flags}"));
        assert!(status == 1 && said.contains(words), "{words}: {said}");
    };
    assert_held(&cluster, &cluster.token, "", "client.json; restart Nomad");

    let old = cluster.next_token();
    cluster.stop_client();
    let (status, said) = release(&cluster, &old, "0s");
    assert!(status == 1 && said.contains("no client is seen to run"), "{said}");
    let (status, said) = cluster.node("status");
    assert!(status == 2 && said.contains("Nomad: no client is seen to run"), "{said}");
    cluster.variables.push(("CONSUL_HTTP_TOKEN_other".into(), old.clone()));
    cluster.start_client();
    assert_held(&cluster, &old, "", "its environment; restart Nomad");

    cluster.variables.clear();
    cluster.restart_client();
    assert_held(&cluster, &old, " --nomad-alloc-dir /proc/sys", "correct --nomad-alloc-dir");
    assert_eq!(cluster.consul.saved(), before, "workload tokens are left alone");
    nomad::let_anyone_read_proxies(&cluster.consul);
    cluster.submit(&failing.replace("network {", delay));
    within(secs(60), "the sidecar waits", || {
        cluster.get("/v1/job/waits/allocations").to_string().contains("Task restarting in")
    });
    let (status, said) = release(&cluster, &old, "60s");
    assert!(status == 0 && said.contains(&cluster.consul.accessor_id(&old)), "{said}");

    fs::write(cluster.path("plugins.hcl"), &cluster.hcl).unwrap();
    let (status, said) = release(&cluster, &old, "0s");
    assert!(status == 1 && said.contains("plugins.hcl has changed"), "{said}");
    assert_eq!(release(&cluster, &old, "10s --ignore nomad").0, 0);
}

#[test]
fn release_moves_unchanged_jobs_off_the_old_token_and_says_when_it_may_go() {
    let mut cluster = Cluster::durable();
    let command =
        format!("{} run --envoy {} --", keeper::program().display(), tool(ENVOYS[1]).display());
    let outside = "service {\n name = \"outside-the-mesh\"\n port = \"app\"\n }";
    let job = crate::job(&cluster, &command, "");
    let with_count = |count: usize| {
        job.replace("group \"web\" {", &format!("group \"web\" {{\n count = {count}\n {outside}"))
    };
    cluster.submit(&with_count(PROXIES));
    let proxies = await_proxies(&cluster, PROXIES);
    let loads = [proxies[0], proxies[PROXIES - 1]].map(Load::start);

    let (status, said) = release(&cluster, &cluster.token, "1s");
    assert!(status == 1 && said.contains("restart Nomad with the new token"), "{said}");
    assert!(said.contains("outside-the-mesh"), "{said}");

    let old = cluster.rotate_agent_token();
    let restarted = std::time::Instant::now();
    // One allocation starts meanwhile, and one stops.
    cluster.submit(&with_count(PROXIES + 2));
    await_proxies(&cluster, PROXIES + 2);
    cluster.submit(&with_count(PROXIES + 1));
    let (status, said) = release(&cluster, &old, "90s");
    assert_eq!(status, 0, "{said}");
    println!("safe {:?} after Nomad's restart", restarted.elapsed());
    for service in fs::read_dir(cluster.consul.data.join("services")).unwrap().flatten() {
        assert!(!fs::read_to_string(service.path()).unwrap_or_default().contains(&old));
    }
    cluster.consul.revoke(&old);

    let edition = cluster.xds.publish();
    soon("updates arrive", || {
        proxies.iter().all(|proxy| traffic::edition(*proxy) == Some(edition))
    });
    await_proxies(&cluster, PROXIES + 1);
    let new = keeper::fingerprint(&cluster.token);
    soon("each row shows the new token twice", || {
        let (status, table) = cluster.node("status");
        status == 0
            && table.lines().filter(|row| row.matches(&new).count() == 2).count() == PROXIES + 1
    });
    loads.into_iter().for_each(Load::assert_nothing_lost);
    fs::remove_file(cluster.path("site/healthy")).unwrap();
    soon("every failing check reaches the catalog", || {
        cluster.consul.get("health/service/web?passing") == json!([])
    });
}
