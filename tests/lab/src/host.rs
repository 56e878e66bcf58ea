//! Gives a test namespaces and cgroups of its own, which needs root.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sched::{CloneFlags, unshare};

use crate::process::{Process, children, outcome, run, sh};
use crate::{SOON, await_some, repository};

/// Moves this thread, and all that it starts from now on, into new network and mount namespaces.
pub fn isolate() {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).expect("this test needs root");
    sh("mount --make-rprivate / && ip link set lo up");
}

/// A PID namespace. Dropping the sandbox ends every process that was started in it.
pub struct Sandbox {
    holder: Process,
    init: u32,
}

impl Sandbox {
    pub fn new(log: &Path) -> Self {
        Self::with_namespaces(&[], log)
    }

    /// Makes a sandbox with its own `/etc`, `/opt` and `/srv`, and a network that has `ip` on `bridge`.
    pub fn machine(log: &Path, bridge: &str, ip: Ipv4Addr) -> Self {
        let sandbox = Self::with_namespaces(&["--net"], log);
        let (init, link) = (sandbox.init, format!("to-{}", sandbox.init));
        sh(&format!(
            "ip link add {link} type veth peer name node netns {init} && ip link set {link} master {bridge} up"
        ));
        let setup = format!(
            "ip link set lo up; ip addr add {ip}/24 dev node; ip link set node up
             for at in /opt /srv; do mount -t tmpfs none $at; done; mkdir /run/etc /run/work
             mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/work none /etc"
        );
        run(sandbox.command("sh").args(["-ec", &setup]));
        sandbox
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = PathBuf::from(format!("/proc/{}/root{path}", self.init));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn with_namespaces(more: &[&str], log: &Path) -> Self {
        // The first process must reap the orphans, and a waiting shell does.
        let setup = "mount --make-rshared / && for at in /run /var/lib /dev/shm; do mount -t tmpfs none $at; done && \
                     touch /run/ready && sleep 3600 & wait";
        let mut command = Command::new("unshare");
        command.args(more).args(["--pid", "--kill-child", "--mount-proc", "sh", "-c", setup]);
        Self::start(&mut command, log)
    }

    /// Makes a sandbox whose first process is a real systemd, in `cgroup`, with only empty targets.
    pub fn with_systemd(cgroup: &CgroupParent, log: &Path) -> Self {
        let unshare = "unshare --pid --kill-child --mount-proc --cgroup --uts --ipc";
        let enter = format!(
            "group=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET)/{}; \
             mkdir $group; echo $$ >$group/cgroup.procs; exec {unshare} \"$0\"",
            cgroup.0
        );
        let mut command = Command::new("sh");
        Self::start(command.args(["-ec", &enter]).arg(repository().join("tests/lab/boot")), log)
    }

    fn start(command: &mut Command, log: &Path) -> Self {
        let holder = Process::start(command, log);
        let init = await_some("the sandbox is up", SOON, || {
            children(holder.pid())
                .pop()
                .filter(|pid| Path::new(&format!("/proc/{pid}/root/run/ready")).exists())
        });
        Self { holder, init }
    }

    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command
            .args(["--target", &self.init.to_string(), "--pid", "--mount", "--net"])
            .arg(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.holder.kill();
    }
}

/// The parent of the cgroups that daemons make. Dropping the parent removes those cgroups.
pub struct CgroupParent(pub String);

impl Drop for CgroupParent {
    fn drop(&mut self) {
        let remove = format!("find /sys/fs/cgroup -depth -type d -path '*/{}*' -delete", self.0);
        // Processes that are still dying keep their groups busy for a moment.
        for _ in 0..20 {
            if outcome(Command::new("sh").args(["-c", &remove])).0 == 0 {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
    }
}

/// A cgroup, in v1 or v2, whichever this machine has.
pub struct Cgroup {
    path: PathBuf,
    is_v1: bool,
}

impl Cgroup {
    fn of(controller: &str) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let v1_group = own.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(group)
        });
        let parent = v1_group.map(|group| format!("{controller}{group}")).unwrap_or_default();
        let name = format!("envoy-keeper-test-{}", fastrand::u32(..));
        let path = Path::new("/sys/fs/cgroup").join(parent).join(name);
        fs::create_dir(&path).unwrap();
        Self { path, is_v1: v1_group.is_some() }
    }

    /// Makes a cgroup that allows `percent` of one core.
    pub fn with_cpu(percent: u32) -> Self {
        let group = Self::of("cpu");
        let file = if group.is_v1 { "cpu.cfs_quota_us" } else { "cpu.max" };
        fs::write(group.path.join(file), (percent * 1000).to_string()).unwrap();
        group
    }

    pub fn with_tasks(count: u64) -> Self {
        let group = Self::of("pids");
        group.limit_tasks(count);
        group
    }

    pub fn limit_tasks(&self, count: u64) {
        fs::write(self.path.join("pids.max"), count.to_string()).unwrap();
    }

    pub fn tasks(&self) -> u64 {
        fs::read_to_string(self.path.join("pids.current")).unwrap().trim().parse().unwrap()
    }

    pub fn with_memory(mib: u64) -> Self {
        let group = Self::of("memory");
        group.limit_memory(mib);
        // With swap, the kernel would page out instead of killing.
        let _ = fs::write(group.path.join("memory.swap.max"), "0");
        let _ = fs::write(group.path.join("memory.swappiness"), "0");
        group
    }

    pub fn limit_memory(&self, mib: u64) {
        let file = if self.is_v1 { "memory.limit_in_bytes" } else { "memory.max" };
        fs::write(self.path.join(file), (mib << 20).to_string()).unwrap();
    }

    pub fn add(&self, pid: u32) {
        fs::write(self.path.join("cgroup.procs"), pid.to_string()).unwrap();
    }

    /// Moves a process out again, so that the group can be removed while it runs.
    pub fn release(&self, pid: u32) {
        fs::write(self.path.with_file_name("cgroup.procs"), pid.to_string()).unwrap();
    }

    /// Returns a shell script that runs its arguments in this cgroup.
    pub fn entry(&self) -> String {
        format!("{} && exec \"$0\" \"$@\"", self.joining())
    }

    /// Returns a command that moves the shell out of this cgroup.
    pub fn leaving(&self) -> String {
        format!("echo $$ > {}", self.path.with_file_name("cgroup.procs").display())
    }

    /// Returns a command that moves the shell into this cgroup.
    pub fn joining(&self) -> String {
        format!("echo $$ > {}/cgroup.procs", self.path.display())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.path);
    }
}
