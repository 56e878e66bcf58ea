//! `doctor`: tests what `run` needs, a line each. It writes nothing, so it does not log in.

use std::sync::Arc;

use super::{NO_HTTP, say};
use crate::cli::options::Options;
use crate::config::{BootstrapFrom, Config, Origin};
use crate::envoy::command::Launcher;
use crate::exit;
use crate::model::bootstrap::Bootstrap;
use crate::model::token::Token;
use crate::model::token_file as forms;
use crate::supervisor::protocol::{BootstrapError, LoadedBootstrap};
use crate::supervisor::settings::SourceKind;
use crate::sys::cgroup::Cgroups;
use crate::sys::process::Reaper;
use crate::xds::StreamError;
use crate::xds::probe::{first_request, prove};
use crate::xds::upstream::Dialer;

const OLDEST_TESTED: [u32; 2] = [1, 36];
/// The heap of a small Envoy. A hot restart needs room for two.
const SMALL_HEAP: u64 = 16 * 1024 * 1024;

struct Doctor {
    config: Config,
    launcher: Launcher,
    failed: bool,
}

pub async fn doctor(options: &Options) -> u8 {
    let (config, faults) = Config::new(options);
    let Ok(reaper) = Reaper::start().inspect_err(|error| eprintln!("cannot start: {error}")) else {
        return exit::CONFIG;
    };
    let mut doctor = Doctor { launcher: config.launcher(reaper, "@doctor"), config, failed: false };
    for fault in faults {
        doctor.line("options", Err(fault), true);
    }
    let has_envoy = doctor.envoy().await;
    doctor.hot_restart();
    let supplied = doctor.bootstrap(has_envoy).await;
    let answer = doctor.tokens(supplied.as_ref()).await;
    doctor.xds(supplied.map(|it| it.bootstrap), answer).await;
    doctor.http().await;
    let listen = &doctor.config.listen;
    doctor.line(
        "listen",
        listen.bind().map(|_| format!("{} is free", listen.address)),
        !listen.optional,
    );
    if doctor.failed { exit::CONFIG } else { 0 }
}

impl Doctor {
    /// A fault in what `run` can do without is only a warning.
    fn line(&mut self, subject: &str, finding: Result<String, String>, needed: bool) {
        let (mark, words) = match finding {
            Ok(words) => ("ok", words),
            Err(words) => (if needed { "FAIL" } else { "warn" }, words),
        };
        self.failed |= mark == "FAIL";
        say(format!("{mark:<5}{subject:<12} {words}"));
    }

    async fn envoy(&mut self) -> bool {
        let version = self.launcher.version().await;
        let found = version.is_ok();
        let finding = version.and_then(|version| {
            let numbers = version.split('.').map_while(|number| number.parse::<u32>().ok());
            if numbers.lt(OLDEST_TESTED) {
                Err(format!(
                    "version {version} is older than any that was tested; use 1.36 or later"
                ))
            } else {
                Ok(format!("version {version}"))
            }
        });
        self.line("envoy", finding, !found);
        found
    }

    fn hot_restart(&mut self) {
        let finding = match self.config.settings.no_hot_restart.clone() {
            Some(cause) => Err(cause),
            None => Cgroups::own().check_room_for(2 * SMALL_HEAP),
        };
        let finding = finding.map_err(|cause| format!("tokens will rotate in place: {cause}"));
        self.line(
            "hot restart",
            finding.map(|()| "there is shared memory, and room for it".into()),
            false,
        );
    }

    async fn bootstrap(&mut self, has_envoy: bool) -> Option<LoadedBootstrap> {
        let tokens: Vec<Token> =
            self.config.origins.iter().flat_map(|it| offered(it, None)).flatten().collect();
        let mut fetched = Err(BootstrapError::Passing(String::new()));
        for token in tokens.iter().map(Some).chain(tokens.is_empty().then_some(None)) {
            fetched = self.config.fetch_bootstrap(&self.launcher.reaper, token, None).await;
            if !matches!(fetched, Err(BootstrapError::Refused(_))) {
                break;
            }
        }
        let supplied = match fetched {
            Ok(supplied) => supplied,
            Err(fault) => {
                let fetches = !matches!(self.config.bootstrap, BootstrapFrom::File(_));
                let login_may_help = fetches && self.config.credentials().is_some();
                self.line("bootstrap", Err(fault.to_string()), !login_may_help);
                return None;
            }
        };
        let bootstrap = &supplied.bootstrap;
        let checked = match self.config.grpc.fault(bootstrap) {
            Some(fault) => Err(fault),
            None if has_envoy => self.launcher.validate(bootstrap).await,
            None => Ok(()),
        };
        self.line("bootstrap", checked.map(|()| format!("for proxy {}", bootstrap.proxy.id)), true);
        Some(supplied)
    }

    /// Returns Consul's most favourable answer to any token.
    async fn tokens(
        &mut self,
        supplied: Option<&LoadedBootstrap>,
    ) -> Option<Result<(), StreamError>> {
        let (mut findings, mut best) = (Vec::new(), None);
        for (source, origin) in self.config.settings.sources.iter().zip(&self.config.origins) {
            let name = &source.name;
            if let Origin::Login(credentials) = origin {
                let read = credentials
                    .jwt()
                    .map(|_| format!("{name}: the JWT can be read; no login was tried"));
                findings.push(read);
            }
            let tokens = offered(origin, supplied).unwrap_or_else(|fault| {
                findings.push(match source.kind {
                    SourceKind::NomadFile => {
                        Ok(format!("{name} gives no token, and none is needed there"))
                    }
                    _ => Err(format!("{name} {fault}")),
                });
                Vec::new()
            });
            for token in tokens {
                let answer = match supplied {
                    Some(supplied) => Some(self.probe(&supplied.bootstrap, Some(&token)).await),
                    None => None,
                };
                findings.push(match &answer {
                    Some(Ok(())) => Ok(format!("{name}: Consul accepts {token}")),
                    Some(Err(ending)) if ending.is_auth_failure() => {
                        Err(format!("{name}: Consul refuses {token}: {ending}; replace it"))
                    }
                    _ => Ok(format!("{name}: {token} can be read, but Consul could not be asked")),
                });
                best = best.filter(Result::is_ok).or(answer);
            }
        }
        for finding in findings {
            self.line("token", finding, false);
        }
        best
    }

    async fn probe(&self, bootstrap: &Bootstrap, token: Option<&Token>) -> Result<(), StreamError> {
        let targets = self.config.grpc.targets(bootstrap);
        prove(&Dialer::default(), &targets, token, first_request(&bootstrap.proxy)).await
    }

    async fn xds(
        &mut self,
        bootstrap: Option<Arc<Bootstrap>>,
        answer: Option<Result<(), StreamError>>,
    ) {
        let Some(bootstrap) = bootstrap else {
            return self.line("xds", Err("cannot be tried without a bootstrap".into()), false);
        };
        let answer = match answer {
            Some(answer) => answer,
            None => self.probe(&bootstrap, None).await,
        };
        let login_may_help = self.config.credentials().is_some()
            && answer.as_ref().is_err_and(StreamError::is_auth_failure);
        let finding = answer.map(|()| "Consul configures this proxy".into()).map_err(|ending| {
            if ending.is_auth_failure() {
                format!("{ending}; it needs a token with service:write")
            } else {
                format!("{ending}; check Consul, --grpc-addr and the TLS flags")
            }
        });
        self.line("xds", finding, !login_may_help);
    }

    async fn http(&mut self) {
        let Some(consul) = &self.config.consul else {
            return self.line("http", Err(NO_HTTP.into()), false);
        };
        let finding = match consul.servers_lost().await {
            Ok(None) => Ok(format!("{} answers, and has a leader", consul.address)),
            Ok(Some(words)) => Err(format!("{words}; check the Consul servers")),
            Err(error) => Err(format!("{error}; check Consul and --http-addr")),
        };
        self.line("http", finding, self.config.needs_http);
    }
}

fn offered(origin: &Origin, supplied: Option<&LoadedBootstrap>) -> Result<Vec<Token>, String> {
    match origin {
        Origin::File(path) => forms::read(path),
        Origin::Value(token) => Ok(vec![token.clone()]),
        Origin::Bootstrap => Ok(supplied.and_then(|it| it.token.clone()).into_iter().collect()),
        Origin::Login(_) => Ok(Vec::new()),
    }
}
