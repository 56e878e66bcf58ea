//! Counts the clients that a drain or a stop has to wait for.
//!
//! Envoy's descriptors show its clients exactly. Where the descriptors cannot be read, the kernel's
//! tables give an upper bound, which Envoy's own report narrows.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::{Arc, Mutex};

use super::admin::{Admin, HostLine, Listener};
use super::connections::{Connections, is_unreadable};
use crate::model::address::Address;
use crate::model::bootstrap::address;
use crate::model::bootstrap::render::{OWN_LISTENERS, OWN_STATS};
use crate::model::saved::NotedListeners;
use crate::sys::procfs::read_proc;
use crate::sys::sync::locked;

/// The clients of one Envoy.
pub struct Clients {
    connections: Arc<Mutex<Connections>>,
    /// The names of the listeners whose sockets are in `noted`.
    noted_names: RefCell<Option<Vec<String>>>,
    noted: RefCell<Arc<NotedListeners>>,
    /// The fewest connections that Envoy has had to its own listeners since it was replaced. A
    /// connection that it opens later goes to its child.
    own_since_handover: Cell<usize>,
}

impl Clients {
    pub fn new(pid: u32, admin: Address, noted: Arc<NotedListeners>) -> Self {
        Self {
            connections: Arc::new(Connections::new(pid, admin, (*noted).clone()).into()),
            noted_names: RefCell::default(),
            noted: noted.into(),
            own_since_handover: Cell::new(usize::MAX),
        }
    }

    pub fn noted(&self) -> Arc<NotedListeners> {
        self.noted.borrow().clone()
    }

    /// Notes the listeners' sockets while they exist, since a listener that is removed later keeps
    /// its connections. `listed` is `None` if Envoy could not be asked.
    pub async fn note_listeners(&self, listed: Option<&[Listener]>) {
        let others = listed
            .map(|all| all.iter().filter(|listener| !OWN_LISTENERS.contains(&&*listener.name)));
        let names = others.clone().map(|all| all.map(|listener| listener.name.clone()).collect());
        if names.is_some() && *self.noted_names.borrow() == names {
            return;
        }
        let addresses =
            others.into_iter().flatten().filter_map(|listener| address(&listener.local_address));
        let addresses = addresses.collect();
        if let Some(Ok(noted)) = self.ask(move |sockets| sockets.note_listeners(addresses)).await {
            self.noted_names.replace(names);
            self.noted.replace(noted.into());
        }
    }

    pub async fn note_child(&self, child: u32) {
        self.ask(move |sockets| sockets.note_child(child)).await;
    }

    /// Whether Envoy has closed its listeners. The result is `None` if its descriptors do not tell.
    pub async fn has_stopped_listening(&self) -> Option<bool> {
        self.ask(Connections::has_stopped_listening).await?.ok()
    }

    pub async fn count(&self, admin: &Admin, is_replaced: bool, is_stuck: bool) -> Option<usize> {
        match self.ask(move |sockets| sockets.count(is_stuck)).await? {
            Err(error) if is_unreadable(&error) => self.estimate(admin, is_replaced).await,
            count => count.ok(),
        }
    }

    async fn estimate(&self, admin: &Admin, is_replaced: bool) -> Option<usize> {
        // Without the listeners' addresses, every connection would go unseen.
        if self.noted_names.borrow().is_none() && self.noted().addresses.is_empty() {
            return None;
        }
        let mut count = self.ask(move |sockets| sockets.count_at_most(is_replaced)).await?.ok()?;
        if count > 0 {
            count = count.min(self.by_statistics(admin).await.unwrap_or(count));
        }
        if count > 0 {
            count =
                count.saturating_sub(self.to_own_listeners(admin, is_replaced).await.unwrap_or(0));
        }
        Some(count)
    }

    /// Counts Envoy's connections by its gauges, unless the gauge of some listener is switched off.
    async fn by_statistics(&self, admin: &Admin) -> Option<usize> {
        let mut gauges = admin.connection_gauges().await.ok()?;
        gauges.retain(|(name, _)| {
            !name.starts_with("admin") && !name.contains(".worker_") && name != OWN_STATS
        });
        let is_whole = gauges.len() >= self.noted_names.borrow().as_ref()?.len();
        is_whole.then(|| gauges.iter().map(|(_, count)| count).sum())
    }

    /// Counts the connections that Envoy has to its own listeners.
    async fn to_own_listeners(&self, admin: &Admin, is_replaced: bool) -> Option<usize> {
        let mut open = Vec::new();
        let each = |host: HostLine| {
            let count = host.value.parse::<usize>().ok().filter(|count| *count > 0);
            open.extend(count.map(|count| (host.address.to_owned(), count)));
        };
        admin.hosts(&["cx_active"], each).await.ok()?;
        let sum = move |sockets: &mut Connections| {
            Ok(open.iter().filter(|(to, _)| sockets.listens_on(to)).map(|(_, count)| count).sum())
        };
        let own: usize = self.ask(sum).await?.ok()?;
        let own = own.min(self.own_since_handover.get());
        if is_replaced {
            self.own_since_handover.set(own);
        }
        Some(own)
    }

    /// Runs `ask` off the loop's thread. The result is `None` if `/proc` takes too long.
    async fn ask<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&mut Connections) -> io::Result<T> + Send + 'static,
    ) -> Option<io::Result<T>> {
        let connections = self.connections.clone();
        read_proc(move || Ok(ask(&mut locked(&connections)))).await
    }
}
