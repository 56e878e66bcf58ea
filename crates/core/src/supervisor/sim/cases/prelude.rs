//! The names that the cases share.

pub use crate::bootstrap::BootstrapError;
pub use crate::bootstrap::LoadedBootstrap;
use crate::consul::RegistrationOp;
pub use crate::envoy::Configuration;
pub use crate::envoy::EnvoyCommand;
pub use crate::envoy::EnvoyEvent;
pub use crate::grpc::Code;
pub use crate::health::HealthStatus::Critical;
pub use crate::health::HealthStatus::Warning;
pub use crate::health::Reason;
pub use crate::ids::EnvoyId;
pub use crate::ids::Rank;
pub use crate::proxy::Gateway;
pub use crate::source::SourceKind;
pub use crate::source::TokenFileError;
pub use crate::status::RotationMode;
pub use crate::supervisor::action::Action;
pub use crate::supervisor::action::Cleanup;
pub use crate::supervisor::action::ConsulRequest;
pub use crate::supervisor::event::Event;
pub use crate::supervisor::settings::BootstrapKind;
pub use crate::supervisor::settings::Reregister;
pub use crate::supervisor::settings::Rotation;
pub use crate::supervisor::sim::consul::Xds;
pub use crate::supervisor::sim::fixtures::*;
pub use crate::supervisor::sim::process::Threads;
pub use crate::supervisor::sim::world::Kind;
pub use crate::supervisor::sim::world::NOTHING;
pub use crate::supervisor::sim::world::World;
pub use crate::xds::TypeUrl;

/// The [`Kind`] of the actions that match a pattern.
macro_rules! kind {
    ($pattern:pat) => {
        |action| matches!(action, $pattern)
    };
}
pub(super) use kind;

pub const CONNECT: Kind = kind!(Action::ConnectStream { .. });
pub const REPLAY: Kind = kind!(Action::ReplayStream(_));
pub const PROBE: Kind = kind!(Action::ProbeToken { .. });
pub const FETCH: Kind = kind!(Action::FetchBootstrap { .. });
pub const CANCEL: Kind = kind!(Action::Cancel(_));
pub const VALIDATE: Kind = kind!(Action::Validate { .. });
pub const SPAWN: Kind = kind!(Action::Spawn(_));
pub const COMPARE: Kind = kind!(Action::Compare { .. });
pub const HANDOVER: Kind = kind!(Action::AllowHandover(_));
pub const KILL: Kind = kind!(Action::Envoy(_, EnvoyCommand::Kill));
pub const TERMINATE: Kind = kind!(Action::Envoy(_, EnvoyCommand::Terminate));
pub const READ_LEAF: Kind = kind!(Action::Envoy(_, EnvoyCommand::ReadLeaf));
pub const READ_STATISTICS: Kind = kind!(Action::Envoy(_, EnvoyCommand::ReadStatistics));
pub const LOG_IN: Kind = kind!(Action::Consul(_, ConsulRequest::LogIn));
pub const LOG_OUT: Kind = kind!(Action::Consul(_, ConsulRequest::LogOut(_)));
pub const ASK_AGENT: Kind = kind!(Action::Consul(_, ConsulRequest::AskAgent { .. }));
pub const REGISTRATION: Kind = kind!(Action::Consul(_, ConsulRequest::Registration { .. }));
pub const MARK: Kind = |action| op(action) == Some(RegistrationOp::RequestResync);
pub const POLL_MARK: Kind = |action| op(action) == Some(RegistrationOp::PollResync);
pub const TAKE_OVER: Kind = |action| matches!(op(action), Some(RegistrationOp::TakeOver { .. }));
pub const EXIT: Kind = kind!(Action::Exit(..));

pub const PUBLIC: &str = "public_listener:0.0.0.0:21000";
pub const OUTAGE: Xds = Xds::Fails(Code::UNAVAILABLE);

/// What `action` does about the registration, if anything.
pub fn op(action: &Action) -> Option<RegistrationOp> {
    match action {
        Action::Consul(_, ConsulRequest::Registration { op, .. }) => Some(*op),
        _ => None,
    }
}

/// A healthy keeper whose tokens move in place, so that its first Envoy stays.
pub fn in_place() -> World {
    World::healthy_with(|settings| settings.rotation = Rotation::InPlace)
}

/// A healthy keeper that hot-restarts for each token, whatever that costs.
pub fn hot_restarting() -> World {
    World::healthy_with(|settings| settings.rotation = Rotation::HotRestart)
}

/// A keeper that has only just started, and whose one source is its own login.
pub fn logging_in() -> World {
    World::new(settings(&[SourceKind::Login]), 1, &[], Vec::new())
}

/// A keeper that has run for 3 s on this bootstrap, and on the token `a` from a file.
pub fn running_on(bootstrap: LoadedBootstrap) -> World {
    let first = vec![write(0, "a"), Event::BootstrapRead(Ok(bootstrap))];
    let mut world = World::new(settings(&[SourceKind::TokenFile]), 1, &["a", "b"], first);
    world.run(secs(3));
    world
}

/// Tells the keeper what Consul has given to the Envoy with this number.
pub fn configure(world: &mut World, number: u64, configuration: Configuration) {
    world.send(Event::Envoy(EnvoyId(number), EnvoyEvent::Configured(configuration)));
}

/// A configuration that has these listeners, each in this version.
pub fn with_listeners(names: &[&str], version: &str) -> Configuration {
    let listeners = names.iter().map(|name| (name.to_string(), Some(version.into())));
    Configuration { listeners: Some(listeners.collect()), ..Configuration::default() }
}

/// Stops the keeper, and returns what it clears up in Consul.
pub fn stop(world: &mut World) -> Cleanup {
    world.send(Event::Stop);
    world.run(secs(5));
    match world.last(EXIT) {
        Action::Exit(_, cleanup) => cleanup.clone(),
        _ => unreachable!(),
    }
}
