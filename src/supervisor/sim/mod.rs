//! The supervisor in a simulated world, on a virtual clock.

mod cases;
mod effects;
mod random;
mod rules;
mod world;

use std::time::Duration;

use self::world::{World, settings, token};
use super::event::Event;
use crate::model::health::HealthStatus::Passing;
use crate::model::health::Reason;
use crate::model::ids::Rank;
use crate::model::source::SourceKind::{Environment, TokenFile};

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn write(rank: usize, name: impl ToString) -> Event {
    Event::SourceRead(Rank(rank), Ok(vec![token(name)]))
}

/// Healthy on the file's token `a`. The environment holds `spare`, and `b` is valid too.
fn healthy() -> World {
    healthy_with(|_| {})
}

fn healthy_with(edit: impl FnOnce(&mut super::settings::Settings)) -> World {
    let mut settings = settings(&[TokenFile, Environment]);
    edit(&mut settings);
    let valid = ["a", "b", "spare"].map(token);
    let mut world = World::new(settings, 1, &valid, vec![write(0, "a"), write(1, "spare")]);
    world.run(secs(3));
    assert_eq!(world.verdict(), (Passing, Reason::Ok));
    world
}
