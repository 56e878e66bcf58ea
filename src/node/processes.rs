//! What `/proc` shows of the node's Envoys, keepers and Nomad agents.

use std::path::Path;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use nix::time::{ClockId, clock_gettime};

use super::socket::Place;
use crate::model::env::Env;
use crate::model::token::Token;

/// The unit of a process's start time. It is the same on every architecture.
const TICK: Duration = Duration::from_millis(10);

/// The processes of this node that bear on a token.
#[derive(Default)]
pub struct Processes {
    /// Each Envoy that reads Nomad's bootstrap itself, and when it started at the earliest.
    pub bare_envoys: Vec<(Place, SystemTime)>,
    /// The token that each Nomad agent has in its environment.
    pub nomad_tokens: Vec<(u32, Token)>,
}

impl Processes {
    pub fn read() -> io::Result<Self> {
        let mut found = Self::default();
        for entry in fs::read_dir("/proc")? {
            let Ok(pid) = entry?.file_name().to_string_lossy().parse() else { continue };
            let arguments = strings(pid, "cmdline");
            let program =
                arguments.first().and_then(|first| Path::new(first).file_name()?.to_str());
            match program {
                Some("nomad") if arguments.get(1).is_some_and(|command| command == "agent") => {
                    let token = environment(pid).get("CONSUL_HTTP_TOKEN").and_then(Token::new);
                    found.nomad_tokens.extend(token.map(|token| (pid, token)));
                }
                Some("envoy")
                    if arguments.iter().any(|it| it.ends_with("envoy_bootstrap.json")) =>
                {
                    found.bare_envoys.extend(place(pid).zip(started(pid)));
                }
                _ => {}
            }
        }
        Ok(found)
    }
}

/// Whether `pid` supervises an Envoy at `place`. Any task of an allocation can bind a socket.
pub fn is_keeper(pid: u32, at: &Place) -> bool {
    let children =
        fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    let mut children = children.split_whitespace().filter_map(|child| child.parse().ok());
    // Envoy inherits the task's variables, and unlike the keeper lets them be read.
    children.any(|child| {
        let is_there =
            at.allocation.is_none() || environment(child).get("NOMAD_TASK_NAME") == Some(&at.task);
        is_there && strings(child, "cmdline").iter().any(|argument| argument == "--restart-epoch")
    })
}

fn strings(pid: u32, file: &str) -> Vec<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split('\0').map(str::to_owned).collect()
}

fn environment(pid: u32) -> Env {
    let pair =
        |entry: &String| entry.split_once('=').map(|(name, value)| (name.into(), value.into()));
    Env::new(strings(pid, "environ").iter().filter_map(pair))
}

fn place(pid: u32) -> Option<Place> {
    let env = environment(pid);
    let (allocation, task) = (env.get("NOMAD_ALLOC_ID")?, env.get("NOMAD_TASK_NAME")?);
    Some(Place { allocation: Some(allocation.into()), task: task.into() })
}

fn started(pid: u32) -> Option<SystemTime> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let ticks: u64 = stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
    let now = SystemTime::now();
    let uptime = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).ok()?);
    Some(now - uptime + TICK.mul_f64(ticks as f64))
}
