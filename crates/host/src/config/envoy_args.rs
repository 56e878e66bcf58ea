//! Reads Envoy's arguments as Envoy's own parser does, and takes out those that the keeper sets.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keeper_core::bootstrap::ParseError;
use keeper_core::bootstrap::overlay::Overlay;
use keeper_core::look::Mentions;

use super::error::ConfigError;

/// The options that steer hot restarts. The keeper sets them, and Envoy refuses a repeated option.
const HOT_RESTART_OPTIONS: [&str; 9] = [
    "--base-id",
    "--base-id-path",
    "--use-dynamic-base-id",
    "--restart-epoch",
    "--parent-shutdown-time-s",
    "--drain-strategy",
    "--socket-path",
    "--socket-mode",
    "--skip-hot-restart-on-no-parent",
];
/// The options that take a value. An option that is newer than this list is passed on word by word.
const OPTIONS_WITH_VALUE: [&str; 27] = [
    "--admin-address-path",
    "--base-id",
    "--base-id-path",
    "--component-log-level",
    "--concurrency",
    "--config-path",
    "--config-yaml",
    "--disable-extensions",
    "--drain-strategy",
    "--drain-time-s",
    "--file-flush-interval-msec",
    "--file-flush-min-size-kb",
    "--local-address-ip-version",
    "--log-format",
    "--log-level",
    "--log-path",
    "--mode",
    "--parent-shutdown-time-s",
    "--restart-epoch",
    "--service-cluster",
    "--service-node",
    "--service-zone",
    "--socket-mode",
    "--socket-path",
    "--stats-tag",
    "-c",
    "-l",
];
/// The extensions that the keeper's own listeners use, as `--disable-extensions` names them.
const NEEDED_EXTENSIONS: [&str; 2] = [
    "envoy.filters.network/envoy.filters.network.http_connection_manager",
    "envoy.filters.http/envoy.filters.http.router",
];

const DEFAULT_DRAIN_TIME: Duration = Duration::from_secs(600);

/// Envoy's arguments, sorted by what becomes of them.
#[derive(Default, Clone)]
pub struct EnvoyArgs {
    /// All the arguments as they were given, for an Envoy that runs without the keeper.
    pub given: Vec<OsString>,
    /// The file that `-c` names.
    pub bootstrap: Option<PathBuf>,
    pub has_config_yaml: bool,
    pub config_yaml_mentions: Mentions,
    pub drain_time: Duration,
    /// What `--config-yaml` and `--service-node` change in the bootstrap.
    pub overlay: Overlay,
    pub disable_hot_restart: bool,
    /// Whether Envoy would exit without serving, as with `--version` or `--mode validate`.
    pub only_prints_or_checks: bool,
    /// Why the keeper cannot supervise an Envoy that has these arguments.
    pub unsupported: Option<String>,
    /// The arguments that every Envoy gets. Each value is a word of its own.
    pub passed: Vec<OsString>,
    /// The options that are left out, because they steer hot restarts.
    pub dropped: Vec<String>,
}

impl EnvoyArgs {
    pub fn parse(mut given: Vec<OsString>, errors: &mut Vec<ConfigError>) -> Self {
        // A job that was written for Envoy's own image may name the program as its command.
        if given.first().is_some_and(|first| is_envoy_itself(first)) {
            given.remove(0);
        }
        let mut args = Self { drain_time: DEFAULT_DRAIN_TIME, ..Self::default() };
        let mut service_node = None;
        for (option, value) in options(&given) {
            match (option.to_str().unwrap_or_default(), value) {
                ("-c" | "--config-path", Some(path)) => {
                    args.bootstrap = (!path.is_empty()).then(|| path.into());
                }
                ("--config-yaml", Some(text)) => args.take_config_yaml(text),
                ("--disable-hot-restart", _) => args.disable_hot_restart = true,
                ("--mode", Some(mode)) => args.only_prints_or_checks |= mode != "serve",
                ("-h" | "--help" | "--version" | "--hot-restart-version", _) => {
                    args.only_prints_or_checks = true;
                }
                (name, _) if HOT_RESTART_OPTIONS.contains(&name) => args.dropped.push(name.into()),
                (name, _) if name.starts_with("--") && name.contains('=') => {
                    let name = name.split('=').next().unwrap_or_default();
                    errors.push(ConfigError::EnvoyFlagWithEquals(name.into()));
                }
                (name, value) => {
                    match (name, value.and_then(OsStr::to_str)) {
                        ("--service-node", Some(id)) if !id.is_empty() => service_node = Some(id),
                        ("--drain-time-s", Some(seconds)) => {
                            args.drain_time =
                                seconds.parse::<u32>().map_or(args.drain_time, |seconds| {
                                    Duration::from_secs(seconds.into())
                                });
                        }
                        ("--disable-extensions", Some(names)) => args.check_disabled(names),
                        _ => {}
                    }
                    args.passed.extend([option].into_iter().chain(value).map(OsStr::to_owned));
                }
            }
        }
        if let Some(id) = service_node {
            args.overlay.set_node_id(id);
        }
        Self { given, ..args }
    }

    /// Keeps the sections that the keeper merges itself, and passes the others on to Envoy.
    fn take_config_yaml(&mut self, text: &OsStr) {
        if text.is_empty() {
            return;
        }
        self.has_config_yaml = true;
        self.config_yaml_mentions = Mentions::of(&text.to_string_lossy());
        match Overlay::split(&text.to_string_lossy()) {
            Ok((overlay, others)) => {
                self.overlay = overlay;
                self.passed.extend(["--config-yaml".into(), others.into()]);
            }
            Err(error) => self.unsupported = Some(config_yaml_error(&error)),
        }
    }

    fn check_disabled(&mut self, extensions: &str) {
        if let Some(name) = extensions.split(',').find(|name| NEEDED_EXTENSIONS.contains(name)) {
            self.unsupported = Some(format!(
                "Envoy's --disable-extensions has {name}, which the keeper needs; take it off the list"
            ));
        }
    }
}

pub fn config_yaml_error(error: &ParseError) -> String {
    format!("Envoy's --config-yaml {error}")
}

fn is_envoy_itself(word: &OsStr) -> bool {
    !word.as_bytes().starts_with(b"-") && Path::new(word).file_name() == Some("envoy".as_ref())
}

/// Pairs each option with its value, and stops where Envoy would ignore the rest.
///
/// A value is the next word, or it follows the option after one space in the same word.
fn options(words: &[OsString]) -> Vec<(&OsStr, Option<&OsStr>)> {
    let mut options = Vec::new();
    let mut words = words.iter().map(OsString::as_os_str);
    while let Some(word) = words.next().filter(|word| *word != "--" && *word != "--ignore_rest") {
        let mut parts = word.as_bytes().splitn(2, |byte| *byte == b' ').map(OsStr::from_bytes);
        let name = parts.next().unwrap_or_default();
        let attached = parts.next();
        options.push(if OPTIONS_WITH_VALUE.iter().any(|option| name == *option) {
            (name, attached.filter(|value| !value.is_empty()).or_else(|| words.next()))
        } else if has_help_switch(word.as_bytes()) {
            ("-h".as_ref(), None)
        } else {
            (word, None)
        });
    }
    options
}

/// Envoy takes several short switches in one word, and `h` is the only short switch that it has.
fn has_help_switch(word: &[u8]) -> bool {
    let letters = word.strip_prefix(b"-").unwrap_or_default();
    letters.contains(&b'h') && letters.iter().all(u8::is_ascii_alphabetic)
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

    #[test]
    fn a_value_is_never_mistaken_for_an_option() {
        let (args, errors) = parse("--log-format --a=b --service-zone --version --log-path --");
        assert_eq!(args.passed, args.given);
        assert!(!args.only_prints_or_checks && errors.is_empty());
    }
}
