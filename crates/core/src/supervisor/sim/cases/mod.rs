//! Single courses of events. Their expected values come from the manual in `docs/`.

mod auto;
mod bootstrap;
mod crashes;
mod handover;
mod holder;
mod leaf;
mod listeners;
mod liveness;
mod load;
mod login;
mod prelude;
mod registration;
mod replay;
mod restarts;
mod saved;
mod shutdown;
mod status;
mod streams;
mod tokens;
