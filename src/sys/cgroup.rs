//! The cgroup's memory limit, in v1 or v2: whether a second Envoy fits, and whether one was killed.

use std::fs;
use std::path::{Path, PathBuf};

const MIB: u64 = 1024 * 1024;
/// Envoy's code is page cache, which the kernel can drop, but not without stalling it.
const ROOM_FOR_CODE: u64 = 24 * MIB;
/// What must be left once both Envoys have their configuration, for traffic and for the keeper.
const RESERVE: u64 = 16 * MIB;
/// v1 writes "no limit" as a number near the largest.
const UNLIMITED: u64 = 1 << 60;

/// The keeper's cgroup and those above it, each of which can have a limit.
#[derive(Debug, Default)]
pub struct Cgroups(Vec<PathBuf>);

/// A memory limit, and the room that it leaves.
#[derive(Debug, PartialEq)]
pub struct Limit {
    pub mib: u64,
    /// What is left once the page cache has been given up.
    free: u64,
}

impl Cgroups {
    pub fn own() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        Self::find(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo")).unwrap_or_default()
    }

    fn find(memberships: &str, mounts: &str) -> Option<Self> {
        let has_memory = |list: &str| list.split(',').any(|name| name == "memory");
        let groups =
            || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let v1 = groups().find(|(controllers, _)| has_memory(controllers));
        let (_, group) = v1.or_else(|| groups().find(|(controllers, _)| controllers.is_empty()))?;
        mounts.lines().rev().find_map(|line| {
            let (mount, kind) = line.split_once(" - ")?;
            let fits = match kind.split(' ').collect::<Vec<_>>()[..] {
                ["cgroup", _, options] => has_memory(options),
                ["cgroup2", ..] => v1.is_none(),
                _ => false,
            };
            // In a container the mount shows only a part of the tree.
            let mut fields = mount.split(' ').skip(3);
            let (root, at) = (fields.next()?, Path::new(fields.next()?));
            let below = Path::new(group).strip_prefix(root).ok().filter(|_| fits)?;
            Some(Self(below.ancestors().map(|part| at.join(part)).collect()))
        })
    }

    /// The limit that leaves the least room.
    pub fn limit(&self) -> Option<Limit> {
        let limits = self.0.iter().filter_map(|group| {
            let file = |names: [&str; 2]| {
                names.iter().find_map(|it| fs::read_to_string(group.join(it)).ok())
            };
            let number = |names| file(names)?.trim().parse::<u64>().ok();
            let limit =
                number(["memory.max", "memory.limit_in_bytes"]).filter(|it| *it < UNLIMITED)?;
            let used = number(["memory.current", "memory.usage_in_bytes"])?;
            let stat = fs::read_to_string(group.join("memory.stat")).ok()?;
            let cached = |key| value(&stat, &format!("total_{key}")).or_else(|| value(&stat, key));
            let cache: u64 = ["active_file", "inactive_file"].into_iter().filter_map(cached).sum();
            Some(Limit { mib: limit / MIB, free: limit.saturating_sub(used.saturating_sub(cache)) })
        });
        limits.min_by_key(|limit| limit.free)
    }

    /// Whether there is room for another Envoy as large as `serving`, and a quarter more.
    pub fn check_headroom(&self, serving: u32) -> Result<(), String> {
        let status = fs::read_to_string(format!("/proc/{serving}/status")).unwrap_or_default();
        self.check_headroom_for(value(&status, "RssAnon:").unwrap_or(0) * 1024)
    }

    pub fn check_headroom_for(&self, heap: u64) -> Result<(), String> {
        let needed = heap + heap / 4 + ROOM_FOR_CODE;
        match self.limit() {
            Some(Limit { mib, free }) if free < needed => Err(format!(
                "a second Envoy needs about {} MiB, and the memory limit of {mib} MiB leaves {} MiB; \
                 raise the limit, or use --rotation in-place",
                needed / MIB,
                free / MIB
            )),
            _ => Ok(()),
        }
    }

    /// The limit, if it leaves too little to go through with a handover.
    pub fn tight_limit(&self) -> Option<Limit> {
        self.limit().filter(|limit| limit.free < RESERVE)
    }

    /// How many processes of this cgroup the kernel has killed for lack of memory.
    pub fn oom_kills(&self) -> u64 {
        let count = |name| value(&fs::read_to_string(self.0.first()?.join(name)).ok()?, "oom_kill");
        count("memory.events").or_else(|| count("memory.oom_control")).unwrap_or(0)
    }
}

fn value(table: &str, key: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &[(&str, String)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        root
    }

    fn mib(count: u64) -> String {
        format!("{}\n", count * MIB)
    }

    #[test]
    fn in_v2_a_limit_above_the_own_group_counts_and_page_cache_does_not() {
        let root = tree(&[
            ("a/b/memory.max", "max\n".into()),
            ("a/b/memory.events", "oom 3\noom_kill 2\n".into()),
            ("a/memory.max", mib(128)),
            ("a/memory.current", mib(120)),
            ("a/memory.stat", format!("anon 1\nactive_file {}inactive_file {}", mib(20), mib(21))),
        ]);
        let mounts =
            format!("30 25 0:26 / {} rw shared:4 - cgroup2 none rw", root.path().display());
        let groups = Cgroups::find("0::/a/b\n", &mounts).unwrap();
        assert_eq!(groups.limit(), Some(Limit { mib: 128, free: 49 * MIB }));
        assert_eq!(groups.oom_kills(), 2);
        assert!(groups.check_headroom_for(20 * MIB).is_ok());
        assert!(groups.check_headroom_for(21 * MIB).unwrap_err().contains("limit of 128 MiB"));
    }

    #[test]
    fn in_v1_a_container_finds_its_group_at_the_mount() {
        let root = tree(&[
            ("memory.limit_in_bytes", mib(64)),
            ("memory.usage_in_bytes", mib(60)),
            ("memory.stat", format!("inactive_file 0\ntotal_inactive_file {}", mib(6))),
        ]);
        let mounts = format!(
            "1 0 0:1 /docker/x {} ro - cgroup cgroup rw,memory\n2 0 0:2 / /u rw - cgroup2 none rw",
            root.path().display()
        );
        let groups = Cgroups::find("4:memory:/docker/x\n0::/\n", &mounts).unwrap();
        assert_eq!(groups.limit(), Some(Limit { mib: 64, free: 10 * MIB }));
    }
}
