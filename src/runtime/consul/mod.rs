//! Carries out the supervisor's requests to Consul's HTTP API, and cleans up there at the exit.

mod sidecar_checks;
mod takeover;

use std::cell::RefCell;
use std::time::Duration;

use keeper_core::consul::{
    AgentStatus, ConsulError, InCatalog, LoginToken, RegistrationOp, RegistrationResult, Sighting,
};
use keeper_core::ids::RunId;
use keeper_core::notice::Notice;
use keeper_core::policy::CLEANUP_TIMEOUT;
use keeper_core::proxy::{Gateway, ProxyId, nomad_service};
use keeper_core::supervisor::action::{Cleanup, ConsulRequest};
use keeper_core::supervisor::event::Event;
use keeper_core::text::without_secrets;
use keeper_core::token::Token;
use keeper_host::blocking::ThreadPool;
use keeper_host::config::Config;
use keeper_host::config::sources::LoginConfig;
use keeper_host::consul::client::Consul;
use keeper_host::consul::mark::Mark;
use keeper_host::consul::registration::Registrar;
use keeper_host::consul::rewrite::RELOAD_GAP;
use keeper_host::file::read_tokens;
use serde_json::Value;
use tokio::sync::Mutex;

use self::takeover::{SERVICE_IS_GONE, is_taken_over};

/// The HTTP API, and what one request to it remembers for the next.
pub struct ConsulTasks {
    consul: Option<Consul>,
    login: Option<LoginConfig>,
    /// The `Proxy` that the last takeover wrote.
    own_proxy: RefCell<Value>,
    /// No server is asked about the registration until it differs from this, or the stream is silent.
    confirmed: RefCell<Option<Synced>>,
    /// Held during a write, which the exit waits for, since it may have to undo what it has crossed.
    writing: Mutex<()>,
}

/// The parts of a registration by which the keeper sees whether it reaches the catalog.
#[derive(PartialEq)]
struct Synced {
    is_taken_over: bool,
    /// The ID and the status of each check.
    checks: Vec<(String, String)>,
}

impl ConsulTasks {
    pub fn new(config: &Config) -> Self {
        Self {
            consul: config.http.clone().map(Consul::new),
            login: config.login().cloned(),
            own_proxy: RefCell::default(),
            confirmed: RefCell::default(),
            writing: Mutex::default(),
        }
    }

    pub async fn execute(&self, run: RunId, request: ConsulRequest) -> Event {
        match request {
            ConsulRequest::LogIn => Event::LoggedIn(run, self.log_in().await),
            ConsulRequest::LogOut(token) => Event::LoggedOut(run, self.log_out(&token).await),
            ConsulRequest::Registration { op, proxy, token } => {
                Event::RegistrationDone(run, self.register(op, &proxy, &token).await)
            }
            ConsulRequest::AskAgent { tokens, proxy, token, is_silent } => {
                if is_silent {
                    self.confirmed.take();
                }
                Event::AgentAnswered(run, self.ask_agent(tokens, proxy, token).await)
            }
        }
    }

    fn consul(&self) -> Result<&Consul, ConsulError> {
        self.consul.as_ref().ok_or_else(|| ConsulError::NotAttempted("set --http-addr".into()))
    }

    /// The agent in the auth method's namespace, where the keeper's own tokens are.
    fn login_consul(&self) -> Result<(Consul, &LoginConfig), ConsulError> {
        let login = self
            .login
            .as_ref()
            .ok_or_else(|| ConsulError::NotAttempted("set --jwt-file".into()))?;
        Ok((self.consul()?.in_namespace(login.namespace.as_deref()), login))
    }

    async fn log_in(&self) -> Result<LoginToken, ConsulError> {
        static READERS: ThreadPool = ThreadPool::new(1);
        let (consul, login) = self.login_consul()?;
        let path = login.jwt_file.clone();
        let name = without_secrets(&login.jwt_file.to_string_lossy());
        let jwt = match READERS.run(Duration::from_secs(10), move || read_tokens(&path)).await {
            Ok(Ok(mut found)) => found.swap_remove(0),
            Ok(Err(error)) => return Err(ConsulError::NotAttempted(format!("{name} {error}"))),
            Err(error) => {
                return Err(ConsulError::NotAttempted(format!("cannot read {name}: {error}")));
            }
        };
        tracing::debug!("logging in with the JWT {jwt} from {name}");
        consul.log_in(&login.auth_method, &jwt).await.map_err(|error| match error {
            ConsulError::Status { status, message } => ConsulError::Status {
                status,
                message: format!("{message} (the JWT is from {name})"),
            },
            other => other,
        })
    }

    async fn log_out(&self, token: &Token) -> Result<(), ConsulError> {
        self.login_consul()?.0.log_out(token).await
    }

    async fn register(
        &self,
        op: RegistrationOp,
        proxy: &ProxyId,
        token: &Token,
    ) -> Result<RegistrationResult, ConsulError> {
        let registrar = Registrar { consul: &self.consul()?.scoped(proxy), token: Some(token) };
        let service = nomad_service(&proxy.id);
        Ok(match op {
            RegistrationOp::RequestResync => {
                let _writing = self.writing.lock().await;
                registrar.mark(service, Mark::ByKeeper).await?;
                RegistrationResult::ResyncPending
            }
            RegistrationOp::PollResync => {
                let _writing = self.writing.lock().await;
                if registrar.keep_mark(service).await? {
                    RegistrationResult::ResyncPending
                } else {
                    RegistrationResult::Resynced
                }
            }
            RegistrationOp::TakeOver { force } => {
                let _writing = self.writing.lock().await;
                let mut own = self.own_proxy.borrow().clone();
                let result = takeover::take_over(&registrar, &proxy.id, force, &mut own).await;
                self.own_proxy.replace(own);
                RegistrationResult::TookOver(result?)
            }
            RegistrationOp::FollowService => {
                let stays = takeover::deregister_if_orphaned(
                    &registrar,
                    &proxy.id,
                    Some(service),
                    SERVICE_IS_GONE,
                );
                RegistrationResult::Followed { is_registered: stays.await? }
            }
        })
    }

    async fn ask_agent(
        &self,
        tokens: Vec<Token>,
        proxy: Option<ProxyId>,
        token: Option<Token>,
    ) -> Result<AgentStatus, ConsulError> {
        let consul = self.consul()?;
        let mut status =
            AgentStatus { no_leader: consul.no_leader().await?, ..AgentStatus::default() };
        // Without servers, a sound token can look dead and the catalog is out of date.
        if status.no_leader.is_some() {
            return Ok(status);
        }
        for token in tokens {
            status.lookups.extend(consul.look_up(&token).await.ok().map(|lookup| (token, lookup)));
        }
        if let Some(proxy) = proxy
            && let Err(error) = self.read_registration(&proxy, token.as_ref(), &mut status).await
        {
            tracing::debug!("cannot read the registration: {error}");
        }
        Ok(status)
    }

    async fn read_registration(
        &self,
        proxy: &ProxyId,
        token: Option<&Token>,
        status: &mut AgentStatus,
    ) -> Result<(), ConsulError> {
        let consul = self.consul()?.scoped(proxy);
        let registrar = Registrar { consul: &consul, token };
        let Some(shown) = registrar.get_patiently(&proxy.id, RELOAD_GAP).await? else {
            self.confirmed.take();
            status.sighting = Some(Sighting::Missing);
            return Ok(());
        };
        status.gateway = shown["Kind"].as_str().and_then(Gateway::from_kind);
        let is_taken_over = is_taken_over(&shown);
        let checks = takeover::checks_with_parents(&registrar, &shown).await?;
        let statuses = checks.iter().map(|check| (check.id.clone(), check.status.clone()));
        let synced = Some(Synced { is_taken_over, checks: statuses.collect() });
        let same = if is_taken_over { InCatalog::TakenOver } else { InCatalog::Owners };
        let mut catalog = same;
        if *self.confirmed.borrow() != synced {
            catalog = takeover::compare_with_catalog(&registrar, &shown, &checks).await?;
            status.checks_differ =
                catalog == InCatalog::Absent || !consul.catalog_agrees(&checks, token).await?;
            self.confirmed.replace(synced.filter(|_| catalog == same && !status.checks_differ));
        }
        let declared = takeover::declared_token(&registrar, &shown).await?;
        status.sighting = Some(Sighting::Registered { is_taken_over, declared, catalog });
        Ok(())
    }

    /// Removes a proxy that has outlived its service, and logs out what nothing holds.
    pub async fn clean_up(&self, Cleanup { mut log_out, registration }: Cleanup) -> Vec<Notice> {
        let mut notices = Vec::new();
        let clean_up = async {
            if let (Some(owned), Some(consul)) = (registration, &self.consul) {
                let registrar =
                    Registrar { consul: &consul.scoped(&owned.proxy), token: Some(&owned.token) };
                let parent_id = owned.parent_id.as_deref();
                let id = &owned.proxy.id;
                let _ =
                    takeover::deregister_if_orphaned(&registrar, id, parent_id, RELOAD_GAP).await;
                if let Ok(false) = registrar.has(id).await {
                    log_out.extend(owned.holds);
                }
            }
            while let Some(token) = log_out.last() {
                if let Err(error) = self.log_out(token).await {
                    return notices.push(Notice::LogoutFailed(error));
                }
                notices.extend(log_out.pop().map(Notice::LoggedOut));
            }
        };
        let all = async { tokio::join!(clean_up, self.writing.lock()) };
        let _ = tokio::time::timeout(CLEANUP_TIMEOUT, all).await;
        notices.extend(log_out.into_iter().map(Notice::TokenLeft));
        notices
    }
}
