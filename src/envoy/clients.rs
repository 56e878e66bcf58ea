//! Counts the clients that a drain or a stop has to wait for.
//!
//! Envoy's descriptors show its clients exactly. Where the descriptors cannot be read, the kernel's
//! tables give an upper bound, which Envoy's own report narrows.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keeper_core::address::Address;
use keeper_core::bootstrap::address;
use keeper_core::bootstrap::render::{OWN_PREFIX, is_own_listener};
use keeper_core::envoy::ClientCount;
use keeper_core::saved::NotedListeners;
use keeper_host::blocking::ThreadPool;
use keeper_host::procfs::read_proc;
use keeper_host::sync::locked;
use tokio::time::{Instant, sleep};

use super::admin::{Admin, HostLine, Listener};
use super::connections::Connections;
use super::sockets::is_unreadable;

/// The clients of one Envoy.
pub struct Clients {
    pub(super) connections: Arc<Mutex<Connections>>,
    /// The listeners whose sockets are in `noted`.
    listed: RefCell<Option<BTreeMap<String, Address>>>,
    noted: RefCell<Arc<NotedListeners>>,
    /// The fewest connections that Envoy has had to its own listeners since it was replaced. A
    /// connection that it opens later goes to its child.
    own_since_handover: Cell<usize>,
}

impl Clients {
    pub fn new(pid: u32, admin: Address, noted: Arc<NotedListeners>) -> Self {
        Self {
            connections: Arc::new(Connections::new(pid, admin, (*noted).clone()).into()),
            listed: RefCell::default(),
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
        let listed: Option<BTreeMap<String, Address>> = listed.map(|all| {
            let others = all.iter().filter(|listener| !is_own_listener(&listener.name));
            others
                .filter_map(|one| Some((one.name.clone(), address(&one.local_address)?)))
                .collect()
        });
        if listed.is_some() && *self.listed.borrow() == listed {
            return;
        }
        let copy = listed.clone();
        if let Some(Ok(noted)) = self.ask(move |sockets| sockets.note_listeners(copy)).await {
            self.listed.replace(listed);
            self.noted.replace(noted.into());
        }
    }

    pub async fn note_child(&self, child: u32) {
        self.ask(move |sockets| sockets.note_child(child)).await;
    }

    /// Whether Envoy has closed every listener that it had.
    pub async fn has_stopped_listening(&self) -> bool {
        let closed = self.ask(Connections::closed_listeners).await.and_then(Result::ok);
        closed.is_some_and(|closed| !closed.is_empty() && closed.len() == self.noted().bound.len())
    }

    /// Whether a listener has been closed, as by a drain through the admin port.
    pub async fn has_closed_listener(&self) -> bool {
        matches!(self.ask(Connections::closed_listeners).await, Some(Ok(closed)) if !closed.is_empty())
    }

    /// A listener that nobody can reach, because the file of its unix socket is gone.
    pub async fn listener_without_file(&self) -> Option<String> {
        // The folder may be on a mount that hangs.
        static READERS: ThreadPool = ThreadPool::new(1);
        let noted = self.noted();
        let files = noted.bound.iter().filter_map(|(name, address)| match address {
            Address::Unix(path) if !path.to_string_lossy().starts_with('@') => {
                Some((name.clone(), path.clone()))
            }
            _ => None,
        });
        let files = Some(Vec::from_iter(files)).filter(|files| !files.is_empty())?;
        let find = move || {
            files.into_iter().find(|(_, path)| match path.metadata() {
                Ok(file) => !file.file_type().is_socket(),
                Err(error) => error.kind() == io::ErrorKind::NotFound,
            })
        };
        READERS.run(Duration::from_secs(1), find).await.ok()?.map(|(name, _)| name)
    }

    /// Waits for the clients that Envoy has now to leave, and counts those that stay until `deadline`.
    pub async fn count_lasting(&self, deadline: Instant) -> Option<usize> {
        let began = Instant::now();
        let mut open = self.ask(Connections::client_sockets).await?.ok()?;
        while !open.is_empty() && Instant::now() < deadline {
            sleep(began.elapsed() / 8).await;
            open = self.ask(move |sockets| sockets.still_open(&open)).await?.ok()?;
        }
        Some(open.len())
    }

    pub async fn count(
        &self,
        admin: &Admin,
        is_replaced: bool,
        is_stuck: bool,
    ) -> Option<ClientCount> {
        match self.ask(move |sockets| sockets.count(is_stuck)).await? {
            Err(error) if is_unreadable(&error) => Some(ClientCount {
                total: self.estimate(admin, is_replaced).await?,
                listeners: None,
            }),
            count => count.ok(),
        }
    }

    async fn estimate(&self, admin: &Admin, is_replaced: bool) -> Option<usize> {
        // Without the listeners' addresses, every connection would go unseen.
        if self.listed.borrow().is_none() && self.noted().addresses.is_empty() {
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
        let mut gauges = Vec::new();
        let each = |name: &str, count| {
            let listener = name.trim_start_matches("listener.");
            let is_other = listener.starts_with("admin") || listener.starts_with(OWN_PREFIX);
            gauges.extend((!is_other && !listener.contains(".worker_")).then_some(count as usize));
        };
        admin
            .statistics("type=Gauges&filter=%5Elistener.*downstream_cx_active", each)
            .await
            .ok()?;
        let is_whole = gauges.len() >= self.listed.borrow().as_ref()?.len();
        is_whole.then(|| gauges.iter().sum())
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
