//! `/stats/prometheus`: the keeper's, Envoy's and the application's metrics as one page.
//!
//! Nothing of the scraper's request is passed on, and no token is sent.

use std::rc::Rc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http_body_util::channel::{Channel, Sender};
use hyper::header::CONTENT_TYPE;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::exposition::{CLASSIC_TEXT, classic};
use super::server::{self, Response};
use crate::model::address::{Address, MetricsUrl};
use crate::model::tls::{Tls, Trust};
use crate::net::http::Call;

/// How long a source may take to begin, and how long all may take. Prometheus waits 10 s.
const HEAD_TIMEOUT: Duration = Duration::from_secs(4);
const BODY_TIMEOUT: Duration = Duration::from_secs(8);
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_LINE: usize = 64 * 1024;

/// Merges metrics, one scrape at a time: each costs Envoy's main thread some work.
pub struct Merger {
    app: Option<MetricsUrl>,
    turn: Mutex<()>,
}

impl Merger {
    pub fn new(app: Option<MetricsUrl>) -> Rc<Self> {
        Rc::new(Self { app, turn: Mutex::default() })
    }

    /// `own` is the keeper's OpenMetrics, and `admin` Envoy's admin address if there is an Envoy.
    pub fn scrape(self: Rc<Self>, own: String, admin: Option<Address>) -> Response {
        let (page, body) = Channel::new(1);
        tokio::task::spawn_local(async move {
            timeout(SCRAPE_TIMEOUT, self.write(page, own, admin)).await
        });
        server::streamed(CLASSIC_TEXT, body)
    }

    async fn write(
        &self,
        mut page: Sender<Bytes>,
        own: String,
        admin: Option<Address>,
    ) -> Option<()> {
        let _turn = self.turn.lock().await;
        page.send_data(classic(&own).into()).await.ok()?;
        // Both are asked at once. Whichever answers first is passed on first, and whole.
        let page = Mutex::new(page);
        let envoy = async {
            let address = admin?.reachable();
            pass_on(Call::get(&address, &["stats", "prometheus"], BODY_TIMEOUT), &page).await
        };
        let app = async {
            let MetricsUrl { address, is_https, path, query } = self.app.as_ref()?;
            let tls = is_https.then(|| Tls {
                trust: Trust::System,
                name: Some(address.host().into()),
                identity: None,
            });
            let path: Vec<&str> = path.iter().map(String::as_str).collect();
            let query = query.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
            pass_on(
                Call { tls: tls.as_ref(), query, ..Call::get(address, &path, BODY_TIMEOUT) },
                &page,
            )
            .await
        };
        let (envoy, app) = tokio::join!(envoy, app);
        let mut text =
            "# HELP envoy_keeper_scrape_up 1 if this source's metrics are on the page in full\n\
                        # TYPE envoy_keeper_scrape_up gauge\n"
                .to_owned();
        for (source, outcome) in
            [("envoy", envoy)].into_iter().chain(self.app.as_ref().map(|_| ("app", app)))
        {
            text += &format!(
                "envoy_keeper_scrape_up{{source=\"{source}\"}} {}\n",
                u8::from(outcome.is_some())
            );
        }
        page.into_inner().send_data(text.into()).await.ok()
    }
}

/// Streams a source in whole lines, so that one which breaks off spoils no other.
async fn pass_on(call: Call<'_>, page: &Mutex<Sender<Bytes>>) -> Option<()> {
    let mut response = timeout(HEAD_TIMEOUT, call.open()).await.ok()?.ok()?;
    let kind = response.headers().get(CONTENT_TYPE).map(|kind| kind.as_bytes());
    let is_text = kind.is_none_or(|kind| kind.starts_with(b"text/plain"));
    (response.status().is_success() && is_text).then_some(())?;
    let mut page = page.lock().await;
    let mut unsent = BytesMut::new();
    while let Some(chunk) = response.chunk().await.ok()? {
        unsent.extend_from_slice(&chunk);
        let whole = unsent.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        page.send_data(unsent.split_to(whole).freeze()).await.ok()?;
        (unsent.len() <= MAX_LINE).then_some(())?;
    }
    unsent.extend_from_slice(b"\n");
    page.send_data(unsent.freeze()).await.ok()
}
