//! Compares a child with its parent in what each has fetched or learnt by itself.
//!
//! The comparison goes by Envoy's own report, and not by statistics, which users can switch off.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use keeper_core::dependencies::{Dependencies, DnsHost};
use keeper_core::text::one_line;
use keeper_host::blocking::ThreadPool;
use keeper_host::root::Root;

use super::admin::{Admin, HostLine};

/// What one Envoy said of the things that it depends on.
#[derive(Clone)]
pub struct Report {
    pub at: Instant,
    /// What Envoy's configuration names, and Envoy has not got. Each entry is a noun phrase.
    pub missing: BTreeSet<String>,
    /// A host that Envoy's outlier detection has ejected. A new Envoy would try that host again.
    pub ejected: Option<String>,
}

impl Report {
    pub async fn read(admin: &Admin, dependencies: &Dependencies) -> Result<Self> {
        let mut unresolved = dependencies.dns_hosts.clone();
        let mut ejected = None;
        let each = |HostLine { cluster, address, key, value }: HostLine| match key {
            "hostname" if !unresolved.is_empty() => {
                unresolved.remove(&DnsHost { cluster: cluster.into(), hostname: value.into() });
            }
            "health_flags" if value.contains("failed_outlier_check") => {
                ejected = Some(one_line(&format!("{address} from {cluster}")));
            }
            _ => {}
        };
        admin.hosts(&["hostname", "health_flags"], each).await?;
        let mut missing: BTreeSet<String> = (unresolved.iter())
            .map(|host| one_line(&format!("an address for {} in {}", host.hostname, host.cluster)))
            .collect();
        if dependencies.has_sds {
            let secrets = admin.warming_secrets().await?;
            missing.extend(secrets.iter().map(|name| one_line(&format!("the secret {name}"))));
        }
        Ok(Self { at: Instant::now(), missing, ejected })
    }
}

/// Names a file that has changed since an Envoy `started`. The text is a clause.
///
/// The start counts, and not the last update, since Envoy skips an update that is the same as the
/// one before, and so does not read the file again (Envoy at 00e0e56,
/// `source/common/listener_manager/listener_manager_impl.cc`).
pub async fn changed_file(dependencies: &Dependencies, started: SystemTime) -> Option<String> {
    static READERS: ThreadPool = ThreadPool::new(1);
    if dependencies.files.is_empty() {
        return None;
    }
    let files = dependencies.files.clone();
    let find = move || {
        let is_same = |path: &Path| {
            path.exists() && Root::Own.last_change(path).is_ok_and(|changed| changed <= started)
        };
        let path = files.into_iter().find(|path| !is_same(path))?;
        Some(format!("{} has changed since Envoy started", one_line(&path.to_string_lossy())))
    };
    let found = READERS.run(Duration::from_secs(5), find).await;
    found.unwrap_or_else(|error| Some(format!("Envoy's files cannot be read: {error}")))
}
