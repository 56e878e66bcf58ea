//! `node watch`: moves the node off each earlier token of Nomad's, for ever.
//!
//! Nomad syncs as it starts, and then only every 30 s. So this command notices at once that the
//! token file has changed or that Nomad has ended, and has the marks in place before Nomad is back.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::sync::Mutex;
use tokio::time::sleep;

use super::metrics;
use super::token::{BadTokenFile, CommandToken};
use crate::commands::say;
use crate::model::env::Env;
use crate::model::exit;
use crate::model::token::Token;
use crate::node::inventory::Inventory;
use crate::node::marks::{self, GIVE_UP_AFTER, Schedule};
use crate::node::observer::Observer;
use crate::node::{marker, remedies};

/// How often the token file and Nomad's process are looked at.
const TICK: Duration = Duration::from_millis(250);
/// The tick is slower once Nomad has been down for a while, since each then takes a search of all
/// processes.
const SLOW_TICK: Duration = Duration::from_secs(2);
/// The pause between two looks at the registrations doubles while nothing happens.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE_IN_OUTAGE: Duration = Duration::from_secs(4);
/// The most services that the log names at a time.
const MAX_NAMED: usize = 20;

/// The facts that are cheap to read, and whose change calls for a look at the node.
#[derive(PartialEq)]
struct Triggers {
    token: Result<Option<Token>, BadTokenFile>,
    client_pid: Option<u32>,
}

struct Watch {
    observer: Rc<Mutex<Observer>>,
    source: CommandToken,
    schedule: Schedule,
    /// Whether Nomad will start on the file's token. The command assumes so until Nomad starts on
    /// another token.
    is_nomads_file: bool,
    last_pid: Option<u32>,
    /// The lines that have been logged, and are still true.
    logged: BTreeSet<String>,
}

pub async fn watch(
    observer: Observer,
    source: CommandToken,
    listen: Option<&str>,
    env: &Env,
    stop: &AtomicBool,
) -> u8 {
    let observer = Rc::new(Mutex::new(observer));
    if let Some(listen) = listen {
        let Some(listener) = metrics::listen_on(listen, env) else { return exit::CONFIG };
        tokio::task::spawn_local(metrics::serve(listener, observer.clone(), source.clone()));
    }
    let (schedule, logged) = (Schedule::default(), BTreeSet::new());
    let mut watch =
        Watch { observer, source, schedule, is_nomads_file: true, last_pid: None, logged };
    let (mut last, mut changed_at) = (None::<Triggers>, Instant::now());
    let (mut pause, mut next_look) = (SHORTEST_PAUSE, Instant::now());
    while !stop.load(Relaxed) {
        let triggers = watch.triggers().await;
        if last.as_ref() != Some(&triggers) {
            watch.is_nomads_file |= last.is_none_or(|last| last.token != triggers.token);
            (changed_at, next_look, pause) = (Instant::now(), Instant::now(), SHORTEST_PAUSE);
        }
        if Instant::now() >= next_look {
            let is_outage = watch.step(&triggers).await;
            let now = Instant::now();
            let due = watch.schedule.next().map(|due| due.max(now + SHORTEST_PAUSE));
            next_look = due.into_iter().fold(now + pause, Instant::min);
            pause =
                (pause * 2).min(if is_outage { LONGEST_PAUSE_IN_OUTAGE } else { LONGEST_PAUSE });
        }
        let is_long_down = triggers.client_pid.is_none() && changed_at.elapsed() > GIVE_UP_AFTER;
        last = Some(triggers);
        sleep(if is_long_down { SLOW_TICK } else { TICK }).await;
    }
    watch.take_marks_back().await;
    0
}

impl Watch {
    async fn triggers(&self) -> Triggers {
        Triggers { token: self.source.read(), client_pid: self.observer.lock().await.client_pid() }
    }

    /// Looks at the node once, sets the marks that are due, and tells whether Consul is away.
    async fn step(&mut self, triggers: &Triggers) -> bool {
        let token = triggers.token.as_ref().ok().and_then(Option::as_ref);
        let mut observer = self.observer.lock().await;
        if let Some((client, token)) = observer.client().zip(token) {
            let is_new = self.last_pid.is_some_and(|pid| pid != client.agent.pid);
            self.is_nomads_file = client.runs_on(token) || self.is_nomads_file && !is_new;
        }
        self.last_pid = triggers.client_pid.or(self.last_pid);
        observer.next_token = token.filter(|_| self.is_nomads_file).cloned();
        let (unattended_token, consul) =
            (self.source.unattended_token(&mut observer), observer.node.consul.clone());
        let named = token.map_or(&[][..], std::slice::from_ref);
        let inventory = observer.look_at_registrations(unattended_token.as_ref(), named).await;
        drop(observer);

        let due = marks::due(&inventory, &inventory.earlier_tokens());
        let marked = marker::mark(&consul, &inventory, &due, &mut self.schedule).await;
        self.report(&inventory, triggers);
        if marked > 0 {
            say(format!("asked Nomad to register services again: {marked}"));
        }
        inventory.problems.iter().any(|problem| problem.may_clear)
    }

    /// Logs each line that has become true since the last look.
    fn report(&mut self, inventory: &Inventory, triggers: &Triggers) {
        let mut lines = vec![describe_nomad(inventory)];
        match &triggers.token {
            Ok(Some(token)) if inventory.lookups.is_dead(token) => {
                lines.push(format!("Consul does not know {token}; give --token-file a live token"));
            }
            Ok(token) => lines.extend(remedies::overridden_token(inventory, token.as_ref())),
            Err(error) => lines.push(error.to_string()),
        }
        lines.extend(inventory.problems.iter().map(|problem| problem.detail.clone()));
        if inventory.client.is_some() && inventory.problems.is_empty() {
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
        let mut observer = self.observer.lock().await;
        let unattended_token = self.source.unattended_token(&mut observer);
        let inventory = observer.look_at_registrations(unattended_token.as_ref(), &[]).await;
        let left = marker::unmark(&observer.node.consul, &inventory, |_| true).await;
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
            format!(
                "Nomad (pid {pid}) has no token that can be seen; run `envoy-keeper node doctor`"
            )
        }
        None => format!("Nomad (pid {pid}) runs on a token for each of several clusters"),
    }
}
