//! Compares a child with its parent in what each has fetched or learnt by itself.
//!
//! It goes by Envoy's own report, and not by statistics, which users can switch off.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

use super::admin::{Admin, HostLine};
use crate::model::dependencies::{Dependencies, DnsHost};
use crate::model::text::one_line;
use crate::sys::blocking::Workers;
use crate::sys::file::changed_at;

/// What one Envoy said of the things that it depends on.
#[derive(Clone)]
pub struct Report {
    pub at: Instant,
    /// What its configuration names, and it has not got. Each is a noun phrase.
    pub missing: BTreeSet<String>,
    /// A host that its outlier detection has ejected. A new Envoy would try that host again.
    pub ejected: Option<String>,
}

impl Report {
    pub async fn read(admin: &Admin, dependencies: &Dependencies) -> Result<Self> {
        let (mut unresolved, mut ejected) = (dependencies.dns_hosts.clone(), None);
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

/// A file that has changed since an Envoy `started`, as a clause.
///
/// An update may have had Envoy read it again, but Envoy skips one that is the same as the last.
pub async fn changed_file(dependencies: &Dependencies, started: SystemTime) -> Option<String> {
    static READERS: Workers = Workers::new(1);
    if dependencies.files.is_empty() {
        return None;
    }
    let files = dependencies.files.clone();
    let find = move || {
        // A path that resolves has no loop of links.
        let path = files.into_iter().find(|path| !path.exists() || !is_same(path, started))?;
        Some(format!("{} has changed since Envoy started", one_line(&path.to_string_lossy())))
    };
    let found = READERS.run(Duration::from_secs(5), find).await;
    found.unwrap_or_else(|error| Some(format!("Envoy's files cannot be read: {error}")))
}

/// Whether neither the file, nor a link or a folder on the way to it, has changed since `then`.
fn is_same(path: &Path, then: SystemTime) -> bool {
    path.ancestors().filter(|step| step.file_name().is_some()).all(|step| {
        let Ok(entry) = fs::symlink_metadata(step) else { return false };
        let changed = changed_at(&entry);
        // A new entry in a folder sets both of its times. A rename sets only one.
        let has_only_new_entries = entry.is_dir() && entry.modified().is_ok_and(|at| at == changed);
        let target = fs::read_link(step).map(|target| step.with_file_name(target));
        (changed <= then || has_only_new_entries) && target.map_or(true, |it| is_same(&it, then))
    })
}
