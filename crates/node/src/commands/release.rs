//! `node release`: moves the node off a token, and says when that token may be deleted.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use keeper_core::json::label;
use keeper_core::policy::NOMADS_RESTART;
use keeper_core::text::without_secrets;
use keeper_core::token::Token;
use keeper_host::file::read_tokens;
use keeper_host::report::say;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::cli::ReleaseOptions;
use crate::holder::{Holder, HolderKind};
use crate::inventory::Inventory;
use crate::marks::{self, Schedule};
use crate::observer::Observer;
use crate::{marker, verdict};

const POLL: Duration = Duration::from_millis(500);
/// A verdict of "safe" takes two clean looks in a row, since something can start between the parts
/// of one look.
const CLEAN_LOOKS: u32 = 2;
/// The command gives up once it has seen for this long that no holder can go away by itself.
const SETTLE: Duration = Duration::from_secs(2);

/// The verdict on one token.
#[derive(Serialize)]
struct Verdict {
    token: String,
    accessor_id: Option<String>,
    safe: bool,
    holders: Vec<Holder>,
}

/// What the command prints.
#[derive(Default)]
struct Report {
    verdicts: Vec<Verdict>,
    /// Each holder of any token once, and what kept the tokens from being found.
    holders: Vec<Holder>,
    checked: Vec<String>,
    unchecked: Vec<String>,
}

/// The tokens that are judged.
struct OldTokens {
    tokens: Vec<Token>,
    /// The entries of `--old-token-file` that neither Consul nor the node has shown to be tokens.
    unseen: Vec<Token>,
    file: Option<String>,
}

pub async fn release(mut observer: Observer, options: &ReleaseOptions, stop: &AtomicBool) -> u8 {
    let deadline = Instant::now() + options.timeout;
    let file = options.old_token_file.as_ref().map(|path| without_secrets(&path.to_string_lossy()));
    let tokens = match options.old_token_file.as_deref().map(read_tokens).transpose() {
        Ok(tokens) => tokens.unwrap_or_default(),
        Err(error) => {
            let holder = Holder::unknown(None, &file.unwrap_or_default(), format!("it {error}"));
            return Report { holders: vec![holder], ..Report::default() }.print(options.json);
        }
    };
    let mut old = OldTokens { unseen: tokens.clone(), tokens, file };
    let mut schedule = Schedule::default();
    let mut clean = 0;
    let mut last_count = 0;
    let mut clearing_at = Instant::now();
    let mut has_marked = false;
    let report = loop {
        let inventory = observer.look(&old.tokens).await;
        old.update(&inventory);
        if let Some(wrong_file) = old.wrong_file(&observer, &inventory).await {
            break wrong_file;
        }
        let report = Report::of(&inventory, &old, &schedule, &options.ignore);
        clean = if report.holders.is_empty() { clean + 1 } else { 0 };
        if report.holders.iter().any(|holder| holder.may_clear) || clean > 0 {
            clearing_at = Instant::now();
        }
        let wait = if inventory.is_nomad_down() { NOMADS_RESTART } else { SETTLE };
        let is_over = Instant::now() >= deadline.min(clearing_at + wait) || stop.load(Relaxed);
        if clean == CLEAN_LOOKS || clean == 0 && is_over {
            break report;
        }
        let count = report.holders.len();
        if let Some(first) =
            report.holders.iter().find(|holder| holder.may_clear && count != last_count)
        {
            eprintln!("waiting for {count} holders, such as {} {}", label(first.kind), first.name);
        }
        last_count = count;
        let mut due = marks::due(&inventory, &old.tokens);
        if clean == 0 && !old.tokens.is_empty() {
            due.extend(marks::mark_to_show_sync(&inventory, &old.tokens));
        }
        has_marked |= !due.is_empty();
        marker::mark(&observer.consul, &inventory, &due, &mut schedule).await;
        sleep(POLL).await;
    };
    if has_marked {
        // The marks are taken back, since nobody would watch whether they come to cost a service
        // something.
        let inventory = observer.look_at_registrations(&old.tokens).await;
        marker::unmark(&observer.consul, &inventory, |key| schedule.is_own(key)).await;
    }
    report.print(options.json)
}

impl OldTokens {
    fn update(&mut self, inventory: &Inventory) {
        let is_known = |token| {
            let info = inventory.lookups.info(token);
            info.is_some_and(|info| info.accessor_id.is_some() || info.is_blocked)
        };
        self.unseen = (self.unseen.iter())
            .filter(|token| !is_known(token) && !verdict::is_held(inventory, token))
            .cloned()
            .collect();
        if self.file.is_none() {
            let found = inventory.earlier_tokens().into_iter();
            let new: Vec<Token> = found.filter(|token| !self.tokens.contains(token)).collect();
            self.tokens.extend(new);
        }
    }

    /// The report for a file that may hold something other than the token that was meant.
    async fn wrong_file(&self, observer: &Observer, inventory: &Inventory) -> Option<Report> {
        let file = self.file.as_ref()?;
        let is_accessor_id = |ids: &[String]| {
            self.tokens.iter().any(|token| ids.iter().any(|id| id == token.expose()))
        };
        let lookups = inventory.lookups.known.values();
        let mut ids: Vec<String> =
            lookups.filter_map(|lookup| lookup.info.accessor_id.clone()).collect();
        let is_unseen = !self.unseen.is_empty() && verdict::sees_all_tokens(inventory);
        if is_unseen {
            // A request for the one ID would put what may be a secret into a URL.
            let all = observer.consul.accessor_ids(inventory.token.as_ref()).await;
            ids.extend(all.unwrap_or_default());
        }
        let detail = if is_accessor_id(&ids) {
            "it holds an AccessorID; give that token's SecretID"
        } else if is_unseen {
            "Consul does not know its token, and nothing on this node holds it. It may be mistyped, \
             an AccessorID, or deleted already; check the file"
        } else {
            return None;
        };
        let holders = vec![Holder::unknown(None, file, detail)];
        let verdict = |token| Verdict::of(inventory, token, holders.clone());
        let verdicts = self.tokens.iter().map(verdict).collect();
        Some(Report { verdicts, holders, ..Report::default() })
    }
}

impl Verdict {
    fn of(inventory: &Inventory, token: &Token, holders: Vec<Holder>) -> Self {
        let accessor_id = inventory.lookups.accessor_id(token).map(str::to_owned);
        Self { token: token.to_string(), accessor_id, safe: holders.is_empty(), holders }
    }

    fn print(&self) {
        let token = &self.token;
        let accessor_id = self.accessor_id.as_deref();
        if self.safe {
            say(format!("Nothing on this node holds token {token}. It is safe to delete."));
            let unknown = "none, as Consul does not know the token or does not show it";
            say(format!("AccessorID: {}", accessor_id.unwrap_or(unknown)));
        } else {
            let id =
                accessor_id.map(|id| format!(", with the AccessorID {id}")).unwrap_or_default();
            say(format!("Do not delete the token yet. It is {token}{id}."));
            self.holders.iter().for_each(print_holder);
        }
    }
}

impl Report {
    fn of(inventory: &Inventory, old: &OldTokens, schedule: &Schedule, ignored: &[String]) -> Self {
        let mut unchecked = verdict::unchecked(inventory);
        let mut without_ignored = |mut holders: Vec<Holder>| {
            for holder in holders.extract_if(.., |holder| holder.is_ignored_by(ignored)) {
                let line = format!("{}, by --ignore", holder.name);
                if !unchecked.contains(&line) {
                    unchecked.push(line);
                }
            }
            holders
        };
        let mut judge = |token| without_ignored(verdict::holders(inventory, token, schedule));
        let verdicts: Vec<_> =
            old.tokens.iter().map(|token| Verdict::of(inventory, token, judge(token))).collect();
        let mut holders = Vec::new();
        for verdict in &verdicts {
            let new = verdict.holders.iter().filter(|holder| !holders.contains(*holder));
            holders.extend(new.cloned().collect::<Vec<_>>());
        }
        if verdicts.is_empty() {
            holders = without_ignored(verdict::unknowns(inventory));
        }
        if old.file.is_none() {
            let mut others = without_ignored(verdict::unnamed_holders(inventory));
            others.retain(|other| holders.iter().all(|holder| holder.id != other.id));
            holders.extend(others);
        }
        if verdicts.is_empty() {
            return Self { holders, ..Self::default() };
        }
        Self { verdicts, holders, checked: verdict::checked(inventory), unchecked }
    }

    fn print(&self, as_json: bool) -> u8 {
        let Self { verdicts, holders, checked, unchecked } = self;
        if as_json {
            let tokens: Vec<&String> = verdicts.iter().map(|verdict| &verdict.token).collect();
            let only = verdicts.first().filter(|_| verdicts.len() == 1);
            let all = serde_json::json!({
                "safe": holders.is_empty() && !verdicts.is_empty(),
                "tokens": tokens,
                "accessor_id": only.map(|verdict| &verdict.accessor_id),
                "holders": holders,
                "checked": checked,
                "unchecked": unchecked,
                "verdicts": verdicts,
            });
            say(format!("{all:#}"));
        } else if verdicts.is_empty() && holders.is_empty() {
            say("No registration and no stream is on an earlier token, so none was judged. \
                 Before you delete one, name it with --old-token-file.");
        } else if verdicts.is_empty() {
            say("Do not delete the token yet.");
            holders.iter().for_each(print_holder);
        } else {
            verdicts.iter().for_each(Verdict::print);
            let is_judged =
                |holder: &&Holder| verdicts.iter().any(|one| one.holders.contains(holder));
            let others: Vec<&Holder> = holders.iter().filter(|holder| !is_judged(holder)).collect();
            if !others.is_empty() {
                say("Do not delete any other token yet.");
                others.into_iter().for_each(print_holder);
            }
            if verdicts.iter().any(|verdict| verdict.safe) {
                say(format!("Checked:\n  {}", checked.join("\n  ")));
                say(format!("Not checked:\n  {}", unchecked.join("\n  ")));
            }
        }
        u8::from(!holders.is_empty())
    }
}

fn print_holder(Holder { kind, id, name, detail, .. }: &Holder) {
    let hint = id.as_ref().filter(|_| *kind == HolderKind::Unknown);
    let hint = hint.map(|id| format!(" (if you know that it is off the token: --ignore {id})"));
    say(format!("{:<8} {name}: {detail}{}", label(kind), hint.unwrap_or_default()));
}
