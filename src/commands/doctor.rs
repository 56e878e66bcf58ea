//! `doctor`: tests what `run` needs, a line each. It writes nothing, so it does not log in.

use super::{NO_HTTP, client, say};
use crate::cli::options::Options;
use crate::config::Common;
use crate::config::bootstrap::BootstrapConfig;
use crate::config::sources::SourceConfig;
use crate::consul::client::Consul;
use crate::envoy::command::Launcher;
use crate::envoy::{hot_restart, room};
use crate::model::bootstrap::{Bootstrap, BootstrapError, LoadedBootstrap};
use crate::model::env::Env;
use crate::model::exit;
use crate::model::finding::{Finding, Mark};
use crate::model::grpc::{Code, StreamError};
use crate::model::health::REDIRECTED;
use crate::model::nomad::{NEEDS_NO_HTTP, NEEDS_TOKEN_FILE};
use crate::model::source::SourceKind;
use crate::model::status::Status;
use crate::model::token::Token;
use crate::model::token_file::TokenFileError;
use crate::net::redirect::is_redirected;
use crate::runtime::bootstrap::Loader;
use crate::runtime::host;
use crate::sys::cgroup::Cgroups;
use crate::sys::file::read_tokens;
use crate::sys::process::Reaper;
use crate::xds::probe::{Introduction, probe};
use crate::xds::upstream::Dialer;

/// The heap of a small Envoy. A hot restart needs room for two.
const SMALL_HEAP: u64 = 16 * 1024 * 1024;

struct Doctor<'a> {
    config: &'a Common,
    launcher: Launcher,
    envoy_version: Option<String>,
    findings: Vec<Finding>,
    as_json: bool,
}

pub async fn doctor(options: &Options, env: &Env, as_json: bool) -> u8 {
    let (config, source, errors) = match super::parse_config(options, env) {
        Ok(config) => (config.common, Some(config.bootstrap), Vec::new()),
        Err(unfit) => (unfit.common, unfit.bootstrap, unfit.errors),
    };
    let reaper = Reaper::default();
    if let Err(error) = reaper.start() {
        eprintln!("cannot start: {error}");
        return exit::CONFIG;
    }
    let launcher = host::launcher(&config, &config.settings, reaper, "@doctor".into());
    let mut doctor =
        Doctor { config: &config, launcher, envoy_version: None, findings: Vec::new(), as_json };
    for error in
        errors.iter().map(ToString::to_string).chain(host::check_certificates(&config.grpc))
    {
        doctor.note("options", Err(error), Mark::Fail);
    }
    let version = doctor.launcher.version().await;
    let has_envoy = version.is_ok();
    doctor.envoy_version = version.clone().ok();
    doctor.note("envoy", version.map(|version| format!("version {version}")), Mark::Fail);
    doctor.hot_restart(has_envoy).await;
    if is_redirected() {
        doctor.note("user", Err(REDIRECTED.into()), Mark::Fail);
    }
    let loaded = match &source {
        Some(source) => doctor.bootstrap(source, has_envoy).await,
        None => None,
    };
    doctor.tokens_and_xds(loaded.as_ref()).await;
    doctor.http(loaded.as_ref()).await;
    doctor.listen(loaded.as_ref()).await;

    let has_failed = doctor.findings.iter().any(|finding| finding.result == Mark::Fail);
    if as_json {
        say(format!("{:#}", serde_json::json!({"ok": !has_failed, "findings": doctor.findings})));
    }
    if has_failed { exit::CONFIG } else { 0 }
}

/// How bad a failure is: only a warning if `run` may get past it.
fn warn_if(is_passing: bool) -> Mark {
    if is_passing { Mark::Warn } else { Mark::Fail }
}

impl Doctor<'_> {
    fn note(&mut self, subject: &'static str, outcome: Result<String, String>, if_failed: Mark) {
        let (result, detail) =
            outcome.map_or_else(|error| (if_failed, error), |detail| (Mark::Ok, detail));
        let finding = Finding { result, subject, detail };
        if !self.as_json {
            say(&finding);
        }
        self.findings.push(finding);
    }

    async fn hot_restart(&mut self, has_envoy: bool) {
        let possible = async {
            host::no_hot_restart(self.config).map_or(Ok(()), Err)?;
            if has_envoy {
                hot_restart::check_version(&self.launcher.hot_restart_version().await?)
                    .map_err(|error| error.to_string())?;
            }
            room::check_memory(&Cgroups::own(), room::memory_to_start(2 * SMALL_HEAP))
                .map_err(|it| it.advice())
        };
        let outcome = match possible.await {
            Ok(()) => Ok("there is shared memory, and room for it".into()),
            Err(cause) => Err(format!("tokens will rotate in place: {cause}")),
        };
        self.note("hot restart", outcome, Mark::Warn);
    }

    async fn bootstrap(
        &mut self,
        source: &BootstrapConfig,
        has_envoy: bool,
    ) -> Option<LoadedBootstrap> {
        let loader = Loader::new(source, self.config, self.launcher.reaper.clone());
        let mut tokens =
            self.config.sources.iter().flat_map(|(_, source)| offered(source, None)).flatten();
        let mut loaded = loader.load(tokens.next().as_ref(), None).await;
        while let (Err(BootstrapError::Unauthorized(_)), Some(token)) = (&loaded, tokens.next()) {
            loaded = loader.load(Some(&token), None).await;
        }
        let is_file = matches!(source, BootstrapConfig::File { .. });
        let login_may_help = !is_file && self.config.login().is_some();
        let loaded = loaded
            .map_err(|error| {
                self.note("bootstrap", Err(error.to_string()), warn_if(login_may_help));
            })
            .ok()?;
        let mut checked =
            self.config.grpc.check(&loaded.bootstrap).map_err(|error| error.to_string());
        if checked.is_ok() && has_envoy {
            checked = self.launcher.validate(&loaded.bootstrap).await;
        }
        self.note(
            "bootstrap",
            checked.map(|()| format!("for proxy {}", loaded.bootstrap.proxy.id)),
            Mark::Fail,
        );
        if let Some(ignored) = loaded.ignored.clone() {
            self.note("bootstrap", Err(ignored), Mark::Warn);
        }
        Some(loaded)
    }

    async fn tokens_and_xds(&mut self, loaded: Option<&LoadedBootstrap>) {
        let bootstrap = loaded.map(|loaded| &*loaded.bootstrap);
        let by_nomad = bootstrap.is_some_and(|bootstrap| bootstrap.proxy.is_registered_by_nomad());
        // Consul's most favourable answer to any token.
        let mut best: Option<Result<(), String>> = None;
        let mut is_refused = false;
        for (source, config) in &self.config.sources {
            let name = &source.name;
            let tokens = match (config, offered(config, loaded)) {
                (SourceConfig::Login(login), _) => {
                    let read = read_tokens(&login.jwt_file)
                        .map_err(|error| format!("{} {error}", login.jwt_file.display()));
                    let outcome =
                        read.map(|_| format!("{name}: the JWT can be read; no login was tried"));
                    self.note("token", outcome, Mark::Warn);
                    continue;
                }
                (_, Ok(tokens)) => tokens,
                (_, Err(_)) if source.kind == SourceKind::NomadFile => continue,
                (_, Err(error)) => {
                    self.note("token", Err(format!("{name} {error}")), Mark::Warn);
                    continue;
                }
            };
            let replace = source.kind.nomad_remedy().filter(|_| by_nomad).unwrap_or("replace it");
            for token in tokens {
                let answer = match bootstrap {
                    Some(bootstrap) => Some(self.probe(bootstrap, Some(&token)).await),
                    None => None,
                };
                let outcome = match &answer {
                    Some(Ok(())) => Ok(format!("{name}: Consul accepts {token}")),
                    Some(Err(error)) if error.is_auth_failure() => {
                        is_refused = true;
                        Err(format!("{name}: Consul refuses {token}: {}", advise(error, replace)))
                    }
                    _ => Ok(format!("{name}: {token} can be read, but Consul could not be asked")),
                };
                self.note("token", outcome, Mark::Warn);
                best = best
                    .filter(Result::is_ok)
                    .or(answer.map(|answer| answer.map_err(|error| advise(&error, replace))));
            }
        }
        let Some(bootstrap) = bootstrap else {
            return self.note("xds", Err("cannot be tried without a bootstrap".into()), Mark::Warn);
        };
        let answer = match best {
            Some(answer) => answer,
            None => self.probe(bootstrap, None).await.map_err(|error| {
                is_refused = error.is_auth_failure();
                if is_refused && by_nomad {
                    return format!("{error}; {NEEDS_TOKEN_FILE}");
                }
                advise(&error, "supply a token")
            }),
        };
        let login_may_help = is_refused && self.config.login().is_some();
        self.note(
            "xds",
            answer.map(|()| "Consul configures this proxy".into()),
            warn_if(login_may_help),
        );
    }

    async fn probe(&self, bootstrap: &Bootstrap, token: Option<&Token>) -> Result<(), StreamError> {
        let targets = self.config.grpc.targets(bootstrap, bootstrap);
        let introduction = Introduction::of(bootstrap, self.envoy_version.as_deref());
        probe(&Dialer::default(), &targets, introduction, token).await
    }

    async fn http(&mut self, loaded: Option<&LoadedBootstrap>) {
        let Some(consul) = self.config.http.clone().map(Consul::new) else {
            let by_nomad = loaded.is_some_and(|it| it.bootstrap.proxy.is_registered_by_nomad());
            let outcome = if by_nomad { Ok(NEEDS_NO_HTTP.into()) } else { Err(NO_HTTP.into()) };
            return self.note("http", outcome, Mark::Warn);
        };
        let outcome = match consul.no_leader().await {
            Ok(None) => Ok(format!("{} answers, and has a leader", consul.address())),
            Ok(Some(message)) => Err(format!("{message}; check the Consul servers")),
            Err(error) => Err(format!("{error}; check Consul and --http-addr")),
        };
        self.note("http", outcome, warn_if(!self.config.needs_http));
    }

    async fn listen(&mut self, loaded: Option<&LoadedBootstrap>) {
        let Some(listen) = &self.config.listen else { return };
        let address = listen.address();
        let mut outcome = host::bind(listen).map(|_| format!("{address} is free"));
        if outcome.is_err()
            && let Ok(holder) =
                client::get::<Status>(&address.reachable(), "status", client::TIMEOUT).await
            && loaded
                .is_none_or(|loaded| holder.proxy_id.as_ref() == Some(&loaded.bootstrap.proxy.id))
        {
            outcome = Ok(format!("this proxy's keeper serves on {address}"));
        }
        self.note("listen", outcome, warn_if(listen.is_optional));
    }
}

/// `error`, and what to do about it. `replace` is what to do about a token that is dead.
fn advise(error: &StreamError, replace: &str) -> String {
    let remedy = match error.code() {
        Some(Code::UNAUTHENTICATED) => replace,
        Some(Code::PERMISSION_DENIED) => "it needs a token with service:write",
        Some(Code::INVALID_ARGUMENT) => "run an Envoy that this Consul supports",
        _ => "check Consul, --grpc-addr and the TLS flags",
    };
    format!("{error}; {remedy}")
}

fn offered(
    source: &SourceConfig,
    loaded: Option<&LoadedBootstrap>,
) -> Result<Vec<Token>, TokenFileError> {
    match source {
        SourceConfig::File(path) => read_tokens(path),
        SourceConfig::Value(token) => Ok(vec![token.clone()]),
        SourceConfig::Bootstrap => {
            Ok(loaded.and_then(|loaded| loaded.token.clone()).into_iter().collect())
        }
        SourceConfig::Login(_) => Ok(Vec::new()),
    }
}
