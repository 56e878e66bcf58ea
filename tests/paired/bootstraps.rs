//! A bootstrap in each form that Envoy takes.

use lab::*;

use crate::addresses::listener;
use crate::job::{Case, Job, Outcome, run_table};

const SUPERVISED: [Case; 8] = [
    ("YAML", |job| file(job, "envoy.yaml", &yaml(job))),
    ("JSON in a file that is named as YAML", |job| {
        file(job, "ENVOY.YML", &job.bootstrap.to_string());
    }),
    ("JSON as loose as protobuf allows", |job| {
        job.bootstrap["dynamic_resources"]["ads_config"]["api_type"] = "delta_grpc".into();
        job.bootstrap["node"]["metadata"]["note"] = "a\nb".into();
        let text = job.bootstrap.to_string().replace("\\n", "\n").replace("}]", "},\n]");
        file(job, "envoy.conf", &text.replace("\"node\"", "node").replace("\"web\"", "'w\"b'"));
    }),
    ("--config-yaml alone", |job| {
        job.args.truncate(2);
        config_yaml(job, &yaml(job));
    }),
    ("--config-yaml moves the admin port", |job| {
        config_yaml(job, "admin: {address: {socket_address: {port_value: 19005}}}");
        job.admin = Some(job.lab.at(19005).to_string());
    }),
    (
        "--config-yaml puts the admin API on a pipe, and has a section that the keeper passes on",
        |job| {
            config_yaml(
                job,
                "admin:\n  address: {pipe: {path: '@admin'}}\nstats_flush_interval: 1s",
            );
            job.admin = Some("@admin".into());
        },
    ),
    ("--config-yaml adds a listener to those of the file", |job| {
        listener(job, socket_address(job.lab.at(30001)), &[&job.lab.at(30001).to_string()]);
        listener(job, socket_address(job.lab.at(30002)), &[&job.lab.at(30002).to_string()]);
        let added = job.bootstrap["static_resources"]["listeners"].as_array_mut().unwrap().pop();
        config_yaml(job, &json!({"staticResources": {"listeners": [added]}}).to_string());
    }),
    ("--config-yaml has the stream and its token, and the file has the cluster", |job| {
        let dynamic = job.bootstrap.as_object_mut().unwrap().remove("dynamic_resources");
        config_yaml(job, &json!({"dynamic_resources": dynamic}).to_string());
    }),
];

const LEFT_TO_ENVOY: [Case; 4] = [
    ("protobuf's text format", |job| {
        let (ip, port) = (job.lab.ip, 19000);
        let text = format!(
            "admin {{ address {{ socket_address {{ address: '{ip}' port_value: {port} }} }} }}"
        );
        file(job, "envoy.pb_text", &text);
        job.bootstrap["admin"].take();
        config_yaml(job, &job.bootstrap.to_string());
        job.outcome = Outcome::Bare("protobuf");
    }),
    ("no xDS stream", |job| {
        let (inbound, app) = (job.lab.layout.inbound, job.lab.layout.app);
        job.bootstrap.as_object_mut().unwrap().remove("dynamic_resources");
        *agent_address(&mut job.bootstrap) = socket_address(app);
        let cluster = job.bootstrap["static_resources"]["clusters"][0].as_object_mut().unwrap();
        cluster.insert("name".into(), "app".into());
        listener(job, socket_address(inbound), &[]);
        job.outcome = Outcome::Bare("ads_config");
    }),
    ("Google's gRPC client", |job| {
        let target = json!({"target_uri": job.lab.xds.address, "stat_prefix": "consul"});
        let service = &mut job.bootstrap["dynamic_resources"]["ads_config"]["grpc_services"];
        service.as_object_mut().unwrap().remove("envoy_grpc");
        service["google_grpc"] = target;
        job.outcome = Outcome::Bare("envoy_grpc");
    }),
    ("an admin API that allows only some paths", |job| {
        job.bootstrap["admin"]["allow_paths"] = json!([{"exact": "/ready"}]);
        job.outcome = Outcome::Bare("allow_paths");
    }),
];

/// The lab's bootstrap as a person would write it, with an anchor and YAML 1.1's scalars.
fn yaml(job: &Job) -> String {
    let ip = job.lab.ip;
    format!(
        "# A sidecar.
!ignore from_consul: &from_consul
  ads: {{}}
  initial_fetch_timeout: 0s
admin:
  ignore_global_conn_limit: yes
  address:
    socket_address: {{ address: {ip}, port_value: 0x4a38 }}
node: {{ id: {PROXY_ID}, cluster: 'no' }}
static_resources:
  clusters:
  - name: local_agent
    connect_timeout: 0.5s
    http2_protocol_options: {{}}
    load_assignment:
      cluster_name: local_agent
      endpoints:
      - lb_endpoints:
        - endpoint: {{ address: {{ socket_address: {{ address: \"{ip}\", port_value: 8502 }} }} }}
dynamic_resources:
  lds_config: *from_consul
  cds_config: *from_consul
  ads_config:
    api_type: DELTA_GRPC
    grpc_services:
    - envoy_grpc: {{ cluster_name: local_agent }}
      initial_metadata:
      - key: x-consul-token
        value: >-
          {FIRST}
"
    )
}

fn file(job: &mut Job, name: &str, text: &str) {
    job.lab.write(name, text);
    *job.args.last_mut().unwrap() = name.into();
}

fn config_yaml(job: &mut Job, text: &str) {
    job.add_args(&["--config-yaml", text]);
    job.outcome = Outcome::InPlace;
}

#[test]
fn a_bootstrap_in_any_of_envoys_usual_forms_is_healthy_and_rotates() {
    run_table(&SUPERVISED);
}

#[test]
fn a_bootstrap_that_the_keeper_cannot_follow_still_serves_and_the_log_says_why() {
    run_table(&LEFT_TO_ENVOY);
}
