//! The Envoy arguments that the user gave, less those that the keeper must set itself.

use std::ffi::OsString;
use std::path::PathBuf;

/// Envoy exits on a repeated flag, so these are dropped. The number counts their values.
const OWNED: [(&str, usize); 9] = [
    ("--base-id", 1),
    ("--base-id-path", 1),
    ("--use-dynamic-base-id", 0),
    ("--restart-epoch", 1),
    ("--parent-shutdown-time-s", 1),
    ("--drain-strategy", 1),
    ("--socket-path", 1),
    ("--socket-mode", 1),
    ("--skip-hot-restart-on-no-parent", 0),
];
const NOT_SERVING: [&str; 5] = ["--mode", "--version", "--hot-restart-version", "--help", "-h"];

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Args {
    pub bootstrap: Option<PathBuf>,
    pub disable_hot_restart: bool,
    pub passed: Vec<OsString>,
    pub dropped: Vec<&'static str>,
}

impl Args {
    pub fn sort(given: Vec<OsString>, faults: &mut Vec<String>) -> Self {
        let mut args = Self::default();
        let mut given = given.into_iter();
        while let Some(arg) = given.next() {
            let text = arg.to_str().unwrap_or_default();
            if let Some((flag, values)) = OWNED.iter().find(|(flag, _)| *flag == text) {
                given.by_ref().take(*values).for_each(drop);
                args.dropped.push(flag);
            } else if matches!(text, "-c" | "--config-path") {
                args.bootstrap = given.next().map(PathBuf::from);
            } else if text == "--disable-hot-restart" {
                args.disable_hot_restart = true;
            } else if NOT_SERVING.contains(&text) {
                faults
                    .push(format!("with {text} Envoy would not serve; run envoy itself for that"));
            } else if let Some((flag, _)) = text.split_once('=').filter(|_| text.starts_with("--"))
            {
                faults.push(format!("Envoy does not take {flag}=VALUE; write {flag} VALUE"));
            } else {
                args.passed.push(arg);
            }
        }
        args
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sort(line: &str) -> (Args, Vec<String>) {
        let mut faults = Vec::new();
        (Args::sort(line.split(' ').map(OsString::from).collect(), &mut faults), faults)
    }

    #[test]
    fn nomads_stock_arguments_are_taken_as_they_are() {
        let (args, faults) =
            sort("-c /secrets/b.json -l info --concurrency 1 --disable-hot-restart");
        assert_eq!(args.bootstrap, Some("/secrets/b.json".into()));
        assert_eq!(args.passed, ["-l", "info", "--concurrency", "1"]);
        assert!(args.disable_hot_restart && faults.is_empty());
    }

    #[test]
    fn flags_that_would_break_envoy_are_dropped_or_refused() {
        let (args, faults) =
            sort("--base-id 7 --use-dynamic-base-id --cpuset-threads --concurrency=2");
        assert_eq!(args.passed, ["--cpuset-threads"]);
        assert_eq!(faults, ["Envoy does not take --concurrency=VALUE; write --concurrency VALUE"]);
    }
}
