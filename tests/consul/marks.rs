//! A keeper's mark or takeover costs a service no check, no tag and not its maintenance mode.

use lab::consul::Consul;
use lab::slow_agent::SlowAgent;
use lab::*;

/// As Nomad would name them. No Nomad runs here, so a mark stays until it is taken back.
const SERVICE: &str = "_nomad-task-0e0e0e0e-0000-0000-0000-000000000000-group-web-web-8080";

fn setup() -> (Lab, Consul) {
    let lab = Lab::new();
    let (consul, proxy_id) = (lab.consul(), format!("{SERVICE}-sidecar-proxy"));
    let token = consul.token();
    let service = json!({"ID": SERVICE, "Name": "web", "Port": 8080, "Tags": ["first"],
        "EnableTagOverride": true, "Connect": {"SidecarService": {"Port": 21000, "EnableTagOverride": true}}});
    consul.register(&token, service);
    lab.xds.edit(|mesh| mesh.proxies = [(proxy_id.clone(), lab.layout)].into());
    lab.write_bootstrap("", |bootstrap| bootstrap["node"]["id"] = proxy_id.into());
    lab.write("token", &token);
    (lab, consul)
}

#[test]
fn a_keeper_marks_a_service_only_while_it_has_nothing_to_lose() {
    let (lab, consul) = setup();
    let keeper = lab.keeper().args(crate::http(&lab)).start();
    let await_problem = |words: &str| {
        soon(words, || keeper.status()["registration"]["problem"].to_string().contains(words));
    };
    consul.set_maintenance(SERVICE, true);
    lab.write("token", consul.token());
    await_problem("maintenance");
    assert!(!consul.has_marks());
    consul.set_maintenance(SERVICE, false);
    soon("the service is marked after all", || consul.has_marks());

    let check =
        json!({"Name": "mine", "TTL": "1h", "ServiceID": format!("{SERVICE}-sidecar-proxy")});
    consul.put("agent/check/register", check);
    soon("the mark is taken back", || !consul.has_marks());
    await_problem("its check mine");
    consul.put("agent/check/deregister/mine", Value::Null);
    soon("the service is marked again", || consul.has_marks());
    assert_eq!(keeper.status()["registration"]["renewed_seconds_ago"], Value::Null);
}

#[test]
fn a_takeover_keeps_checks_maintenance_mode_and_the_catalogs_tags() {
    let (lab, consul) = setup();
    consul.set_maintenance(SERVICE, true);
    consul.put("agent/check/register", json!({"Name": "mine", "TTL": "1h", "ServiceID": SERVICE}));
    let checks = || consul.get("agent/checks").as_object().unwrap().len();
    assert_eq!(checks(), 4);
    let names = ["web", "web-sidecar-proxy"];
    names.iter().for_each(|name| consul.override_tags(name, &["leader"]));
    let token = consul.token();
    lab.write("token", &token);
    let _keeper = lab.keeper().args(crate::http(&lab)).args("--reregister always").start();
    let proxy_id = format!("{SERVICE}-sidecar-proxy");
    soon("it is taken over", || consul.registration_token(&proxy_id) == Some(token.clone()));
    throughout(secs(3), "both keep their tags", || {
        names.iter().all(|name| consul.tags(name) == json!(["leader"]))
    });
    assert_eq!(checks(), 4);
}

/// Consul 1.8 has no `Ports`, so the test answers in the place of an agent that shows both `Port`
/// and `Ports` of a service. Such an agent refuses a registration that has both.
#[test]
fn a_mark_and_a_takeover_write_only_the_ports_of_a_multi_port_service() {
    let ports =
        json!([{"Name": "admin", "Port": 81}, {"Name": "http", "Port": 80, "Default": true}]);
    for (mode, is_marked) in [("auto", true), ("always", false)] {
        let id = if is_marked { SERVICE } else { "web" };
        let (lab, proxy_id) = (Lab::new(), format!("{id}-sidecar-proxy"));
        let service = json!({"ID": id, "Service": "web", "Port": 80, "Ports": ports});
        let proxy = json!({"ID": proxy_id, "Service": "web-sidecar-proxy", "Kind": "connect-proxy",
            "Port": 80, "Ports": ports, "Proxy": {"DestinationServiceID": id}});
        let agent = canned::Server::start(lab.at(8500), move |path| match path {
            "/v1/status/leader" => Some(json!("leader")),
            "/v1/agent/checks" | "/v1/agent/service/register" => Some(json!({})),
            "/v1/catalog/service/web-sidecar-proxy" => Some(json!([{"ServiceID": proxy["ID"]}])),
            _ => {
                let wanted = path.strip_prefix("/v1/agent/service/")?;
                [&service, &proxy].into_iter().find(|found| found["ID"] == wanted).cloned()
            }
        });
        lab.xds.edit(|mesh| mesh.proxies = [(proxy_id.clone(), lab.layout)].into());
        lab.write_bootstrap("", |bootstrap| bootstrap["node"]["id"] = json!(proxy_id));
        lab.write("token", FIRST);
        let _keeper =
            lab.keeper().args(crate::http(&lab)).args(format!("--reregister {mode}")).start();
        lab.xds.grant("the-next-token");
        lab.write("token", "the-next-token");
        let await_written = |id: &str| {
            await_some(&format!("{id} is registered again"), SOON, || {
                agent.bodies().into_iter().find(|body| body["ID"] == id)
            })
        };
        let written = await_written(if is_marked { id } else { &proxy_id });
        assert_eq!((written.get("Port"), &written["Ports"]), (None, &ports));
        assert_eq!(written["Meta"]["envoy-keeper-resync"].is_string(), is_marked);
    }
}

#[test]
fn a_mark_that_crosses_a_jobs_stop_does_not_bring_its_service_back() {
    for keeper_stops_too in [false, true] {
        let (lab, consul) = setup();
        let slow = SlowAgent::start(lab.at(8600), consul.address);
        let keeper = lab.keeper().args(format!("--http-addr {}", slow.address)).start();
        slow.hold(true);
        lab.write("token", consul.token());
        slow.await_write();
        consul.put(&format!("agent/service/deregister/{SERVICE}"), Value::Null);
        if keeper_stops_too {
            keeper.signal(Signal::SIGTERM);
        }
        slow.hold(false);
        soon("the write has arrived", || !slow.is_holding_a_write());
        let is_gone = || {
            consul.get("agent/services") == json!({})
                && consul.get("catalog/service/web") == json!([])
        };
        let start = std::time::Instant::now();
        throughout(secs(5), "it stays gone", || is_gone() || start.elapsed() < secs(3));
    }
}
