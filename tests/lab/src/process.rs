//! Starts a test's processes, and reads what `/proc` says about them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::Pid;

use crate::{await_some, secs};

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let (status, output) = outcome(command);
    assert_eq!(status, 0, "{command:?}: {}{}", output.0, output.1);
    output.0.trim().to_owned()
}

#[track_caller]
pub fn sh(script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]))
}

/// Runs a command, and returns its exit status, its standard output and its standard error.
#[track_caller]
pub fn outcome(command: &mut Command) -> (i32, (String, String)) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code().unwrap_or(-1), (text(&output.stdout), text(&output.stderr)))
}

/// A process that is ended with the test, and whose log is shown if the test fails.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> Self {
        let file = File::create(log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Self { child, log: log.to_owned() }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn exit_code(&mut self, limit: Duration) -> Option<i32> {
        await_some("the process exits", limit, || self.exited()).code()
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let routine = ["][info][", "no configured limit", "legacy mode", "agent.auto_config"];
            let matters = |line: &&str| !routine.iter().any(|words| line.contains(words));
            let lines: Vec<&str> = log.lines().filter(matters).collect();
            eprintln!(
                "--- {}\n{}",
                self.log.display(),
                lines[lines.len().saturating_sub(25)..].join("\n")
            );
        }
        // Two different stop signals make a keeper clean up and exit at once.
        if self.exited().is_none() {
            for stop in [Signal::SIGCONT, Signal::SIGTERM, Signal::SIGINT] {
                signal(self.pid(), stop);
            }
        }
        let start = Instant::now();
        while self.exited().is_none() && start.elapsed() < secs(3) {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.kill();
    }
}

pub fn signal(pid: u32, signal: Signal) {
    let _ = kill(Pid::from_raw(pid.cast_signed()), signal);
}

fn stat(pid: u32) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit_once(") ")?.1.split(' ').map(str::to_owned).collect())
}

pub fn is_running(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| stat[0] != "Z")
}

/// Returns the pids of a process's children, including zombies.
pub fn children(parent: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    lists.collect::<String>().split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

/// Reads a file of `/proc/PID`, such as `cmdline` or `environ`, as text.
pub fn proc_file(pid: u32, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default())
        .replace('\0', " ")
}

/// Returns the value that follows `flag` in a process's arguments.
pub fn argument(pid: u32, flag: &str) -> Option<String> {
    proc_file(pid, "cmdline").split(' ').skip_while(|word| *word != flag).nth(1).map(str::to_owned)
}

/// Reads a figure from `/proc/PID/status`, such as `VmRSS`.
pub fn kib(pid: u32, key: &str) -> u64 {
    let status = proc_file(pid, "status");
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

pub fn descriptors(pid: u32) -> usize {
    // Only root may list the descriptors of a process that forbids core dumps, but anyone can read
    // their number as the folder's size.
    let folder = format!("/proc/{pid}/fd");
    fs::read_dir(&folder)
        .map_or_else(|_| fs::metadata(&folder).unwrap().len() as usize, Iterator::count)
}

pub fn cpu_time(pid: u32) -> Duration {
    ClockId::pid_cpu_clock_id(Pid::from_raw(pid.cast_signed())).unwrap().now().unwrap().into()
}
