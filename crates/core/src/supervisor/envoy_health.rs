//! The conditions that concern the serving Envoy itself: whether it runs, listens and keeps up.

use super::envoy::Envoy;
use super::liveness::Liveness;
use super::{Supervisor, nack};
use crate::envoy::ChainFault;
use crate::health::{Condition, REDIRECTED, Reason};
use crate::source::SourceKind;
use crate::text::one_line;
use crate::xds::TypeUrl;

impl Supervisor {
    /// Whether Envoy can carry traffic, whatever Consul says.
    pub fn readiness(&self) -> Condition {
        let overload = self.envoys.serving().and_then(|envoy| envoy.rounds().overload());
        let overload = overload.filter(|overload| overload.turns_clients_away);
        (self.not_ready())
            .or(overload.map(|overload| Condition::critical(Reason::Overloaded, overload.detail)))
            .unwrap_or_else(|| Condition::ok("Envoy can carry traffic."))
    }

    pub(super) fn envoy_conditions(&self) -> [Option<Condition>; 7] {
        [
            self.not_ready(),
            self.redirected(),
            self.envoy_busy(),
            self.worker_stuck(),
            self.overloaded(),
            self.listener_not_open(),
            self.leaf_expired(),
        ]
    }

    fn not_ready(&self) -> Option<Condition> {
        let (reason, detail) = match (self.envoys.serving(), self.envoys.last_crash()) {
            _ if self.shutdown.is_some() => {
                (Reason::Stopping, "The keeper is stopping; send traffic elsewhere.".into())
            }
            (Some(envoy), _) if envoy.liveness() == Liveness::Frozen => (
                Reason::EnvoyDown,
                "All of Envoy's workers are stuck, and it will be replaced.".into(),
            ),
            (Some(envoy), _) if envoy.is_live() => return self.not_listening(envoy),
            (_, Some(crash)) => {
                let detail = format!("Envoy {}; another is starting. Read its log.", crash.message);
                (Reason::EnvoyDown, detail)
            }
            _ => (Reason::Starting, format!("Waiting for {}.", self.awaited())),
        };
        Some(Condition::critical(reason, detail))
    }

    /// Envoy calls itself live once it has given up waiting, even with no listener at all.
    fn not_listening(&self, envoy: &Envoy) -> Option<Condition> {
        let listeners = envoy.listeners();
        let refused = envoy.session().nacks().iter().find(|(kind, _)| kind.is(TypeUrl::LISTENER));
        // Consul sends an empty list of listeners only to a gateway (Consul at 01ca6e2,
        // `agent/xds/delta.go`). The list also looks empty after an update that the keeper could
        // not read.
        let is_gateway = self.gateway().is_some()
            || listeners.has_empty_list()
                && !envoy.bootstrap().proxy.is_sidecar()
                && envoy.unknown_parts(&self.cx).next().is_none();
        let may_have_none = is_gateway && listeners.are_given && refused.is_none();
        let has_some = listeners.has_dynamic(envoy.bootstrap()) || may_have_none;
        let detail = if listeners.are_drained() {
            "Envoy's listeners were drained through its admin port. \
             To have them serve again, send SIGHUP or restart the task."
                .into()
        } else if let Some(name) =
            listeners.without_file.as_ref().filter(|_| listeners.is_public_without_file())
        {
            without_file(name)
        } else if has_some && !listeners.is_public_missing() {
            let required = &self.cx.settings.required_listeners;
            let name = required.iter().find(|name| !listeners.has(name))?;
            let remedy = "check that this node and the registration support it";
            format!("Envoy has no listener {name}; {remedy}.")
        } else if let Some((_, error)) = refused {
            format!("Envoy has no listener for its traffic: {error}. {}.", nack::remedy(error))
        } else if let Some(name) = listeners.missing() {
            not_open(name)
        } else {
            return Some(Condition::critical(
                Reason::Starting,
                format!("Waiting for {}.", self.awaited()),
            ));
        };
        Some(Condition::critical(Reason::MissingListener, detail))
    }

    /// Names a token file that gives no token while there is no other. Consul then hides the
    /// proxy's registration, which looks as if the proxy were not registered.
    fn missing_token_file(&self) -> Option<String> {
        let mut sources = self.cx.settings.sources.iter().zip(self.tokens.sources().states());
        let (source, state) = sources.find(|(source, _)| source.kind == SourceKind::TokenFile)?;
        let error = state.error().filter(|_| self.tokens.active().is_none())?;
        Some(format!(". There is no token from {}: it {error}", source.name))
    }

    fn awaited(&self) -> String {
        if let Some(error) = self.login_error() {
            return format!("a login: {error}");
        }
        let Some(bootstrap) = self.bootstrap.current() else {
            let error = self.bootstrap.error();
            let awaited =
                error.map_or("a bootstrap".into(), |error| format!("a bootstrap: {error}"));
            return awaited + &self.missing_token_file().unwrap_or_default();
        };
        let id = &bootstrap.proxy.id;
        let has_empty_list =
            self.envoys.serving().is_some_and(|envoy| envoy.listeners().has_empty_list());
        match self.envoys.serving().map(Envoy::session) {
            Some(_) if has_empty_list && self.gateway().is_none() => format!(
                "a listener, as Consul has none for {id}. If that is a gateway with no route yet, \
                 add --gateway api, or set ENVOY_KEEPER_GATEWAY=api"
            ),
            Some(session) if session.is_established() => {
                format!("Envoy to open the listeners of {id}")
            }
            Some(session)
                if !self.xds.is_silent(&self.cx)
                    && let Some(error) = session.error() =>
            {
                format!("Consul: {error}")
            }
            _ => format!("Consul to configure {id}; {}", self.silence_remedy()),
        }
    }

    /// The redirection may well be why Envoy does not get ready, and is then critical too.
    fn redirected(&self) -> Option<Condition> {
        let condition = match self.not_ready() {
            _ if !self.cx.settings.is_redirected || self.shutdown.is_some() => return None,
            Some(_) => Condition::critical,
            None => Condition::warning,
        };
        Some(condition(Reason::Redirected, REDIRECTED))
    }

    fn envoy_busy(&self) -> Option<Condition> {
        let serving = self.envoys.serving().filter(|envoy| envoy.liveness() == Liveness::Busy)?;
        let detail = "Envoy's main thread is busy, so updates wait, but its workers serve. \
                      Look for a large update, a blocked file or too little CPU.";
        let settings = &self.cx.settings;
        let silence = serving.rounds().silence()?;
        let is_hung = silence >= settings.hang_timeout && !settings.is_redirected;
        let condition = if is_hung { Condition::critical } else { Condition::warning };
        Some(condition(Reason::EnvoyBusy, detail))
    }

    fn overloaded(&self) -> Option<Condition> {
        let overload = self.envoys.serving()?.rounds().overload()?;
        Some(Condition::warning(Reason::Overloaded, overload.detail))
    }

    fn worker_stuck(&self) -> Option<Condition> {
        self.envoys.serving().filter(|envoy| envoy.has_stuck_worker())?;
        let detail = "One of Envoy's workers is stuck, and the connections that it has hang. \
                      Look for a filter that loops or blocks.";
        Some(Condition::warning(Reason::WorkerStuck, detail))
    }

    /// Warns of a listener that Envoy can serve without. A refused listener has its own condition.
    fn listener_not_open(&self) -> Option<Condition> {
        let serving = self.envoys.serving().filter(|_| self.not_ready().is_none())?;
        let missing =
            serving.listeners().missing().filter(|_| serving.session().nacks().is_empty());
        let unreachable = serving.listeners().without_file.as_deref().map(without_file);
        let detail = missing.map(|name| not_open(name)).or(unreachable)?;
        Some(Condition::warning(Reason::MissingListener, detail))
    }

    fn leaf_expired(&self) -> Option<Condition> {
        let leaf = self.envoys.serving()?.leaf();
        let has_run_out = leaf.reading.is_some_and(|leaf| leaf.expires() <= self.cx.now);
        let fault = leaf.fault.max(has_run_out.then_some(ChainFault::Expired))?;
        let detail = match fault {
            ChainFault::Expired => {
                "Envoy's leaf certificate or its CA has expired, so no new connection in the mesh \
                 succeeds. Check Consul, its CA, and the token that registered the service."
            }
            ChainFault::NotYetValid => {
                "Envoy's leaf certificate or its CA is not valid yet, so new connections may fail. \
                 Compare this machine's clock with that of Consul's servers."
            }
            ChainFault::Untrusted => {
                "Envoy's leaf certificate does not verify against the mesh's roots, so new connections \
                 may fail. Check Consul's CA."
            }
            ChainFault::OutsideMesh => {
                "A certificate that Consul has given to Envoy for clients or servers outside the \
                 mesh is out of date. Renew it in Consul's configuration."
            }
        };
        let condition =
            if fault == ChainFault::Expired { Condition::critical } else { Condition::warning };
        Some(condition(Reason::LeafExpired, detail))
    }
}

fn not_open(listener: &str) -> String {
    let remedy = "Find out why its routes or its secrets do not arrive";
    format!("Envoy has not opened the listener {}. {remedy}.", one_line(listener))
}

fn without_file(listener: &str) -> String {
    let remedy = "Only a restart of the keeper creates it again";
    format!("The socket file of the listener {} is gone. {remedy}.", one_line(listener))
}
