//! Keeps the node's last conditions, so that `/health`, the metrics and the log agree.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use keeper_core::policy::LOOK_OUT_OF_DATE;
use tokio::sync::Mutex;

use crate::health::{self, Condition, Reason};
use crate::inventory::Inventory;
use crate::keepers::Keeper;
use crate::observer::Observer;

pub struct Monitor {
    pub observer: Mutex<Observer>,
    last: RefCell<(Instant, Vec<Condition>)>,
}

impl Monitor {
    pub fn new(mut observer: Observer) -> Self {
        observer.is_unattended = true;
        Self { observer: Mutex::new(observer), last: RefCell::new((Instant::now(), Vec::new())) }
    }

    pub async fn look(&self) -> Inventory {
        let mut inventory = self.observer.lock().await.look_at_registrations(&[]).await;
        self.finish(&mut inventory).await;
        inventory
    }

    /// Adds the proxies to a look at the registrations, and keeps the conditions. The observer is
    /// free while the keepers are asked, so that a silent one holds up no mark.
    pub async fn finish(&self, inventory: &mut Inventory) {
        let sockets = self.observer.lock().await.find_proxies(inventory).await;
        inventory.add_keepers(Keeper::ask_all(sockets).await);
        self.last.replace((Instant::now(), health::conditions(inventory)));
    }

    pub fn age(&self) -> Duration {
        self.last.borrow().0.elapsed()
    }

    pub fn conditions(&self) -> Vec<Condition> {
        let mut conditions = self.last.borrow().1.clone();
        if conditions.is_empty() && self.age() > LOOK_OUT_OF_DATE {
            let detail = "the last look at the node is minutes old; restart envoy-keeper-node";
            conditions.push(Reason::Unknown.with(detail));
        }
        conditions
    }
}
