//! `node release` and `node status` on a node with many allocations.

use std::fs;
use std::net::SocketAddr;

use lab::nomad::{Cluster, NODE};
use lab::traffic::Load;
use lab::*;

const PROXIES: usize = 8;

pub fn release(cluster: &Cluster, old: &str, timeout: &str) -> (i32, String) {
    let file = cluster.path("old.token");
    fs::write(&file, old).unwrap();
    let line = format!("release --old-token-file {} --timeout {timeout}", file.display());
    let (status, said) = cluster.node(&line);
    assert!(!said.contains(old) && !said.contains(&cluster.token), "a token was printed");
    (status, said)
}

/// Waits until `count` proxies serve, and returns where.
pub fn await_proxies(cluster: &Cluster, count: usize) -> Vec<SocketAddr> {
    await_some("all proxies serve", secs(120), || {
        let services = cluster.consul.get("agent/services");
        let proxies = services.as_object()?.values().filter(|it| it["Kind"].is_string());
        let proxies: Vec<SocketAddr> =
            proxies.map(|it| (NODE, it["Port"].as_u64().unwrap() as u16).into()).collect();
        let all_serve = proxies.iter().all(|proxy| traffic::edition(*proxy).is_some());
        (proxies.len() == count && all_serve).then_some(proxies)
    })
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
