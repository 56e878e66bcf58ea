//! Counts the clients that a drain or a stop has to wait for.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use keeper_core::address::Address;
use keeper_core::bootstrap::address;
use keeper_core::bootstrap::render::is_own_listener;
use keeper_core::envoy::ClientCount;
use keeper_core::saved::NotedListeners;
use keeper_host::blocking::ThreadPool;
use keeper_host::procfs::read_proc;
use keeper_host::sync::locked;
use tokio::time::{Instant, sleep};

use super::admin::Listener;
use super::connections::Connections;

/// The clients of one Envoy.
pub struct Clients {
    pub(super) connections: Arc<Mutex<Connections>>,
    /// The listeners whose sockets are in `noted`.
    listed: RefCell<Option<BTreeMap<String, Address>>>,
    noted: RefCell<Arc<NotedListeners>>,
}

impl Clients {
    pub fn new(pid: u32, admin: Address, noted: Arc<NotedListeners>) -> Self {
        Self {
            connections: Arc::new(Connections::new(pid, admin, (*noted).clone()).into()),
            listed: RefCell::default(),
            noted: noted.into(),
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
        if let Ok(noted) = self.ask(move |sockets| sockets.note_listeners(copy)).await {
            self.listed.replace(listed);
            self.noted.replace(noted.into());
        }
    }

    pub async fn note_child(&self, child: u32) {
        // Without them, a connection of the child's only counts as a client.
        let _ = self.ask(move |sockets| sockets.note_child(child)).await;
    }

    /// Whether Envoy has closed every listener that it had.
    pub async fn has_stopped_listening(&self) -> bool {
        let closed = self.ask(Connections::closed_listeners).await;
        closed.is_ok_and(|closed| !closed.is_empty() && closed.len() == self.noted().bound.len())
    }

    /// Where a listener has been closed, by an update or by a drain through the admin port.
    pub async fn closed_addresses(&self) -> Vec<Address> {
        self.ask(Connections::closed_addresses).await.unwrap_or_default()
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
        let mut open = self.ask(Connections::client_sockets).await.ok()?;
        while !open.is_empty() && Instant::now() < deadline {
            sleep(began.elapsed() / 8).await;
            open = self.ask(move |sockets| sockets.still_open(&open)).await.ok()?;
        }
        Some(open.len())
    }

    pub async fn count(&self, is_replaced: bool, is_stuck: bool) -> Option<ClientCount> {
        self.ask(move |sockets| sockets.count(is_replaced, is_stuck)).await.ok()
    }

    /// Runs `ask` off the loop's thread.
    async fn ask<T: Send + 'static>(
        &self,
        ask: impl FnOnce(&mut Connections) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let connections = self.connections.clone();
        read_proc("Envoy's sockets", move || ask(&mut locked(&connections))).await
    }
}
