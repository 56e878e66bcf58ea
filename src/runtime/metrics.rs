//! `/metrics`. Counters grow as things happen; gauges are read off the status at each scrape.

use keeper_core::grpc::Code;
use keeper_core::health::Reason;
use keeper_core::json::label;
use keeper_core::notice::{Notice, probe_outcome};
use keeper_core::source::TokenSource;
use keeper_core::status::{GenerationState, Status};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};
use strum::IntoEnumIterator;

pub const OPENMETRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Metrics that are told apart by `N` labels.
type Labelled<M, const N: usize> = Family<[(&'static str, String); N], M>;

/// The keeper's metrics. `docs/reference.md` describes them.
pub struct Metrics {
    registry: Registry,
    health: Labelled<Gauge, 1>,
    info: Labelled<Gauge, 4>,
    ready: Gauge,
    token_expiry: Labelled<Gauge, 2>,
    /// This gauge is a family without labels, so that it can be absent.
    leaf_expiry: Labelled<Gauge, 0>,
    generations: Labelled<Gauge, 1>,
    rotations: Labelled<Counter, 2>,
    rotation_time: Histogram,
    stream_endings: Labelled<Counter, 1>,
    logins: Labelled<Counter, 1>,
    restarts: Labelled<Counter, 1>,
    crashes: Counter,
    own_crashes: Counter,
    replays: Counter,
    replay_usable: Gauge,
}

fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new(sources: &[TokenSource]) -> Self {
        let mut registry = Registry::with_prefix("envoy_keeper");
        let rotation_time = Histogram::new(exponential_buckets(0.005, 2.0, 12));
        let help = "From a token's first try to Consul's answer on it";
        registry.register("rotation_duration_seconds", help, rotation_time.clone());
        let to = &mut registry;
        let metrics = Self {
            health: register(
                to,
                "health",
                "By reason: 0 absent, 1 warning, 2 critical; ok is 1 when all is well",
            ),
            info: register(
                to,
                "info",
                "Always 1; the labels name the versions, the proxy and its token",
            ),
            ready: register(to, "ready", "1 while Envoy can carry traffic"),
            token_expiry: register(
                to,
                "token_expiry_seconds",
                "Time left to each source's token, where known",
            ),
            leaf_expiry: register(
                to,
                "leaf_expiry_seconds",
                "Time left to Envoy's leaf certificate",
            ),
            generations: register(to, "generations", "Envoy processes by state"),
            rotations: register(to, "rotations", "Token rotations by source and outcome"),
            stream_endings: register(
                to,
                "stream_endings",
                "Endings of the serving Envoy's stream by gRPC code",
            ),
            logins: register(to, "logins", "Logins by outcome"),
            restarts: register(to, "restarts", "Hot restarts by outcome"),
            crashes: register(to, "crashes", "Serving Envoys that crashed or froze"),
            own_crashes: register(
                to,
                "own_crashes",
                "Crashes of the keeper itself, which Envoy outlived",
            ),
            replays: register(
                to,
                "replays",
                "Envoys that started on the last configuration, without Consul",
            ),
            replay_usable: register(
                to,
                "replay_usable",
                "1 while a new Envoy could start without Consul",
            ),
            rotation_time,
            registry,
        };
        // A series that first appears as 1 hides that first event from `increase()`.
        for source in sources {
            for outcome in ["succeeded", "refused", "inconclusive"] {
                metrics.rotations(source, outcome);
            }
        }
        for code in
            [Some(Code::PERMISSION_DENIED), Some(Code::ABORTED), Some(Code::UNAUTHENTICATED), None]
        {
            metrics.stream_endings(code);
        }
        for outcome in ["succeeded", "failed"] {
            by_outcome(&metrics.logins, outcome);
            by_outcome(&metrics.restarts, outcome);
        }
        metrics
    }

    pub fn count(&self, notice: &Notice) {
        let counter = match notice {
            Notice::Rotated { source, took, .. } => {
                self.rotation_time.observe(took.as_secs_f64());
                self.rotations(source, "succeeded")
            }
            Notice::ProbeFailed { source, error, .. } => {
                self.rotations(source, probe_outcome(error))
            }
            Notice::StreamFailed(error) => self.stream_endings(error.code()),
            Notice::LoggedIn(_) => by_outcome(&self.logins, "succeeded"),
            Notice::LoginFailed { .. } => by_outcome(&self.logins, "failed"),
            Notice::TookOver { .. } => by_outcome(&self.restarts, "succeeded"),
            Notice::RestartFailed { .. } => by_outcome(&self.restarts, "failed"),
            Notice::Crashed { .. } => self.crashes.clone(),
            Notice::Replaying(_) => self.replays.clone(),
            _ => return,
        };
        counter.inc();
    }

    /// The count of the keeper's own crashes outlives a crash. All other counts start again from 0.
    pub fn set_own_crashes(&self, count: u32) {
        self.own_crashes.inc_by(count.into());
    }

    fn rotations(&self, source: &TokenSource, outcome: &str) -> Counter {
        let labels = [("source", source.kind.label().into()), ("outcome", outcome.into())];
        self.rotations.get_or_create_owned(&labels)
    }

    fn stream_endings(&self, code: Option<Code>) -> Counter {
        let code = code.map_or("none".into(), |Code(code)| code.to_string());
        self.stream_endings.get_or_create_owned(&[("code", code)])
    }

    /// Writes all metrics in OpenMetrics' text.
    pub fn render(&self, status: &Status) -> String {
        for reason in Reason::iter() {
            let present = status.conditions.iter().find(|condition| condition.reason == reason);
            let all_well = reason == Reason::Ok && status.conditions.is_empty();
            let level = present.map_or(all_well.into(), |condition| condition.status as i64);
            self.health.get_or_create(&[("reason", label(reason))]).set(level);
        }
        self.info.clear();
        let text = |value: Option<&String>| value.cloned().unwrap_or_default();
        let labels = [
            ("version", text(Some(&status.version))),
            ("envoy_version", text(status.envoy_version.as_ref())),
            ("proxy_id", text(status.proxy_id.as_ref())),
            ("token", text(status.active_token.as_ref().map(|active| &active.sha256))),
        ];
        self.info.get_or_create(&labels).set(1);
        self.replay_usable.set(status.replay.as_ref().is_some_and(|replay| replay.usable).into());
        self.ready.set(status.ready.into());
        for state in
            [GenerationState::Starting, GenerationState::Serving, GenerationState::Draining]
        {
            let count = status.generations.iter().filter(|envoy| envoy.state == state).count();
            self.generations.get_or_create(&[("state", label(state))]).set(count as i64);
        }
        self.leaf_expiry.clear();
        if let Some(left) = status.leaf_expires_in_seconds {
            self.leaf_expiry.get_or_create(&[]).set(left as i64);
        }
        self.token_expiry.clear();
        // The loops run backwards, so that the better of two sources of one kind is written last.
        for source in status.sources.iter().rev() {
            for token in source.tokens.iter().rev() {
                if let Some(left) = token.expires_in_seconds {
                    let labels = [("source", source.kind.clone()), ("fate", label(token.fate))];
                    self.token_expiry.get_or_create(&labels).set(left as i64);
                }
            }
        }
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("a String takes any text");
        text
    }
}

fn by_outcome(family: &Labelled<Counter, 1>, outcome: &str) -> Counter {
    family.get_or_create_owned(&[("outcome", outcome.into())])
}
