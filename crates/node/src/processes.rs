//! What `/proc` shows of the node's processes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fs, io};

use keeper_host::env::Env;
use keeper_host::procfs::{Stat, value};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::getuid;

use crate::place::Place;

/// The unit of a process's start time, which is the same on every architecture.
pub const TICK: Duration = Duration::from_millis(10);

/// One process, and its arguments.
pub struct Process {
    pub pid: u32,
    pub arguments: Vec<String>,
}

/// A process of one of Nomad's tasks.
pub struct TaskProcess {
    pub place: Place,
    /// The earliest time at which the process can have started.
    pub started: SystemTime,
    /// Whether the process is an Envoy or a keeper.
    pub is_proxy: bool,
    /// Whether the process is an Envoy that reads Nomad's bootstrap itself.
    pub is_bare_envoy: bool,
}

/// The processes of all tasks.
#[derive(Default)]
pub struct Tasks {
    pub processes: Vec<TaskProcess>,
    /// Whether every Envoy and every keeper shows which task it belongs to.
    pub is_complete: bool,
}

/// Every process but the kernel's own.
pub fn all() -> io::Result<Vec<Process>> {
    let pids = fs::read_dir("/proc")?.flatten();
    let pids = pids.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(pids.filter_map(Process::read).collect())
}

impl Process {
    pub fn read(pid: u32) -> Option<Self> {
        let arguments = strings(format!("/proc/{pid}/cmdline")).ok()?;
        (!arguments.is_empty()).then_some(Self { pid, arguments })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    pub fn program(&self) -> &str {
        self.arguments[0].rsplit('/').next().unwrap_or_default()
    }

    /// Whether this process is `nomad agent` or `consul agent`. The program's name may have a
    /// version too.
    pub fn is_agent_of(&self, program: &str) -> bool {
        self.program().starts_with(program)
            && self.arguments.get(1).is_some_and(|word| word == "agent")
    }

    /// Whether this process runs the keeper's program, which an image may also install as `envoy`.
    pub fn runs_the_keeper(&self) -> bool {
        let file = fs::read_link(self.path("exe")).unwrap_or_default();
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        [self.program(), &name].iter().any(|name| name.starts_with("envoy-keeper"))
    }

    pub fn is_envoy(&self) -> bool {
        self.program().starts_with("envoy") && !self.runs_the_keeper()
    }

    pub fn parent(&self) -> Option<Self> {
        Self::read(Stat::parse(&fs::read_to_string(self.path("stat")).ok()?)?.parent)
    }

    /// A path that this process was given, starting from the process's own root folder.
    pub fn absolute(&self, path: &Path) -> PathBuf {
        let [root, folder] =
            ["root", "cwd"].map(|name| fs::read_link(self.path(name)).unwrap_or_default());
        // For a process in a chroot, both links show paths of the host.
        Path::new("/").join(folder.strip_prefix(root).unwrap_or(&folder)).join(path)
    }

    /// Where this command finds the file that this process, perhaps in a container, calls `path`.
    pub fn host_path(&self, path: &str) -> PathBuf {
        let plain = self.absolute(Path::new(path));
        let inside = self.path("root").join(plain.strip_prefix("/").unwrap_or(&plain));
        let is_plain = identity(&inside).is_none_or(|file| identity(&plain) == Some(file));
        if is_plain { plain } else { inside }
    }

    /// The values of a flag of Go's: `-name value` or `-name=value`, with one dash or two.
    pub fn flag(&self, name: &str) -> Vec<&str> {
        let value = |(index, argument): (usize, &String)| {
            let rest = argument.strip_prefix('-')?.trim_start_matches('-').strip_prefix(name)?;
            match rest {
                "" => Some(self.arguments.get(index + 1).map_or("", String::as_str)),
                _ if rest.starts_with('=') => Some(self.arguments[index].split_once('=')?.1),
                _ => None,
            }
        };
        self.arguments.iter().enumerate().filter_map(value).collect()
    }

    /// Each variable, as `NAME=value`.
    pub fn variables(&self) -> io::Result<Vec<String>> {
        strings(self.path("environ"))
    }

    pub fn started(&self) -> Option<SystemTime> {
        started(&self.path("stat"))
    }

    /// When a Go program began to run. A wrapper script can put that well after the start of the
    /// process, but the program's second thread is as old as the program.
    pub fn began(&self) -> Option<SystemTime> {
        let threads = fs::read_dir(self.path("task")).ok()?.flatten();
        let others = threads.filter(|thread| thread.file_name() != *self.pid.to_string());
        others.filter_map(|thread| started(&thread.path().join("stat"))).min().or(self.started())
    }

    /// Whether this process has the file at `path` open, by whatever name it knows the folder.
    pub fn has_open(&self, path: &Path) -> bool {
        let (Some(wanted), Some(name)) = (identity(path), path.file_name()) else { return false };
        fs::read_dir(self.path("fd")).into_iter().flatten().flatten().any(|descriptor| {
            fs::read_link(descriptor.path()).is_ok_and(|target| target.ends_with(name))
                && identity(descriptor.path()) == Some(wanted)
        })
    }

    /// Whether this process may be in the same network namespace as this command.
    pub fn shares_network(&self) -> bool {
        self.shares("net")
    }

    /// Whether a system user runs this process on this command's network, and not as Nomad's task.
    pub fn is_a_local_daemon(&self) -> bool {
        const FIRST_PERSON: u32 = 1000;
        self.user().is_some_and(|user| user < FIRST_PERSON || user == getuid().as_raw())
            && self.shares_network()
            && self.variables().is_ok_and(|variables| place(&variables).is_none())
    }

    /// Whether root or this command's user runs this process, and in no container. Only such a
    /// process may say where a token is sent.
    pub fn is_the_hosts(&self) -> bool {
        self.user().is_some_and(|user| user == 0 || user == getuid().as_raw())
            && self.shares("pid")
            && self.is_a_local_daemon()
    }

    fn shares(&self, namespace: &str) -> bool {
        let own = identity(format!("/proc/self/ns/{namespace}"));
        identity(self.path("ns").join(namespace)).is_none_or(|other| own == Some(other))
    }

    fn user(&self) -> Option<u32> {
        value(&fs::read_to_string(self.path("status")).ok()?, "Uid:")?.try_into().ok()
    }
}

impl Tasks {
    pub fn among(processes: &[Process]) -> Self {
        let mut tasks = Self { processes: Vec::new(), is_complete: true };
        for process in processes {
            let is_proxy = process.program().starts_with("envoy");
            let variables = process.variables();
            let place = variables.as_deref().ok().and_then(place);
            let is_bare_envoy = process.is_envoy()
                && process
                    .arguments
                    .iter()
                    .any(|argument| argument.ends_with("envoy_bootstrap.json"));
            let is_hidden =
                variables.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
            tasks.is_complete &= !(is_proxy && is_hidden || is_bare_envoy && place.is_none());
            if let Some(place) = place
                && let Some(started) = process.started()
            {
                tasks.processes.push(TaskProcess { place, started, is_proxy, is_bare_envoy });
            }
        }
        tasks
    }
}

/// Whether `pid` supervises an Envoy at `place`. Any task of an allocation can bind a socket.
pub fn is_keeper(pid: u32, at: &Place) -> bool {
    let children =
        fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    let children = children.split_whitespace().filter_map(|child| child.parse().ok());
    // Envoy inherits the task's variables, and unlike the keeper lets them be read.
    children.filter_map(Process::read).any(|child| {
        let env = environment(&child.variables().unwrap_or_default());
        let is_there = at.allocation.is_none() || env.get("NOMAD_TASK_NAME") == Some(&at.task);
        is_there && child.arguments.iter().any(|argument| argument == "--restart-epoch")
    })
}

pub fn environment(variables: &[String]) -> Env {
    let pairs = variables.iter().filter_map(|entry| entry.split_once('='));
    Env::new(pairs.map(|(name, value)| (name.into(), value.into())))
}

fn strings(path: impl AsRef<Path>) -> io::Result<Vec<String>> {
    let bytes = fs::read(path)?;
    Ok(String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect())
}

/// The Nomad task that a process with these variables belongs to.
pub fn place(variables: &[String]) -> Option<Place> {
    let env = environment(variables);
    let allocation = env.get("NOMAD_ALLOC_ID")?;
    let task = env.get("NOMAD_TASK_NAME")?;
    Some(Place { allocation: Some(allocation.into()), task: task.into() })
}

fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

fn started(stat: &Path) -> Option<SystemTime> {
    let ticks = Stat::parse(&fs::read_to_string(stat).ok()?)?.start_ticks;
    let now = SystemTime::now();
    let uptime = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?);
    Some(now - uptime + TICK.mul_f64(ticks as f64))
}
