//! `node metrics`: the node's own metrics and every keeper's, labelled by allocation and task.

use std::rc::Rc;

use hyper::{StatusCode, Uri};
use tokio::sync::Mutex;

use super::token::CommandToken;
use crate::commands::say;
use crate::config::listen::Listen;
use crate::http::exposition::{CLASSIC_TEXT, Family, SCRAPE_UP, page, relabel};
use crate::http::server::{self, Listener};
use crate::model::env::Env;
use crate::model::exit;
use crate::model::json::label;
use crate::node::inventory::{Inventory, Subject, TokenKind};
use crate::node::observer::Observer;
use crate::node::socket::{KeeperSocket, SocketError, ask_all};
use crate::runtime::host::bind;

const REGISTRATIONS: &str = "envoy_keeper_node_registrations";

pub async fn metrics(
    mut observer: Observer,
    source: CommandToken,
    listen: Option<&str>,
    env: &Env,
) -> u8 {
    let (inventory, sockets) = look(&mut observer, &source).await;
    inventory.problems.iter().for_each(|problem| eprintln!("{}", problem.detail));
    let Some(listen) = listen else {
        say(gather(inventory, sockets).await.trim_end());
        return 0;
    };
    drop((inventory, sockets));
    let Some(listener) = listen_on(listen, env) else { return exit::CONFIG };
    serve(listener, Rc::new(Mutex::new(observer)), source).await;
    0
}

/// Binds `address`, and prints the cause if that fails.
pub fn listen_on(address: &str, env: &Env) -> Option<Listener> {
    let listen = Listen::parse("--listen", Some(address), env).map_err(anyhow::Error::from);
    let listener = listen.and_then(|listen| Ok(Listener::tcp(bind(&listen)?)?));
    listener.map_err(|error| eprintln!("{error}")).ok()
}

pub async fn serve(listener: Listener, observer: Rc<Mutex<Observer>>, source: CommandToken) {
    let one_at_a_time = Mutex::new(());
    let respond = async move |uri: &Uri| {
        if uri.path() != "/metrics" {
            return server::text(StatusCode::NOT_FOUND, "try /metrics\n");
        }
        let _turn = one_at_a_time.lock().await;
        let (inventory, sockets) = look(&mut *observer.lock().await, &source).await;
        server::response(StatusCode::OK, CLASSIC_TEXT, gather(inventory, sockets).await)
    };
    server::serve(listener, respond).await;
}

async fn look(observer: &mut Observer, source: &CommandToken) -> (Inventory, Vec<KeeperSocket>) {
    let token = source.unattended_token(observer);
    let mut inventory = observer.look_at_registrations(token.as_ref(), &[]).await;
    let sockets = observer.sockets(&mut inventory);
    (inventory, sockets)
}

/// The node's own series. Counts that could not be taken are absent, and never zero.
fn registrations(inventory: &Inventory) -> Vec<Family> {
    let is_complete =
        inventory.problems.iter().all(|problem| problem.subject == Subject::Allocations);
    let up = Family::gauge(SCRAPE_UP, &[("source", "consul")], u8::from(is_complete));
    let services = inventory.services_by_token();
    let configured = inventory.dead_in_configuration().len();
    let count = |wanted: TokenKind| {
        let count = services.iter().filter(|(_, kind, _)| *kind == wanted).count();
        let count = count + if wanted == TokenKind::Dead { configured } else { 0 };
        Family::gauge(REGISTRATIONS, &[("token", &label(wanted))], count)
    };
    let counts = TokenKind::ALL.map(count);
    let counts = inventory.consul_data_dir.is_some().then_some(counts);
    counts.into_iter().flatten().chain([up]).collect()
}

async fn gather(inventory: Inventory, sockets: Vec<KeeperSocket>) -> String {
    let mut families = registrations(&inventory);
    drop(inventory);
    for (place, answer) in ask_all(sockets, "/metrics").await {
        let allocation = ("allocation", place.allocation.as_deref().unwrap_or_default());
        let task = ("task", place.task.as_str());
        let samples = match answer {
            Err(SocketError::Closed) => continue,
            answer => answer.ok().and_then(|answer| {
                let text = str::from_utf8(&answer.body).ok()?;
                relabel(text, &[allocation, task], &[SCRAPE_UP, REGISTRATIONS])
            }),
        };
        let labels = [allocation, task, ("source", "keeper")];
        families.push(Family::gauge(SCRAPE_UP, &labels, u8::from(samples.is_some())));
        families.extend(samples.into_iter().flatten());
    }
    page(families)
}
