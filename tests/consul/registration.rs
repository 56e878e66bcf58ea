use lab::consul::Consul;
use lab::traffic::Connection;
use lab::*;

/// A registered proxy, with one token for its registration and its stream.
fn setup() -> (Lab, Consul, String) {
    let lab = Lab::new();
    let consul = lab.consul();
    let token = consul.token();
    lab.register(&consul, &token, json!({}));
    lab.write_bootstrap("", |_| {});
    lab.write("token", &token);
    (lab, consul, token)
}

fn add_upstream_instance(consul: &Consul, address: &str) {
    let proxy = json!({"DestinationServiceName": "db"});
    let service = json!({"ID": address, "Name": "db-proxy", "Kind": "connect-proxy", "Address": address, "Port": 1, "Proxy": proxy});
    consul.register(&consul.token(), service);
}

fn rotate(lab: &Lab, consul: &Consul, keeper: &Keeper) -> String {
    let token = consul.token();
    lab.write("token", &token);
    keeper.await_token(&token);
    token
}

#[track_caller]
fn await_holder(consul: &Consul, token: &str) {
    soon("the proxy is on the token", || {
        consul.registration_token(PROXY_ID).as_deref() == Some(token)
    });
}

#[test]
fn always_keeps_upstreams_arriving_where_never_shows_the_fault() {
    for mode in ["always", "never"] {
        let (lab, consul, old) = setup();
        let keeper =
            lab.keeper().args(crate::http(&lab)).args(format!("--reregister {mode}")).start();
        add_upstream_instance(&consul, "127.9.9.1");
        soon("Consul's own xDS works", || consul.offers_endpoint(&lab, &old, "127.9.9.1"));
        let before = consul.get(&format!("agent/service/{PROXY_ID}"));

        let new = rotate(&lab, &consul, &keeper);
        await_holder(&consul, if mode == "always" { &new } else { &old });
        consul.revoke(&old);
        add_upstream_instance(&consul, "127.9.9.2");
        let arrives = || consul.offers_endpoint(&lab, &new, "127.9.9.2");
        match mode {
            "always" => soon("the new instance arrives", arrives),
            _ => throughout(secs(5), "the new instance is missed", || !arrives()),
        }
        assert_eq!(consul.get(&format!("agent/service/{PROXY_ID}"))["Proxy"], before["Proxy"]);
        keeper.await_health(200, "ok");
    }
}

#[test]
fn auto_takes_over_on_evidence_and_not_before() {
    for die_together in [false, true] {
        let (lab, consul, old) = setup();
        lab.xds.edit(|mesh| mesh.abort_on_dead_registration = true);
        let keeper = lab.keeper().args(crate::http(&lab)).start();
        let (load, new) = (lab.load(), consul.token());
        if die_together {
            consul.revoke(&old);
            keeper.await_health(503, "acl_not_found");
            lab.write("token", &new);
        } else {
            lab.write("token", &new);
            keeper.await_token(&new);
            throughout(secs(2), "a sound registration is left alone", || {
                consul.registration_token("web") == Some(old.clone())
            });
            consul.revoke(&old);
        }
        await_holder(&consul, &new);
        keeper.await_health(200, "ok");
        add_upstream_instance(&consul, "127.9.9.3");
        soon("a new instance arrives", || consul.offers_endpoint(&lab, &new, "127.9.9.3"));
        await_holder(&consul, &rotate(&lab, &consul, &keeper));
        load.assert_nothing_lost();
    }
}

#[test]
fn checks_left_on_a_dead_token_are_reported() {
    let (lab, consul, old) = setup();
    consul.put_as(
        &old,
        "agent/check/register",
        json!({"Name": "alive", "ServiceID": "web", "TTL": "1h"}),
    );
    let keeper = lab.keeper().args(crate::http(&lab)).args("--reregister always").start();
    await_holder(&consul, &rotate(&lab, &consul, &keeper));
    throughout(secs(2), "their token still lives", || keeper.has_health(200, "ok"));
    consul.revoke(&old);
    keeper.await_health(200, "checks_stale");
    assert!(consul.get("agent/checks")["alive"].is_object());
}

#[test]
fn nothing_is_registered_while_stopping_and_an_orphaned_proxy_is_removed() {
    let (lab, consul, old) = setup();
    let mut keeper = lab
        .keeper()
        .args(crate::http(&lab))
        .args("--reregister always --shutdown-timeout 1m")
        .start();
    keeper.await_log("moved the registration");
    let long = Connection::established(lab.layout.tcp);
    keeper.signal(Signal::SIGTERM);
    keeper.await_health(503, "stopping");
    rotate(&lab, &consul, &keeper);
    throughout(secs(2), "it is not moved", || {
        consul.registration_token(PROXY_ID) == Some(old.clone())
    });

    consul.put("agent/service/deregister/web", Value::Null);
    drop(long);
    assert_eq!(keeper.process.exit_code(SOON), Some(0));
    assert_eq!(consul.get("agent/services"), json!({}));
}

fn set_defaults(consul: &Consul, protocol: &str, gateway: &str, paths: Value) {
    let config = json!({"protocol": protocol, "local_connect_timeout_ms": protocol.len()});
    consul.put(
        "config",
        json!({"Kind": "proxy-defaults", "Name": "global", "Config": config,
        "MeshGateway": {"Mode": gateway}, "Expose": {"Paths": paths}}),
    );
}

/// Consul 1.8 itself keeps an upstream's first merged protocol, on a proxy that nobody has touched.
fn without_upstream_config(mut proxy: Value) -> Value {
    proxy["Upstreams"][0]["Config"].take();
    proxy
}

#[test]
fn a_taken_over_proxy_follows_central_defaults_as_its_untouched_twin_does() {
    for merges in [true, false] {
        let lab = Lab::new();
        let consul = lab.consul_with(json!({"enable_central_service_config": merges}));
        let token = consul.token();
        lab.write("token", &token);
        set_defaults(
            &consul,
            "http",
            "local",
            json!([{"Path": "/m", "LocalPathPort": 81, "ListenerPort": 21500}]),
        );
        // An agent that merges nothing shows only what is the proxy's own, even if a default equals it.
        let own = if merges { json!({"bind_port": 1}) } else { json!({"protocol": "http"}) };
        lab.register(&consul, &token, own.clone());
        let upstreams = json!([{"DestinationName": "db", "LocalBindPort": 9191}]);
        let proxy = json!({"DestinationServiceName": "web", "DestinationServiceID": "web", "Config": own, "Upstreams": upstreams});
        consul.register(
            &token,
            json!({"Name": "twin", "Kind": "connect-proxy", "Port": 21001, "Proxy": proxy}),
        );
        let shown = |id| consul.get(&format!("agent/service/{id}"))["Proxy"].clone();
        let keeper = lab.keeper().args(crate::http(&lab)).args("--reregister always").start();
        for (protocol, gateway) in [("tcp", "remote"), ("http2", "none")] {
            await_holder(&consul, &rotate(&lab, &consul, &keeper));
            soon("it has lost nothing", || {
                without_upstream_config(shown(PROXY_ID)) == without_upstream_config(shown("twin"))
            });
            set_defaults(&consul, protocol, gateway, json!([]));
            soon("the twin follows", || !merges || shown("twin")["Config"]["protocol"] == protocol);
            soon("so does the proxy", || {
                without_upstream_config(shown(PROXY_ID)) == without_upstream_config(shown("twin"))
            });
        }
    }
}

#[test]
fn checks_that_no_longer_reach_the_catalog_are_noticed() {
    let (lab, consul, old) = setup();
    let check = json!({"Name": "alive", "ServiceID": "web", "TTL": "1h", "Status": "passing"});
    consul.put_as(&old, "agent/check/register", check);
    let keeper = lab.keeper().args(crate::http(&lab)).start();
    let new = rotate(&lab, &consul, &keeper);
    soon("the catalog has it", || consul.get("health/checks/web")[0]["Status"] == "passing");
    consul.revoke(&old);
    consul.put("agent/check/fail/alive", Value::Null);
    keeper.await_health_within(secs(60), 200, "checks_stale");
    assert_eq!(consul.get("health/checks/web")[0]["Status"], "passing");
    await_holder(&consul, &new);
}

/// Consul 1.8 has no extensions, so the test answers in the place of the catalog.
#[test]
fn a_takeover_keeps_envoy_extensions_or_does_not_happen() {
    let lua = json!([{"Name": "builtin/lua"}]);
    let instance = |extensions: &Value| json!({"ServiceID": PROXY_ID, "ServiceProxy": {"EnvoyExtensions": extensions}});
    let ambiguous = json!([instance(&lua), instance(&json!([]))]);
    for (mode, catalog, written) in [
        ("auto", json!([instance(&lua)]), Some(&lua)),
        ("auto", ambiguous.clone(), None),
        ("always", ambiguous, Some(&Value::Null)),
    ] {
        let lab = Lab::new();
        let proxy =
            json!({"ID": PROXY_ID, "Service": PROXY_ID, "Kind": "connect-proxy", "Proxy": {}});
        let agent = canned::Server::start(lab.at(8500), move |path| match path {
            "/v1/status/leader" => Some(json!("leader")),
            "/v1/agent/checks" | "/v1/agent/service/register" => Some(json!({})),
            "/v1/agent/service/web-sidecar-proxy" => Some(proxy.clone()),
            "/v1/catalog/service/web-sidecar-proxy" => Some(catalog.clone()),
            _ => None,
        });
        let keeper =
            lab.keeper().args(crate::http(&lab)).args(format!("--reregister {mode}")).start();
        lab.xds.edit(|mesh| mesh.fault = Some(xds::Status::aborted(xds::ABORTED)));
        keeper.await_log(if written.is_some() {
            "moved the registration"
        } else {
            "cannot be written back whole"
        });
        let bodies = agent.bodies();
        assert_eq!(bodies.first().map(|body| &body["Proxy"]["EnvoyExtensions"]), written);
        if mode == "always" {
            keeper.await_log("may have lost something");
        }
    }
}
