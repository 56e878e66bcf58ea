//! `/stats/prometheus`: the keeper's, Envoy's and the application's metrics as one page.
//!
//! Nothing of the scraper's request is passed on, and no token is sent. Scrapes share nothing, so
//! each source and each scraper fails alone.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use http_body_util::channel::{Channel, Sender};
use hyper::header::CONTENT_TYPE;
use keeper_core::address::Address;
use keeper_core::policy::SCRAPE_TIMEOUT;
use keeper_core::tls::{Tls, Trust};
use keeper_host::config::address::MetricsUrl;
use keeper_host::http::client::Call;
use keeper_host::http::exposition::{self, CLASSIC_TEXT, Family, SCRAPE_UP, classic};
use keeper_host::http::server::{self, Response};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::timeout;

/// These limits say when a source must have begun, and when each must have ended. Prometheus waits 10 s.
const HEAD_TIMEOUT: Duration = Duration::from_secs(4);
const ENVOY_TIMEOUT: Duration = Duration::from_secs(7);
const APP_TIMEOUT: Duration = Duration::from_secs(9);
/// Only a write shows that a scraper has left, so one that waits gets an empty line this often.
const EMPTY_LINE_INTERVAL: Duration = Duration::from_millis(250);
const MAX_SCRAPES: usize = 8;
const MAX_LINE: usize = 64 * 1024;

/// Merges metrics, for a few scrapers at a time.
pub struct Merger {
    app: Option<MetricsUrl>,
    /// The scrapes under way, oldest first.
    scrapes: RefCell<VecDeque<AbortHandle>>,
}

/// The answer to one scrape. A page that is dropped unfinished ends in an error, so that it cannot
/// pass for a whole one.
struct Page(Option<Sender<Bytes, io::Error>>);

impl Merger {
    pub fn new(app: Option<MetricsUrl>) -> Rc<Self> {
        Rc::new(Self { app, scrapes: RefCell::default() })
    }

    /// Starts a scrape. `own` is the keeper's OpenMetrics, and `admin` Envoy's admin address if there is an Envoy.
    pub fn scrape(self: Rc<Self>, own: String, admin: Option<Address>) -> Response {
        let (sender, body) = Channel::new(1);
        let merger = self.clone();
        let page = Page(Some(sender));
        let mut task = JoinSet::new();
        let mut scrapes = self.scrapes.borrow_mut();
        scrapes.retain(|scrape| !scrape.is_finished());
        if scrapes.len() == MAX_SCRAPES {
            scrapes.pop_front().iter().for_each(AbortHandle::abort);
        }
        scrapes.push_back(task.spawn_local(async move {
            timeout(SCRAPE_TIMEOUT, merger.write(page, own, admin)).await
        }));
        // The body owns the task, so the scrape ends with its connection.
        let body = body.map_frame(move |frame| {
            let _ = &task;
            frame
        });
        server::streamed(CLASSIC_TEXT, body)
    }

    async fn write(&self, mut page: Page, own: String, admin: Option<Address>) -> Option<()> {
        page.send(classic(&own)).await?;
        let envoy = async {
            open(Call::get(&admin?.reachable(), &["stats", "prometheus"], ENVOY_TIMEOUT)).await
        };
        let (envoy, app) = page.wait_for(async { tokio::join!(envoy, self.open_app()) }).await?;
        let mut sources = vec![("envoy", envoy)];
        sources.extend(self.app.is_some().then_some(("app", app)));
        let mut gauges = Vec::new();
        for (source, response) in sources {
            let is_whole = page.pass_on(response).await.is_some();
            let gauge = Family::gauge(SCRAPE_UP, &[("source", source)], u8::from(is_whole));
            gauges.push(gauge.with_help("1 if this source's metrics are on the page in full"));
        }
        page.send(exposition::page(gauges)).await?;
        page.0.take().map(drop)
    }

    async fn open_app(&self) -> Option<reqwest::Response> {
        let MetricsUrl { address, is_https, path, query } = self.app.as_ref()?;
        let tls = is_https.then(|| Tls::named(Trust::System, address.host()));
        let path: Vec<&str> = path.iter().map(String::as_str).collect();
        let query = query.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        open(Call { tls: tls.as_ref(), query, ..Call::get(address, &path, APP_TIMEOUT) }).await
    }
}

/// The answer of a source, if it begins in time and is in Prometheus's text.
async fn open(call: Call<'_>) -> Option<reqwest::Response> {
    let response = timeout(HEAD_TIMEOUT, call.open()).await.map_err(Into::into).flatten();
    let response = response
        .inspect_err(|error| tracing::debug!("no metrics from {}: {error}", call.address))
        .ok()?;
    let kind = response.headers().get(CONTENT_TYPE).map(|kind| kind.as_bytes());
    let is_text = kind.is_none_or(|kind| kind.starts_with(b"text/plain"));
    (response.status().is_success() && is_text).then_some(response)
}

impl Page {
    /// Returns `None` if the scraper has left.
    async fn send(&mut self, lines: impl Into<Bytes>) -> Option<()> {
        self.0.as_mut()?.send_data(lines.into()).await.ok()
    }

    async fn wait_for<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = std::pin::pin!(work);
        loop {
            match timeout(EMPTY_LINE_INTERVAL, &mut work).await {
                Ok(result) => return Some(result),
                Err(_) => self.send("\n").await?,
            }
        }
    }

    /// Streams a source in whole lines, so that one which breaks off spoils no other.
    async fn pass_on(&mut self, response: Option<reqwest::Response>) -> Option<()> {
        let mut response = response?;
        let mut unsent = BytesMut::new();
        while let Some(chunk) = self.wait_for(response.chunk()).await?.ok()? {
            unsent.extend_from_slice(&chunk);
            let whole = memchr::memrchr(b'\n', &unsent).map_or(0, |last| last + 1);
            self.send(unsent.split_to(whole)).await?;
            (unsent.len() <= MAX_LINE).then_some(())?;
        }
        unsent.extend_from_slice(b"\n");
        self.send(unsent).await
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        if let Some(sender) = self.0.take() {
            sender.abort(io::ErrorKind::Interrupted.into());
        }
    }
}
