//! Running a request's chunks: `/`, `/run`, and Salt's eight clients.
//!
//! In Salt 3007: `salt.netapi.NetapiClient.run`.

use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use tokio::time::timeout;
use tracing::warn;

use super::Slot;
use super::exchange::Exchange;
use super::lowstate::{Chunk, mappings};
use super::reply::{ApiError, Outcome};
use super::sessions::{Credentials, Login};
use crate::access::{Author, Principal};
use crate::automation::{runners, wheel};
use crate::config::api::{Client, Module};
use crate::document::{Builder, Document, Part};
use crate::events::stamp;
use crate::jobs::Published;
use crate::jobs::follow::{Gathered, return_in};
use crate::jobs::gather::no_response;
use crate::master::Master;
use crate::model::pack::Map;
use crate::model::{Dict, Fields, Jid, Packed};
use crate::util::metrics::LIMIT_HITS;

/// One for each chunk, but for a batch one for each minion.
#[derive(Default)]
pub struct Results {
    items: Vec<Document>,
    /// What they take of memory.
    bytes: usize,
}

impl Exchange {
    pub async fn run_in_session(self: &Arc<Self>, body: Bytes) -> Outcome {
        self.session()?;
        self.run_body(body, true).await
    }

    /// Only `rest_tornado` lets a session stand in for a chunk's credentials here.
    pub async fn run_with_credentials(self: &Arc<Self>, body: Bytes) -> Outcome {
        self.run_body(body, false).await
    }

    async fn run_body(self: &Arc<Self>, body: Bytes, in_session: bool) -> Outcome {
        let (results, place) = self.run_chunks(self.chunks(body, |_| ()).await?, in_session).await?;
        self.reply_in_full(StatusCode::OK, results.returned().finish(), place).await
    }

    /// All are checked for form before any runs. `adjust` sets what the route decides.
    pub async fn chunks(&self, body: Bytes, adjust: fn(&Dict<'_>)) -> Outcome<Vec<Chunk>> {
        let config = self.master().config.clone();
        self.read(body, move |arena, body, _| {
            let read = |given| {
                // YAML may name one mapping twice.
                let low = arena.empty_dict();
                low.update(given);
                adjust(low);
                Chunk::read(arena, low, &config)
            };
            mappings(body)?.into_iter().map(read).collect()
        })
        .await
    }

    /// As in Salt, they run in turn, end at the first that is refused, and go on if the caller leaves.
    pub(super) async fn run_chunks(self: &Arc<Self>, chunks: Vec<Chunk>, in_session: bool) -> Outcome<(Results, Slot)> {
        let mut known = None;
        if let Some(first) = chunks.first() {
            // Strangers get no place.
            self.identify(first, in_session, &mut known).await?;
        }
        let exchange = self.clone();
        let place = self.api().calls.take()?;
        let run = async move {
            let mut results = Results::default();
            for chunk in chunks {
                let limit = exchange.master().config.limits.runner_memory_bytes;
                if results.bytes > limit {
                    LIMIT_HITS.count("runner_memory_bytes");
                    return Err(ApiError::internal(format!(
                        "the results take over {limit} bytes (saltern: runner_memory_bytes)"
                    )));
                }
                let principal = exchange.identify(&chunk, in_session, &mut known).await?;
                exchange.run(chunk, principal, &mut results).await?;
            }
            Ok((results, place))
        };
        tokio::spawn(run).await.map_err(ApiError::internal)?
    }

    /// A token is checked before each use. `known` spares checking one password again and again.
    async fn identify(
        &self,
        chunk: &Chunk,
        in_session: bool,
        known: &mut Option<(Login, Arc<Principal>)>,
    ) -> Outcome<Arc<Principal>> {
        match &chunk.credentials {
            _ if in_session => self.session(),
            None => self.redeem(self.token().filter(|_| self.endpoint.module == Module::Tornado)),
            Some(Credentials::Token(token)) => self.redeem(str::from_utf8(token.expose()).ok()),
            Some(Credentials::Password(login)) => match known {
                Some((same, principal)) if same == login => Ok(principal.clone()),
                _ => Ok(known.insert((login.clone(), self.check_password(login).await?.into())).1.clone()),
            },
        }
    }

    async fn run(self: &Arc<Self>, mut chunk: Chunk, principal: Arc<Principal>, results: &mut Results) -> Outcome<()> {
        if !chunk.unused.is_empty() {
            warn!("The API's client {} has no use for these, which were sent: {}", chunk.client.name(), chunk.unused);
        }
        let client = chunk.client;
        let asked = std::mem::take(&mut chunk.load);
        let load = self.in_lane(asked.len(), move |master, _| authorize(master, &principal, client, &asked)).await?;
        match client {
            Client::LocalAsync => results.push(Document::of(match self.publish(load).await? {
                Some(job) => Map::new().with("jid", job.jid).with("minions", &job.minions[..]),
                None => Map::new(),
            })),
            Client::Local | Client::LocalSubset => {
                results.push(by_minion(&chunk, &self.follow(&chunk, &load).await?).map_err(ApiError::internal)?)
            }
            Client::LocalBatch => {
                one_by_one(&chunk, &self.follow(&chunk, &load).await?, results).map_err(ApiError::internal)?
            }
            Client::Runner | Client::RunnerAsync => results.push(self.call_runner(&chunk, load).await?),
            Client::Wheel | Client::WheelAsync => results.push(Document::of(self.call_wheel(&chunk, load).await?)),
        }
        Ok(())
    }

    async fn publish(&self, load: Vec<u8>) -> Outcome<Option<Published>> {
        let dispatcher = self.dispatcher().clone();
        let bytes = load.len();
        let work = move |_: &_| dispatcher.master().jobs.publish_packed(&load).map_err(ApiError::bad);
        self.dispatcher().lanes.publish().run(self.owner(), bytes, work).await?
    }

    async fn follow(&self, chunk: &Chunk, load: &[u8]) -> Outcome<Gathered> {
        // What stops a publication is the caller's fault or overload; all else is ours.
        let status = &parking_lot::Mutex::new(StatusCode::INTERNAL_SERVER_ERROR);
        let publish = |load| async move {
            self.publish(load).await.map_err(|failure| {
                *status.lock() = failure.status;
                failure.reason
            })
        };
        let following = self.master().jobs.follow(load, &chunk.plan, publish);
        following.await.map(Option::unwrap_or_default).map_err(|reason| ApiError::new(*status.lock(), reason))
    }

    async fn call_runner(&self, chunk: &Chunk, load: Vec<u8>) -> Outcome<Document> {
        let request = runners::read_request(&self.master().config, &fields(&load)?).map_err(ApiError::unavailable)?;
        drop(load);
        let jid = self.master().jobs.new_jid();
        let tag = runners::tag(&jid);
        let peer = self.connection.peer;
        let running = runners::launch(self.dispatcher().live.clone(), request, jid.clone(), self.owner());
        let running = tokio::spawn(async move {
            running.await.inspect_err(|refusal| warn!("Did not run a runner for {peer}: {refusal}"))
        });
        if chunk.client == Client::RunnerAsync {
            return Ok(Document::of(Map::new().with("tag", tag).with("jid", jid)));
        }
        let late =
            |_| ApiError::new(StatusCode::GATEWAY_TIMEOUT, format!("RunnerClient job '{jid}' timed out; it runs on"));
        let ending = timeout(chunk.plan.timeout, running).await.map_err(late)?;
        let ending = ending.map_err(ApiError::internal)?.map_err(ApiError::unavailable)?;
        if !chunk.full_return {
            return Ok(ending.result);
        }
        let data = ending.data(ending.result.clone()).with("_stamp", Document::of(stamp())).finish();
        Ok(Document::map([("data", data), ("tag", Document::of(format!("{tag}/ret")))]))
    }

    async fn call_wheel(self: &Arc<Self>, chunk: &Chunk, load: Vec<u8>) -> Outcome<Map> {
        let jid = self.master().jobs.new_jid();
        let exchange = self.clone();
        let tag = wheel::tag(&jid);
        let announcement = Map::new().with("tag", &tag).with("jid", &jid);
        let running = tokio::spawn(async move {
            let dispatcher = exchange.dispatcher().clone();
            let bytes = load.len();
            let work = move |arena: &_| {
                let call = wheel::Call::read(&fields(&load)?).map_err(ApiError::bad)?;
                Ok::<_, ApiError>(call.run(&dispatcher.master(), arena, &jid).reply())
            };
            let outcome = exchange.dispatcher().lanes.runner.run(exchange.owner(), bytes, work).await;
            outcome.inspect_err(|refusal| {
                warn!("Did not run a wheel function for {}: {refusal}", exchange.connection.peer)
            })
        });
        match chunk.client {
            Client::WheelAsync => Ok(announcement),
            _ => Ok(Map::new().with("tag", tag).with("data", running.await.map_err(ApiError::internal)???)),
        }
    }
}

/// The request to run, in the user's name.
fn authorize(master: &Master, principal: &Principal, client: Client, asked: &[u8]) -> Outcome<Vec<u8>> {
    let access = &master.access;
    let load = fields(asked)?;
    let function = load.str("fun").unwrap_or_default();
    let arg = load.get("arg").unwrap_or(Packed::EMPTY_ARRAY);
    let kwarg = load.get("kwarg").unwrap_or(Packed::EMPTY_MAP);
    match client {
        Client::Runner | Client::RunnerAsync => {
            runners::authorize(master, principal, function, arg, kwarg)?;
            runners::read_request(&master.config, &load).map_err(ApiError::bad)?;
            return Ok(runners::in_name_of(&load, &["wait"], &principal.name, &Author::of_login(principal)).finish());
        }
        Client::Wheel | Client::WheelAsync => {
            let call = wheel::Call::read(&load);
            let (arg, kwarg) = call.as_ref().map_or((arg, kwarg), wheel::Call::arguments);
            access.authorize_wheel(principal, function, arg, kwarg)?;
            call.map_err(ApiError::bad)?;
        }
        _ => return Ok(access.authorize_job(principal, &load)?),
    }
    Ok(Map::copy_of(&load, &[]).with("user", &principal.name).finish())
}

fn by_minion(chunk: &Chunk, gathered: &Gathered) -> Result<Document, String> {
    let sentence = no_response(gathered.jid.as_ref().map_or("", Jid::as_str));
    let silence = match chunk.full_return {
        true => Document::of(Map::new().with("out", "no_return").with("ret", sentence).with("retcode", 1_i64)),
        false => Document::of(sentence),
    };
    let mut all = Vec::new();
    for (id, answer) in &gathered.answers {
        let result = match answer {
            Some(event) if chunk.full_return => event.then(in_full)?,
            Some(event) => return_in(event)?,
            None if chunk.names_silence => silence.clone(),
            None => Document::of(false),
        };
        all.push((id, result));
    }
    let missing = gathered.missing.iter().filter(|id| !gathered.answers.contains_key(*id));
    Ok(Document::map(all.into_iter().chain(missing.map(|id| (id, silence.clone())))))
}

/// What `full_return` gives of a return's event.
fn in_full(event: &Document) -> Result<Document, String> {
    let event = event.load()?;
    let data = Fields::parse(event.raw()).map_err(|error| error.to_string())?;
    let full = Map::new().with("ret", data.get("return"));
    Ok(Document::of(["out", "retcode", "jid"].iter().fold(full, |full, name| full.with_some(name, data.get(name)))))
}

fn one_by_one(chunk: &Chunk, gathered: &Gathered, results: &mut Results) -> Result<(), String> {
    for id in &gathered.finished {
        results.push(match gathered.answers.get(id).and_then(Option::as_ref) {
            Some(event) if chunk.raw => {
                let id = id.clone();
                event.then(move |event| {
                    let data = event.load()?;
                    let jid = data.get().get("jid").and_then(Packed::str).unwrap_or_default();
                    Ok(Document::of(Map::new().with("data", &data).with("tag", format!("salt/job/{jid}/ret/{id}"))))
                })?
            }
            Some(event) => Document::map([(id, return_in(event)?)]),
            None => Document::of(Map::new().with(id, Map::new())),
        });
    }
    Ok(())
}

fn fields(packed: &[u8]) -> Outcome<Fields<'_>> {
    Fields::parse(packed).map_err(ApiError::internal)
}

impl Results {
    /// As a list, for results that are in memory, as all but those of jobs and runners are.
    pub fn packed(&self) -> Part {
        Document::list(self.items.iter().cloned()).outline("")
    }

    pub fn returned(self) -> Builder {
        Builder::default().with("return", Document::list(self.items))
    }

    fn push(&mut self, result: Document) {
        self.bytes += result.outline("").raw().len();
        self.items.push(result);
    }
}
