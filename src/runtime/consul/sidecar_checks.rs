//! Recognises the two checks that Consul and Nomad give a sidecar, so that they can be written again.
//!
//! The API shows no check's definition. These two are known from the source (Consul 1.8.7,
//! `agent/sidecar_service.go`; Nomad 2.0.5, `connectSidecarRegistration` in
//! `command/agent/consul/connect.go`).

use keeper_host::consul::agent::Check;
use serde_json::{Value, json};

const LISTENING: &str = "Connect Sidecar Listening";
const ALIASING: &str = "Connect Sidecar Aliasing ";
/// Where a proxy has the host of its TCP check. Which of them counts depends on the agent's version.
const HOSTS: [&str; 2] = ["/Address", "/Proxy/LocalServiceAddress"];

/// Those of a proxy's checks that are Consul's or Nomad's.
#[derive(Default)]
pub struct SidecarChecks {
    /// The check's ID, and its entry of [`HOSTS`].
    listening: Option<(String, &'static str)>,
    aliasing: Option<String>,
    /// Whether a check has the TCP check's name, and its output does not show the proxy's address.
    /// That check has not run since the proxy was registered, or else is the owner's own.
    pub is_in_doubt: bool,
}

impl SidecarChecks {
    pub fn among(checks: &[Check], proxy: &Value) -> Self {
        let id = proxy["ID"].as_str().unwrap_or_default();
        let named = |name: &str, kind: &str| {
            checks.iter().find(|check| {
                check.id.strip_prefix("service:").is_some_and(|rest| rest.starts_with(id))
                    && check.service_id == id
                    && (check.name.as_str(), check.kind.as_str()) == (name, kind)
                    && check.notes.is_empty()
                    // Only newer agents show these two.
                    && ["", "0s", "10s"].contains(&check.interval.as_str())
                    && ["", "0s"].contains(&check.timeout.as_str())
            })
        };
        let tcp = named(LISTENING, "tcp");
        let listening = tcp.and_then(|check| {
            let is_shown =
                |host: &&str| check.output.contains(&format!(" {}:", target(proxy, host)));
            Some((check.id.clone(), HOSTS.into_iter().find(is_shown)?))
        });
        let alias = named(&format!("{ALIASING}{}", destination(proxy)), "alias");
        Self {
            is_in_doubt: tcp.is_some() && listening.is_none(),
            listening,
            aliasing: alias.map(|check| check.id.clone()),
        }
    }

    pub fn has_alias(&self) -> bool {
        self.aliasing.is_some()
    }

    /// Whether the TCP check, which had run before, has no output in `now`.
    pub fn has_lost_output(&self, now: &[Check]) -> bool {
        self.listening.as_ref().is_some_and(|(id, _)| {
            now.iter().any(|check| check.id == *id && check.output.is_empty())
        })
    }

    /// The checks for a registration of `proxy`. The agent keeps the status of each that it has.
    pub fn definitions(&self, proxy: &Value) -> Vec<Value> {
        let listening = self.listening.iter().map(|(id, host)| {
            json!({"CheckID": id, "Name": LISTENING, "TCP": target(proxy, host), "Interval": "10s"})
        });
        let service = destination(proxy);
        let aliasing = self.aliasing.iter().map(|id| {
            json!({"CheckID": id, "Name": format!("{ALIASING}{service}"), "AliasService": service})
        });
        listening.chain(aliasing).collect()
    }
}

/// The ID of the service that a sidecar stands in front of. It is empty if there is none.
pub fn destination(proxy: &Value) -> &str {
    proxy["Proxy"]["DestinationServiceID"].as_str().unwrap_or_default()
}

fn target(proxy: &Value, host: &str) -> String {
    let host = proxy.pointer(host).and_then(Value::as_str).unwrap_or_default();
    let port = &proxy["Port"];
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tcp_check_is_written_only_for_the_address_that_it_has_shown() {
        let proxy = json!({"ID": "p", "Address": "fd00::1", "Port": 21000,
            "Proxy": {"LocalServiceAddress": "127.0.0.1"}});
        for (output, interval, target) in [
            ("TCP connect [fd00::1]:21000: Success", "10s", json!("[fd00::1]:21000")),
            ("dial tcp 127.0.0.1:21000: connect: connection refused", "", json!("127.0.0.1:21000")),
            ("TCP connect 127.0.0.1:21000: Success", "1s", Value::Null),
            ("TCP connect 127.0.0.1:210001: Success", "", Value::Null),
            ("TCP connect 10.0.0.1:21000: Success", "", Value::Null),
            ("", "", Value::Null),
        ] {
            let check = json!({"CheckID": "service:p:1", "ServiceID": "p", "Name": LISTENING,
                "Type": "tcp", "Output": output, "Interval": interval});
            let found = SidecarChecks::among(&[serde_json::from_value(check).unwrap()], &proxy);
            assert_eq!(Value::from(found.definitions(&proxy))[0]["TCP"], target, "{output}");
        }
    }
}
