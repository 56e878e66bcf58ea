//! `node watch`: moves the node off each earlier token of Nomad's, and serves its health.
//!
//! Nomad syncs as it starts, and then only every 30 s (Nomad 2.0.5, `ServiceClient.Run` in
//! `command/agent/consul/service_client.go`). So this command notices at once that the token file
//! has changed or that Nomad has ended, and has the marks in place before Nomad is back.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use keeper_core::exit;
use keeper_core::health::HealthStatus;
use keeper_core::policy::{LONGEST_WATCH_PAUSE, NOMAD_SILENT_AFTER, TOKEN_INTERVAL};
use keeper_host::config::listen::Listen;
use keeper_host::env::Env;
use keeper_host::http::server::{self, Response};
use keeper_host::report::say;
use tokio::time::sleep;

use super::metrics;
use super::monitor::Monitor;
use crate::health::{self, Condition, Reason};
use crate::inventory::{Inventory, TokenFile};
use crate::marks::{self, Schedule};
use crate::observer::Observer;
use crate::{marker, remedies, verdict};

/// How often the token file and Nomad's process are looked at.
const TICK: Duration = Duration::from_millis(250);
/// The tick is slower once Nomad has been down for a while, since each then takes a search of all
/// processes.
const SLOW_TICK: Duration = Duration::from_secs(2);
/// The pause between two looks at the node doubles while nothing happens.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE_WHILE_UNWELL: Duration = Duration::from_secs(15);
const LONGEST_PAUSE_IN_OUTAGE: Duration = Duration::from_secs(4);
/// Asking the keepers takes time, which the marks cannot spare just after a change. So it waits for
/// this much quiet, but never for longer than [`LONGEST_PAUSE_WHILE_UNWELL`].
const QUIET: Duration = Duration::from_secs(3);
const BIND_AGAIN_AFTER: Duration = Duration::from_secs(2);
/// The most services that the log names at a time.
const MAX_NAMED: usize = 20;

/// The facts that are cheap to read, and whose change calls for a look at the node.
#[derive(PartialEq)]
struct Triggers {
    file: Option<TokenFile>,
    client_pid: Option<u32>,
}

struct Watch {
    monitor: Rc<Monitor>,
    schedule: Schedule,
    /// Whether Nomad will start on the file's token. The command assumes so until Nomad starts on
    /// another token.
    is_nomads_file: bool,
    last_pid: Option<u32>,
    /// The last look at the whole node, unless something has changed since.
    inventory: Option<Inventory>,
    /// The lines that have been logged, and are still true.
    logged: BTreeSet<String>,
    logged_health: Option<Vec<Condition>>,
}

pub async fn watch(mut observer: Observer, listen: &str, env: &Env, stop: &AtomicBool) -> u8 {
    let listen = Listen::parse("--listen", Some(listen), env);
    let Ok(listen) = listen.inspect_err(|error| eprintln!("{error}")) else { return exit::CONFIG };
    let options = &mut observer.options;
    options.watched_file = options.token_file.clone().or(options.watched_file.take());
    let monitor = Rc::new(Monitor::new(observer));
    monitor.look().await;
    tokio::task::spawn_local(serve(listen, monitor.clone()));
    let mut watch = Watch {
        monitor,
        schedule: Schedule::default(),
        is_nomads_file: true,
        last_pid: None,
        inventory: None,
        logged: BTreeSet::new(),
        logged_health: None,
    };
    watch.run(stop).await;
    watch.take_marks_back().await;
    0
}

/// The marks matter more than the port, so a port that is taken is only tried again.
async fn serve(listen: Listen, monitor: Rc<Monitor>) {
    let mut listener = metrics::listen_on(&listen).inspect_err(|error| say(error));
    loop {
        if let Ok(listener) = listener {
            return metrics::serve(listener, monitor, Some(health_response)).await;
        }
        sleep(BIND_AGAIN_AFTER).await;
        listener = metrics::listen_on(&listen)
            .inspect(|_| say(format!("listening on {}", listen.address())));
    }
}

/// Unlike a keeper's, a warning is 429, since Consul's HTTP check takes no other code for one
/// (Consul 1.8.7, `agent/checks/check.go`).
fn health_response(monitor: &Monitor) -> Response {
    let verdict = health::verdict(&monitor.conditions());
    let code = match verdict.status {
        HealthStatus::Passing => StatusCode::OK,
        HealthStatus::Warning => StatusCode::TOO_MANY_REQUESTS,
        HealthStatus::Critical => StatusCode::SERVICE_UNAVAILABLE,
    };
    server::json(code, &verdict)
}

impl Watch {
    async fn run(&mut self, stop: &AtomicBool) {
        let mut last = None::<Triggers>;
        let mut changed_at = Instant::now();
        let mut pause = SHORTEST_PAUSE;
        let mut next_look = Instant::now();
        let mut next_tokens = Instant::now();
        while !stop.load(Relaxed) {
            let triggers = self.triggers().await;
            if last.as_ref() != Some(&triggers) {
                self.is_nomads_file |= last.is_none_or(|last| last.file != triggers.file);
                changed_at = Instant::now();
                next_look = Instant::now();
                pause = SHORTEST_PAUSE;
            }
            if Instant::now() >= next_tokens && Instant::now() < next_look {
                next_tokens = Instant::now() + TOKEN_INTERVAL;
                if self.may_have_changed().await {
                    next_look = Instant::now();
                }
            }
            if Instant::now() >= next_look {
                let longest = self.step(&triggers, changed_at.elapsed() >= QUIET).await;
                let now = Instant::now();
                let due = self.schedule.next().map(|due| due.max(now + SHORTEST_PAUSE));
                next_look = due.into_iter().fold(now + pause.min(longest), Instant::min);
                pause = (pause * 2).min(LONGEST_WATCH_PAUSE);
                next_tokens = now + TOKEN_INTERVAL;
            }
            self.report_health();
            let is_long_down =
                triggers.client_pid.is_none() && changed_at.elapsed() > NOMAD_SILENT_AFTER;
            last = Some(triggers);
            sleep(if is_long_down { SLOW_TICK } else { TICK }).await;
        }
    }

    async fn triggers(&self) -> Triggers {
        let mut observer = self.monitor.observer.lock().await;
        Triggers { file: observer.token_file(), client_pid: observer.client_pid() }
    }

    /// Whether the time or a token's death may have changed the node's health, or Nomad's token.
    async fn may_have_changed(&mut self) -> bool {
        let Some(inventory) = &mut self.inventory else { return true };
        let nomads = |inventory: &Inventory| inventory.client.as_ref()?.token().cloned();
        let before = nomads(inventory);
        self.monitor.observer.lock().await.look_at_tokens(inventory).await;
        nomads(inventory) != before || health::conditions(inventory) != self.monitor.conditions()
    }

    /// Looks at the node once, sets the marks that are due, and gives the longest pause until the
    /// next look.
    async fn step(&mut self, triggers: &Triggers, is_quiet: bool) -> Duration {
        self.inventory = None;
        let token = triggers.file.as_ref().and_then(|file| file.token.as_ref().ok());
        let mut observer = self.monitor.observer.lock().await;
        if let Some((client, token)) = observer.client().zip(token) {
            let is_new = self.last_pid.is_some_and(|pid| pid != client.agent.pid);
            self.is_nomads_file = client.runs_on(token) || self.is_nomads_file && !is_new;
        }
        self.last_pid = triggers.client_pid.or(self.last_pid);
        observer.next_token = token.filter(|_| self.is_nomads_file).cloned();
        let mut inventory = observer.look_at_registrations(&[]).await;
        let consul = observer.consul.clone();
        drop(observer);

        let due = marks::due(&inventory, &inventory.earlier_tokens());
        let marked = marker::mark(&consul, &inventory, &due, &mut self.schedule).await;
        self.report(&inventory);
        if marked > 0 {
            say(format!("asked Nomad to register services again: {marked}"));
        }
        let is_outage = inventory.problems.iter().any(|problem| problem.may_clear);
        if self.monitor.age() < if is_quiet { QUIET } else { LONGEST_PAUSE_WHILE_UNWELL } {
            return QUIET;
        }
        self.monitor.finish(&mut inventory).await;
        self.inventory = Some(inventory);
        // A node can be without keepers for months, and only a new allocation changes that.
        let is_unwell =
            self.monitor.conditions().iter().any(|found| found.reason != Reason::NoKeeper);
        match (is_outage, is_unwell) {
            (true, _) => LONGEST_PAUSE_IN_OUTAGE,
            (false, true) => LONGEST_PAUSE_WHILE_UNWELL,
            (false, false) => LONGEST_WATCH_PAUSE,
        }
    }

    /// Logs all the conditions whenever one comes, goes or changes.
    fn report_health(&mut self) {
        let conditions = self.monitor.conditions();
        if self.logged_health.as_ref() != Some(&conditions) {
            say(health::verdict(&conditions));
            conditions.iter().skip(1).for_each(say);
            self.logged_health = Some(conditions);
        }
    }

    /// Logs each line that has become true since the last look.
    fn report(&mut self, inventory: &Inventory) {
        let mut lines = vec![describe_nomad(inventory)];
        if let Some(TokenFile { name, token, .. }) = &inventory.token_file {
            match token {
                Ok(token) if inventory.lookups.is_dead(token) => {
                    lines.push(format!(
                        "Consul does not know {token}; write a live token to {name}"
                    ));
                }
                Ok(token) => lines.extend(remedies::overridden_token(inventory, Some(token))),
                Err(cause) => lines.push(format!("Nomad's token file {name} {cause}")),
            }
        }
        lines.extend(inventory.problems.iter().map(|problem| problem.detail.clone()));
        if inventory.client.is_some() && verdict::sees_all_tokens(inventory) {
            let stale = remedies::stale(inventory, &self.schedule);
            let permanent = stale.iter().filter(|stale| stale.remedy.is_some()).take(MAX_NAMED);
            lines.extend(permanent.map(|stale| format!("{}: {}", stale.name, stale.advice())));
            if stale.is_empty() {
                lines.push("nothing is registered with a superseded or a dead token".into());
            }
        }
        lines.iter().filter(|line| !self.logged.contains(*line)).for_each(say);
        self.logged = lines.into_iter().collect();
    }

    /// Takes the marks back, since nobody would watch whether they come to cost a service
    /// something.
    async fn take_marks_back(&self) {
        if self.schedule.next().is_none() {
            return;
        }
        let mut observer = self.monitor.observer.lock().await;
        let inventory = observer.look_at_registrations(&[]).await;
        let left = marker::unmark(&observer.consul, &inventory, |_| true).await;
        if left > 0 {
            say(format!("marks that Consul did not take back, and that Nomad will clear: {left}"));
        }
    }
}

fn describe_nomad(inventory: &Inventory) -> String {
    let Some(client) = &inventory.client else { return "no Nomad client runs".into() };
    let pid = client.agent.pid;
    match client.token() {
        Some(token) if inventory.lookups.is_dead(token) => {
            format!("Consul does not know Nomad's token {token}; restart Nomad with a live one")
        }
        Some(token) => format!("Nomad (pid {pid}) runs on {token}"),
        None if client.tokens.is_empty() => {
            format!("Nomad (pid {pid}) has no token that can be seen")
        }
        None => format!("Nomad (pid {pid}) runs on a token for each of several clusters"),
    }
}
