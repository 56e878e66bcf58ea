//! Prometheus's classic text format, which Envoy and most applications write.

use std::collections::HashSet;

pub const CLASSIC_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The keeper's own OpenMetrics in the classic format, where a counter's family ends in `_total`.
pub fn classic(openmetrics: &str) -> String {
    let counter = |line| str::strip_prefix(line, "# TYPE ")?.strip_suffix(" counter");
    let counters: HashSet<&str> = openmetrics.lines().filter_map(counter).collect();
    let mut text = String::new();
    for line in openmetrics.lines().filter(|line| *line != "# EOF") {
        match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["#", what, name, rest] if counters.contains(name) => {
                text += &format!("# {what} {name}_total {rest}");
            }
            _ => text += line,
        }
        text.push('\n');
    }
    text
}

/// `text` as a label's value.
pub fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}
