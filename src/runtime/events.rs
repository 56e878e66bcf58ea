//! The way into the loop.

use keeper_core::supervisor::event::Event;
use tokio::sync::mpsc;

/// Sends events to the loop, from any task or thread.
///
/// The channel needs no bound of its own: the loop empties it before anything else on its thread
/// can add to it, and the threads beside it send one event for each signal or written file.
#[derive(Clone)]
pub struct Events(mpsc::UnboundedSender<Event>);

impl Events {
    pub fn channel() -> (Self, mpsc::UnboundedReceiver<Event>) {
        let (sender, inbox) = mpsc::unbounded_channel();
        (Self(sender), inbox)
    }

    pub fn send(&self, event: Event) {
        // Nobody listens once the keeper is on its way out.
        let _ = self.0.send(event);
    }
}
