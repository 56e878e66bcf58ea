//! The supervisor in a simulated world, on a virtual clock.
//!
//! `world.rs` passes events to the supervisor, and `rules.rs` judges every step. The tests are in
//! `cases/`, `days.rs` and `random.rs`.

mod cases;
mod clock;
mod consul;
mod days;
mod effects;
mod fixtures;
mod observe;
mod process;
mod random;
mod record;
mod restore;
mod rules;
mod streams;
mod world;
