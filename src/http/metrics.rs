//! `/metrics`. Counters grow as things happen; gauges are read off the status at each scrape.

use std::time::Duration;

use clap::ValueEnum;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::model::health::Reason;
use crate::model::status::Report;
use crate::supervisor::settings::{Source, SourceKind};
use crate::xds::Code;

type Labelled<M> = Family<Vec<(&'static str, String)>, M>;

#[derive(Debug)]
pub enum Count {
    Rotation { source: SourceKind, outcome: &'static str },
    RotationTime(Duration),
    StreamEnding(Option<Code>),
    Login { succeeded: bool },
    Restart { succeeded: bool },
    Crash,
}

impl Count {
    fn expected(sources: &[Source]) -> impl Iterator<Item = Self> {
        let rotations = sources.iter().flat_map(|source| {
            ["succeeded", "refused", "inconclusive"]
                .map(|outcome| Self::Rotation { source: source.kind, outcome })
        });
        let codes = [Code::PERMISSION_DENIED, Code::ABORTED, Code::UNAUTHENTICATED];
        let endings = codes.map(Some).into_iter().chain([None]).map(Self::StreamEnding);
        let attempts =
            [true, false].map(|succeeded| [Self::Login { succeeded }, Self::Restart { succeeded }]);
        rotations.chain(endings).chain(attempts.into_iter().flatten())
    }
}

pub struct Metrics {
    registry: Registry,
    health: Labelled<Gauge>,
    ready: Gauge,
    token_expiry: Labelled<Gauge>,
    generations: Labelled<Gauge>,
    rotations: Labelled<Counter>,
    rotation_time: Histogram,
    stream_endings: Labelled<Counter>,
    logins: Labelled<Counter>,
    restarts: Labelled<Counter>,
    crashes: Counter,
}

impl Metrics {
    pub fn new(sources: &[Source]) -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("envoy_keeper");
        let rotation_time = Histogram::new(exponential_buckets(0.005, 2.0, 12));
        let help = "From a token's first try to Consul's answer on it";
        registry.register("rotation_duration_seconds", help, rotation_time.clone());
        let to = &mut registry;
        let metrics = Self {
            health: add(
                to,
                "health",
                "By reason: 0 absent, 1 warning, 2 critical; ok is 1 when all is well",
            ),
            ready: add(to, "ready", "1 while Envoy can carry traffic"),
            token_expiry: add(
                to,
                "token_expiry_seconds",
                "Time left to each source's token, where known",
            ),
            generations: add(to, "generations", "Envoy processes by state"),
            rotations: add(to, "rotations", "Token rotations by source and outcome"),
            stream_endings: add(
                to,
                "stream_endings",
                "Endings of the serving Envoy's stream by gRPC code",
            ),
            logins: add(to, "logins", "Logins by outcome"),
            restarts: add(to, "restarts", "Hot restarts by outcome"),
            crashes: add(to, "crashes", "Serving Envoys that crashed or froze"),
            rotation_time,
            registry,
        };
        // A series that first appears as 1 hides that first event from `increase()`.
        for count in Count::expected(sources) {
            metrics.add(count, 0);
        }
        metrics
    }

    pub fn count(&self, count: Count) {
        self.add(count, 1);
    }

    fn add(&self, count: Count, times: u64) {
        let (family, labels) = match count {
            Count::RotationTime(took) => return self.rotation_time.observe(took.as_secs_f64()),
            Count::Rotation { source, outcome } => (
                &self.rotations,
                vec![("source", source.label().into()), ("outcome", outcome.into())],
            ),
            Count::StreamEnding(code) => {
                let code = code.map_or("none".into(), |Code(code)| code.to_string());
                (&self.stream_endings, vec![("code", code)])
            }
            Count::Login { succeeded } => (&self.logins, outcome(succeeded)),
            Count::Restart { succeeded } => (&self.restarts, outcome(succeeded)),
            Count::Crash => {
                self.crashes.inc_by(times);
                return;
            }
        };
        family.get_or_create(&labels).inc_by(times);
    }

    pub fn render(&self, report: &Report) -> String {
        for &reason in Reason::value_variants() {
            let present = report.conditions.iter().find(|condition| condition.reason == reason);
            let all_well = reason == Reason::Ok && report.conditions.is_empty();
            let level = present.map_or(all_well.into(), |condition| condition.status as i64);
            self.health.get_or_create(&vec![("reason", reason.name())]).set(level);
        }
        self.ready.set(report.ready.into());
        for state in ["starting", "serving", "draining"] {
            let count = report.generations.iter().filter(|envoy| envoy.state == state).count();
            self.generations.get_or_create(&vec![("state", state.into())]).set(count as i64);
        }
        self.token_expiry.clear();
        // Backwards, so that of two sources of one kind the better one is left standing.
        for source in report.sources.iter().rev() {
            for token in source.tokens.iter().rev() {
                let labels = vec![("source", source.kind.clone()), ("fate", token.fate.clone())];
                if let Some(left) = token.expires_in_seconds {
                    self.token_expiry.get_or_create(&labels).set(left as i64);
                }
            }
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &self.registry)
            .expect("a String takes any text");
        text
    }
}

fn outcome(succeeded: bool) -> Vec<(&'static str, String)> {
    vec![("outcome", if succeeded { "succeeded" } else { "failed" }.into())]
}
