//! `doctor`: tests what `run` needs, a line each. The command writes nothing, so it does not log in.

use anyhow::{Error, Result, anyhow};
use keeper_core::bootstrap::{Bootstrap, BootstrapError, LoadedBootstrap};
use keeper_core::exit;
use keeper_core::grpc::{Code, StreamError};
use keeper_core::health::REDIRECTED;
use keeper_core::source::{SourceKind, TokenFileError};
use keeper_core::status::Status;
use keeper_core::supervisor::settings::Settings;
use keeper_core::token::Token;
use keeper_host::config::Config;
use keeper_host::config::bootstrap::BootstrapConfig;
use keeper_host::config::options::Options;
use keeper_host::config::preflight::Preflight;
use keeper_host::config::sources::SourceConfig;
use keeper_host::consul::client::Consul;
use keeper_host::env::Env;
use keeper_host::file::read_tokens;
use keeper_host::nomad::{NEEDS_NO_HTTP, NEEDS_TOKEN_FILE};
use keeper_host::report::{Finding, Severity, Subject, say};

use super::{NO_HTTP, client};
use crate::bootstrap::Loader;
use crate::envoy::cgroup::Cgroups;
use crate::envoy::command::{Launcher, check_version};
use crate::envoy::{hot_restart, room};
use crate::process::children::Reaper;
use crate::runtime::host::{self, Host};
use crate::xds::probe::{InitialRequest, probe};
use crate::xds::upstream::Dialer;

/// The heap of a small Envoy. A hot restart needs room for two.
const SMALL_HEAP: u64 = 16 * 1024 * 1024;

struct Doctor<'a> {
    config: &'a Config,
    settings: Settings,
    launcher: Launcher,
    /// The version of an Envoy that can be run.
    envoy_version: Option<String>,
    /// The findings of the checks that `run` makes too. Each waits for its subject's turn.
    preflight: Vec<Finding>,
    findings: Vec<Finding>,
    as_json: bool,
}

pub async fn doctor(options: &Options, env: &Env, as_json: bool) -> u8 {
    let preflight = super::preflight(options, env);
    let private = super::private_variables(&preflight);
    let Preflight { config, source, findings: mut preflight, .. } = preflight;
    let mut host = Host::check(&config);
    let settings = host.settings(&config);
    preflight.append(&mut host.findings);
    // The keeper's port must be free again, in case a keeper starts meanwhile.
    drop(host);
    let reaper = Reaper::default();
    if let Err(error) = reaper.start() {
        eprintln!("cannot start: {error}");
        return exit::CONFIG;
    }
    let mut doctor = Doctor {
        config: &config,
        launcher: Launcher {
            private,
            ..host::launcher(&config, &settings, reaper, "@doctor".into())
        },
        settings,
        envoy_version: None,
        preflight,
        findings: Vec::new(),
        as_json,
    };
    doctor.report_preflight(Subject::Options);
    doctor.envoy().await;
    doctor.hot_restart().await;
    if doctor.settings.is_redirected {
        doctor.report(Finding::new(Severity::Fail, Subject::User, REDIRECTED));
    }
    let loaded = match &source {
        Some(source) => doctor.bootstrap(source).await,
        None => None,
    };
    doctor.tokens_and_xds(loaded.as_ref()).await;
    doctor.http(loaded.as_ref()).await;
    doctor.listen(loaded.as_ref()).await;

    let has_failed = doctor.findings.iter().any(Finding::has_failed);
    if as_json {
        say(format!("{:#}", serde_json::json!({"ok": !has_failed, "findings": doctor.findings})));
    }
    if has_failed { exit::CONFIG } else { 0 }
}

impl Doctor<'_> {
    fn report(&mut self, finding: Finding) {
        if !self.as_json {
            say(&finding);
        }
        self.findings.push(finding);
    }

    fn note(&mut self, subject: Subject, outcome: Result<String>, if_failed: Severity) {
        self.report(match outcome {
            Ok(detail) => Finding::new(Severity::Ok, subject, detail),
            Err(error) => Finding::new(if_failed, subject, format!("{error:#}")),
        });
    }

    fn take_preflight(&mut self, subject: Subject) -> Vec<Finding> {
        self.preflight.extract_if(.., |finding| finding.subject == subject).collect()
    }

    /// Reports the preflight's faults on `subject`, and tells whether there was any.
    fn report_preflight(&mut self, subject: Subject) -> bool {
        let faults = self.take_preflight(subject);
        let has_any = !faults.is_empty();
        faults.into_iter().for_each(|fault| self.report(fault));
        has_any
    }

    async fn envoy(&mut self) {
        if self.report_preflight(Subject::Envoy) {
            return;
        }
        let version = self.launcher.version().await;
        let version = version.and_then(|version| check_version(&version).map(|()| version));
        self.envoy_version = version.as_ref().ok().cloned();
        self.note(
            Subject::Envoy,
            version.map(|version| format!("version {version}")),
            Severity::Fail,
        );
    }

    async fn hot_restart(&mut self) {
        let possible = async {
            if let Some(cause) = &self.settings.no_hot_restart {
                return Err(anyhow!("{cause}"));
            }
            if self.envoy_version.is_some() {
                let version = self.launcher.hot_restart_version().await?;
                hot_restart::check_version(&version)?;
            }
            room::check_memory(&Cgroups::own(), room::memory_to_start(2 * SMALL_HEAP))
                .map_err(|no_room| anyhow!(no_room.advice()))
        };
        let outcome = match possible.await {
            Ok(()) => Ok("there is shared memory, and room for it".into()),
            Err(cause) => Err(cause.context("tokens will rotate in place")),
        };
        self.note(Subject::HotRestart, outcome, Severity::Warn);
    }

    /// Gets the bootstrap from its source, and has Envoy check it. That goes further than the
    /// preflight, which reads only a file and does not mind one that is not written yet.
    async fn bootstrap(&mut self, source: &BootstrapConfig) -> Option<LoadedBootstrap> {
        let loader = Loader::new(source, self.config, self.launcher.reaper.clone());
        let mut tokens =
            self.config.sources.iter().flat_map(|(_, source)| offered(source, None)).flatten();
        let mut loaded = loader.load(tokens.next().as_ref(), None).await;
        while let (Err(BootstrapError::Unauthorized(_)), Some(token)) = (&loaded, tokens.next()) {
            loaded = loader.load(Some(&token), None).await;
        }
        let is_fetched = matches!(source, BootstrapConfig::Command(_) | BootstrapConfig::Agent(_));
        let login_may_help = is_fetched && self.config.login().is_some();
        let loaded = loaded
            .map_err(|error| {
                self.note(Subject::Bootstrap, Err(error.into()), Severity::warn_if(login_may_help));
            })
            .ok()?;
        loaded.token.iter().for_each(|token| self.launcher.private.add(token));
        let mut checked = self.config.grpc.check(&loaded.bootstrap);
        if checked.is_ok() && self.envoy_version.is_some() {
            checked = self.launcher.validate(&loaded.bootstrap).await;
        }
        let outcome = checked.map(|()| format!("for proxy {}", loaded.bootstrap.proxy.id));
        self.note(Subject::Bootstrap, outcome, Severity::Fail);
        if let Some(ignored) = &loaded.ignored {
            self.report(Finding::new(Severity::Warn, Subject::Bootstrap, ignored));
        }
        Some(loaded)
    }

    async fn tokens_and_xds(&mut self, loaded: Option<&LoadedBootstrap>) {
        let bootstrap = loaded.map(|loaded| &*loaded.bootstrap);
        let by_nomad = bootstrap.is_some_and(|bootstrap| bootstrap.proxy.is_registered_by_nomad());
        // Consul's most favourable answer to any token.
        let mut best: Option<Result<()>> = None;
        let mut is_refused = false;
        for (source, config) in &self.config.sources {
            let name = &source.name;
            let tokens = match (config, offered(config, loaded)) {
                (SourceConfig::Login(login), _) => {
                    let read = read_tokens(&login.jwt_file)
                        .map_err(|error| anyhow!("{} {error}", login.jwt_file.display()));
                    let outcome =
                        read.map(|_| format!("{name}: the JWT can be read; no login was tried"));
                    self.note(Subject::Token, outcome, Severity::Warn);
                    continue;
                }
                (_, Ok(tokens)) => tokens,
                (_, Err(_)) if source.kind == SourceKind::NomadFile => continue,
                (_, Err(error)) => {
                    self.note(Subject::Token, Err(anyhow!("{name} {error}")), Severity::Warn);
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
                        Err(anyhow!("{name}: Consul refuses {token}: {}", advise(error, replace)))
                    }
                    _ => Ok(format!("{name}: {token} can be read, but Consul could not be asked")),
                };
                self.note(Subject::Token, outcome, Severity::Warn);
                best = best
                    .filter(Result::is_ok)
                    .or(answer.map(|answer| answer.map_err(|error| advise(&error, replace))));
            }
        }
        let Some(bootstrap) = bootstrap else {
            return self.note(
                Subject::Xds,
                Err(anyhow!("cannot be tried without a bootstrap")),
                Severity::Warn,
            );
        };
        let answer = match best {
            Some(answer) => answer,
            None => self.probe(bootstrap, None).await.map_err(|error| {
                is_refused = error.is_auth_failure();
                if is_refused && by_nomad {
                    return anyhow!("{error}; {NEEDS_TOKEN_FILE}");
                }
                advise(&error, "supply a token")
            }),
        };
        let login_may_help = is_refused && self.config.login().is_some();
        self.note(
            Subject::Xds,
            answer.map(|()| "Consul configures this proxy".into()),
            Severity::warn_if(login_may_help),
        );
    }

    async fn probe(&self, bootstrap: &Bootstrap, token: Option<&Token>) -> Result<(), StreamError> {
        let targets = self.config.grpc.targets(bootstrap, bootstrap);
        let initial_request = InitialRequest::of(bootstrap, self.envoy_version.as_deref());
        probe(&Dialer::default(), &targets, initial_request, token).await
    }

    async fn http(&mut self, loaded: Option<&LoadedBootstrap>) {
        let Some(consul) = self.config.http.clone().map(Consul::new) else {
            let by_nomad =
                loaded.is_some_and(|loaded| loaded.bootstrap.proxy.is_registered_by_nomad());
            let outcome = if by_nomad { Ok(NEEDS_NO_HTTP.into()) } else { Err(anyhow!(NO_HTTP)) };
            return self.note(Subject::Http, outcome, Severity::Warn);
        };
        let outcome = match consul.no_leader().await {
            Ok(None) => Ok(format!("{} answers, and has a leader", consul.address())),
            Ok(Some(message)) => Err(anyhow!("{message}; check the Consul servers")),
            Err(error) => Err(anyhow!("{error}; check Consul and --http-addr")),
        };
        self.note(Subject::Http, outcome, Severity::warn_if(!self.config.needs_http));
    }

    async fn listen(&mut self, loaded: Option<&LoadedBootstrap>) {
        let Some(listen) = &self.config.listen else { return };
        let address = listen.address();
        let Some(taken) = self.take_preflight(Subject::Listen).pop() else {
            return self.report(Finding::new(
                Severity::Ok,
                Subject::Listen,
                format!("{address} is free"),
            ));
        };
        let holder = client::get::<Status>(&address.reachable(), "status", client::TIMEOUT).await;
        let is_own = holder.is_ok_and(|holder| {
            loaded.is_none_or(|loaded| holder.proxy_id.as_ref() == Some(&loaded.bootstrap.proxy.id))
        });
        let detail = format!("this proxy's keeper serves on {address}");
        self.report(if is_own {
            Finding::new(Severity::Ok, Subject::Listen, detail)
        } else {
            taken
        });
    }
}

/// Adds the remedy to Consul's refusal. `replace` is the remedy for a token that is dead.
fn advise(error: &StreamError, replace: &str) -> Error {
    let remedy = match error.code() {
        Some(Code::UNAUTHENTICATED) => replace,
        Some(Code::PERMISSION_DENIED) => "it needs a token with service:write",
        Some(Code::INVALID_ARGUMENT) => "run an Envoy that this Consul supports",
        _ => "check Consul, --grpc-addr and the TLS flags",
    };
    anyhow!("{error}; {remedy}")
}

/// The tokens that a source holds now. A login holds none, since `doctor` does not log in.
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
