//! `/events`, and what a user may see of the bus.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hashlink::LruCache;
use hyper::StatusCode;
use hyper::header::CACHE_CONTROL;
use tokio::time::{Interval, MissedTickBehavior, interval};
use tracing::warn;

use super::Slot;
use super::exchange::Exchange;
use super::formats::Output;
use super::reply::{ApiError, Body, Outcome, response, set};
use crate::access::Principal;
use crate::events::Listener;
use crate::model::Jid;
use crate::model::pack::{Map, Verbatim};
use crate::model::text::sanitize;
use crate::net::byte_pool::STEP_BYTES;
use crate::util::metrics::LIMIT_HITS;
use crate::wire::event::Event;

/// How soon a quiet stream notices that its token has ended.
const TOKEN_CHECKS: Duration = Duration::from_secs(1);
/// For the others, the job cache says whose they are.
const JOBS_REMEMBERED: usize = 1024;

/// One user's view of the bus.
pub struct Watch {
    exchange: Arc<Exchange>,
    token: String,
    principal: Arc<Principal>,
    events: Listener,
    checks: Interval,
    own_jobs: LruCache<Jid, bool>,
    _place: Slot,
}

impl Exchange {
    pub fn stream_events(self: &Arc<Self>) -> Outcome {
        if ["token", "salt_token"].iter().any(|name| self.query(name).is_some()) {
            return Err(ApiError::bad("a token in the query would end up in logs; send X-Auth-Token or the cookie"));
        }
        let (mut watch, (pieces, body)) = (Watch::open(self, self.token())?, Body::in_pieces());
        tokio::spawn(async move {
            // A client that does not read is closed by its connection.
            pieces.send("retry: 400\n".into()).await.ok()?;
            loop {
                let event = tokio::select! {
                    event = watch.next() => event?,
                    () = pieces.closed() => return Some(()),
                };
                let Some(json) = watch.show(&event).await else { continue };
                let start = format!("tag: {}\ndata: ", sanitize(&String::from_utf8_lossy(event.tag())));
                drop(event);
                for piece in in_pieces(&start, &json, "\n\n") {
                    pieces.send(piece).await.ok()?;
                }
            }
        });
        let mut response = response(StatusCode::OK, "text/event-stream", body);
        set(&mut response, CACHE_CONTROL, "no-cache");
        Ok(response)
    }
}

impl Watch {
    pub fn open(exchange: &Arc<Exchange>, token: Option<&str>) -> Outcome<Watch> {
        let principal = exchange.redeem(token)?;
        let mut checks = interval(TOKEN_CHECKS);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Ok(Watch {
            _place: exchange.api().streams.take()?,
            exchange: exchange.clone(),
            token: token.unwrap_or_default().into(),
            principal,
            events: exchange.master().events.listen(),
            checks,
            own_jobs: LruCache::new(JOBS_REMEMBERED),
        })
    }

    /// `None` once the token has ended or the reader is too far behind. Safe to cancel.
    pub async fn next(&mut self) -> Option<Arc<Event>> {
        loop {
            let event = tokio::select! {
                event = self.events.next() => Some(event),
                _ = self.checks.tick() => None,
            };
            self.exchange.redeem(Some(&self.token)).ok()?;
            match event {
                Some(Some(event)) => return Some(event),
                Some(None) => {
                    let cause = self.events.cause();
                    if let Some(limit) = cause.limit() {
                        LIMIT_HITS.count(limit);
                    }
                    warn!("Closed the event stream of {}: {cause}", self.exchange.connection.peer);
                    return None;
                }
                None => {}
            }
        }
    }

    /// The event that [`Watch::next`] has just given, as JSON, if the user may see it.
    pub async fn show(&mut self, event: &Event) -> Option<Bytes> {
        let tag = String::from_utf8_lossy(event.tag());
        let sees_all = self.exchange.master().access.sees_all_jobs(&self.principal);
        (sees_all || self.is_of_own_job(&tag, event).await?).then_some(())?;
        let write = async {
            let data = event.packed_data().ok_or_else(|| ApiError::bad("its data is not msgpack"))?;
            let document = Map::new().with("tag", &*tag).with("data", Verbatim(data.raw()));
            self.exchange.write(Output::Json, document.finish()).await.map(Bytes::from)
        };
        let json = match event.body().len() {
            ..=STEP_BYTES => write.await,
            bytes => self.exchange.api().event_texts.get(self.events.place() - 1, bytes, write).await,
        };
        json.inspect_err(|failure| warn!("An event stream of the API lacks an event: {}", failure.reason)).ok()
    }

    /// Only the master's own record says whose a job is: a return holds what its minion claims.
    async fn is_of_own_job(&mut self, tag: &str, event: &Event) -> Option<bool> {
        let ("job" | "run" | "wheel", rest) = tag.strip_prefix("salt/")?.split_once('/')? else { return None };
        let (jid, stage) = rest.split_once('/')?;
        let jid = Jid::new(jid).ok()?;
        let is_own = match self.own_jobs.get(&jid) {
            _ if stage == "new" || stage == "ret" => event.data().ok()?.str("user") == Some(&self.principal.name),
            Some(is_own) => return Some(*is_own),
            None => {
                let jid = jid.clone();
                let name = self.principal.name.clone();
                self.exchange.in_lane(0, move |master, _| Ok(master.access.is_job_of(&jid, &name))).await.ok()?
            }
        };
        self.own_jobs.insert(jid, is_own);
        Some(is_own)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.exchange.api().event_texts.clear();
    }
}

/// A long text goes out in short pieces of the shared copy, so that no connection's buffer gets a copy of it all.
pub fn in_pieces(start: &str, json: &Bytes, end: &'static str) -> Vec<Bytes> {
    if json.len() <= STEP_BYTES {
        return vec![[start.as_bytes(), json, end.as_bytes()].concat().into()];
    }
    let mut pieces = vec![Bytes::copy_from_slice(start.as_bytes())];
    pieces.extend(json.chunks(STEP_BYTES).map(|piece| json.slice_ref(piece)));
    pieces.push(end.into());
    pieces.retain(|piece| !piece.is_empty());
    pieces
}
