//! The Envoy arguments that the user gave, less those that the keeper must set itself.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::ConfigError;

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

/// Envoy's arguments, sorted by what becomes of them.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct EnvoyArgs {
    pub bootstrap: Option<PathBuf>,
    pub disable_hot_restart: bool,
    pub passed: Vec<OsString>,
    pub dropped: Vec<&'static str>,
}

impl EnvoyArgs {
    pub fn parse(given: Vec<OsString>, errors: &mut Vec<ConfigError>) -> Self {
        let mut args = Self::default();
        let mut given = given.into_iter().peekable();
        // A job that was written for Envoy's own image may name the program as its command.
        given.next_if(|first| Path::new(first).file_name().is_some_and(|name| name == "envoy"));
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
                errors.push(ConfigError::EnvoyWouldNotServe(text.into()));
            } else if let Some((flag, _)) = text.split_once('=').filter(|_| text.starts_with("--"))
            {
                errors.push(ConfigError::EnvoyFlagWithEquals(flag.into()));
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

    fn parse(line: &str) -> (EnvoyArgs, Vec<ConfigError>) {
        let mut errors = Vec::new();
        (EnvoyArgs::parse(line.split(' ').map(OsString::from).collect(), &mut errors), errors)
    }

    #[test]
    fn nomads_stock_arguments_are_taken_as_they_are() {
        let (args, errors) =
            parse("-c /secrets/b.json -l info --concurrency 1 --disable-hot-restart");
        assert_eq!(args.bootstrap, Some("/secrets/b.json".into()));
        assert_eq!(args.passed, ["-l", "info", "--concurrency", "1"]);
        assert!(args.disable_hot_restart && errors.is_empty());
    }

    #[test]
    fn a_command_that_names_envoy_itself_is_left_out() {
        for line in ["envoy -l info", "/usr/local/bin/envoy -l info"] {
            assert_eq!(parse(line).0.passed, ["-l", "info"]);
        }
    }

    #[test]
    fn flags_that_would_break_envoy_are_dropped_or_refused() {
        let (args, errors) =
            parse("--base-id 7 --use-dynamic-base-id --cpuset-threads --concurrency=2");
        assert_eq!(args.passed, ["--cpuset-threads"]);
        assert_eq!(errors, [ConfigError::EnvoyFlagWithEquals("--concurrency".into())]);
    }
}
