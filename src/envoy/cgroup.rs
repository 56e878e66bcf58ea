//! The cgroup's limits on memory and on tasks, in v1 or v2, and what the kernel has killed.

use std::fs;
use std::path::{Path, PathBuf};

use keeper_host::procfs::{self, value};

/// Cgroup v1 writes "no limit" as a number near the largest.
const UNLIMITED: u64 = 1 << 60;

/// The keeper's cgroup and those above it, each of which can have a limit. In v1 each controller
/// has a tree of its own.
#[derive(Debug)]
pub struct Cgroups {
    memory: Vec<PathBuf>,
    pids: Vec<PathBuf>,
}

/// A limit, and the room that it leaves.
#[derive(Debug, PartialEq)]
pub struct Limit {
    pub most: u64,
    pub free: u64,
}

impl Cgroups {
    pub fn own() -> Self {
        Self::new(&procfs::text("self/cgroup"), &procfs::text("self/mountinfo"))
    }

    fn new(memberships: &str, mounts: &str) -> Self {
        let find = |controller| Self::find(controller, memberships, mounts).unwrap_or_default();
        Self { memory: find("memory"), pids: find("pids") }
    }

    fn find(controller: &str, memberships: &str, mounts: &str) -> Option<Vec<PathBuf>> {
        let is_in = |list: &str| list.split(',').any(|name| name == controller);
        let groups =
            || memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        let v1 = groups().find(|(controllers, _)| is_in(controllers));
        let (_, group) = v1.or_else(|| groups().find(|(controllers, _)| controllers.is_empty()))?;
        mounts.lines().rev().find_map(|line| {
            let (mount, kind) = line.split_once(" - ")?;
            let fits = match kind.split(' ').collect::<Vec<_>>()[..] {
                ["cgroup", _, options] => is_in(options),
                ["cgroup2", ..] => v1.is_none(),
                _ => false,
            };
            // In a container the mount shows only a part of the tree.
            let mut fields = mount.split(' ').skip(3);
            let root = fields.next()?;
            let at = Path::new(fields.next()?);
            let below = Path::new(group).strip_prefix(root).ok().filter(|_| fits)?;
            Some(below.ancestors().map(|part| at.join(part)).collect())
        })
    }

    /// The limit that leaves the fewest bytes, once the page cache has been given up.
    pub fn memory_limit(&self) -> Option<Limit> {
        let limits = self.memory.iter().filter_map(|group| {
            // Above `memory.high` the kernel stalls every process of the group.
            let most = least(group, &["memory.max", "memory.high", "memory.limit_in_bytes"])?;
            let used = least(group, &["memory.current", "memory.usage_in_bytes"])?;
            let stat = fs::read_to_string(group.join("memory.stat")).ok()?;
            let cached = |key| value(&stat, &format!("total_{key}")).or_else(|| value(&stat, key));
            let cache: u64 = ["active_file", "inactive_file"].into_iter().filter_map(cached).sum();
            Some(Limit { most, free: most.saturating_sub(used.saturating_sub(cache)) })
        });
        limits.min_by_key(|limit| limit.free)
    }

    /// The limit that leaves the fewest threads and processes.
    pub fn task_limit(&self) -> Option<Limit> {
        let limits = self.pids.iter().filter_map(|group| {
            let most = least(group, &["pids.max"])?;
            Some(Limit { most, free: most.saturating_sub(least(group, &["pids.current"])?) })
        });
        limits.min_by_key(|limit| limit.free)
    }

    /// How many processes of this cgroup the kernel has killed for lack of memory.
    pub fn oom_kills(&self) -> u64 {
        let count =
            |name| value(&fs::read_to_string(self.memory.first()?.join(name)).ok()?, "oom_kill");
        count("memory.events").or_else(|| count("memory.oom_control")).unwrap_or(0)
    }
}

/// The least number in those of the group's files that have one.
fn least(group: &Path, names: &[&str]) -> Option<u64> {
    let number = |name| fs::read_to_string(group.join(name)).ok()?.trim().parse().ok();
    names.iter().filter_map(number).filter(|number| *number < UNLIMITED).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1024 * 1024;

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
            ("a/b/pids.max", "20\n".into()),
            ("a/b/pids.current", "17\n".into()),
            ("a/memory.max", mib(256)),
            ("a/memory.high", mib(128)),
            ("a/memory.current", mib(120)),
            ("a/memory.stat", format!("anon 1\nactive_file {}inactive_file {}", mib(20), mib(21))),
        ]);
        let mounts =
            format!("30 25 0:26 / {} rw shared:4 - cgroup2 none rw", root.path().display());
        let groups = Cgroups::new("0::/a/b\n", &mounts);
        assert_eq!(groups.memory_limit(), Some(Limit { most: 128 * MIB, free: 49 * MIB }));
        assert_eq!(groups.oom_kills(), 2);
        assert_eq!(groups.task_limit(), Some(Limit { most: 20, free: 3 }));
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
        let groups = Cgroups::new("4:memory:/docker/x\n0::/\n", &mounts);
        assert_eq!(groups.memory_limit(), Some(Limit { most: 64 * MIB, free: 10 * MIB }));
    }
}
