//! Publishing a job from inside the daemon and waiting for its returns: at once, in batches or on a subset.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::below::Below;
use super::gather::Gathering;
use super::gathered::Collector;
pub use super::gathered::{Answers, Gathered, return_in};
use super::marks::{self, Marks};
use super::stored_returns::StoredReturns;
use super::{Jobs, PublishRequest, Published};
use crate::config::Config;
use crate::events::{Events, Listener};
use crate::model::batch::{Batch, Size};
use crate::model::pack::Map;
use crate::model::time::Time;
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::wire::event::Event;

/// How a job is spread over its minions, and how long they are waited for.
#[derive(Clone, Copy)]
pub struct Plan {
    pub timeout: Duration,
    pub gather_job_timeout: Duration,
    /// With how long a minion's place stays empty after it has returned.
    pub batch: Option<(Size, Duration)>,
    /// Ends a batch run at the first minion that fails or stays silent.
    pub failhard: bool,
    pub subset: Option<usize>,
}

/// Publishes with `P`, and waits for the returns of all that it has published.
pub struct Follower<'f, P> {
    load: Fields<'f>,
    plan: &'f Plan,
    publish: P,
    bus: Arc<Events>,
    events: Listener,
    stored: StoredReturns,
    running: Vec<Gathering>,
    config: Arc<Config>,
}

impl Plan {
    /// All minions at once, with the configured patience.
    pub fn new(config: &Config) -> Self {
        let Config { timeout, gather_job_timeout, .. } = *config;
        Plan { timeout, gather_job_timeout, batch: None, failhard: false, subset: None }
    }
}

impl Jobs {
    /// Publishes a packed `publish` request whose sender has the right to. `None` if no minion matches.
    pub fn publish_packed(&self, load: &[u8]) -> Result<Option<Published>, String> {
        let load = Fields::parse(load).map_err(|error| error.to_string())?;
        PublishRequest::read(&load, &self.config)
            .and_then(|order| self.publish(&order))
            .map_err(|error| error.to_string())
    }

    /// [`Jobs::follow`] for a thread that may block.
    pub fn run(&self, load: &[u8], plan: &Plan) -> Result<Option<Gathered>, String> {
        block_on(self.follow(load, plan, |load| std::future::ready(self.publish_packed(&load))))
    }

    /// Waits as long as `salt` would, and holds no thread. `publish` has [`Jobs::publish_packed`] called where it may
    /// block. `None` if no minion matches.
    pub fn follow<'f, P, F>(
        &self,
        load: &'f [u8],
        plan: &'f Plan,
        publish: P,
    ) -> impl Future<Output = Result<Option<Gathered>, String>> + use<'f, P, F>
    where
        P: Fn(Vec<u8>) -> F,
        F: Future<Output = Result<Option<Published>, String>>,
    {
        let follower = self.follower(load, plan, publish);
        async move { follower?.follow().await }
    }

    /// Listens from now on, and has published nothing yet.
    pub fn follower<'f, P>(&self, load: &'f [u8], plan: &'f Plan, publish: P) -> Result<Follower<'f, P>, String> {
        let load = Fields::parse(load).map_err(|error| error.to_string())?;
        Ok(Follower {
            load,
            plan,
            publish,
            bus: self.events.clone(),
            events: self.events.listen(),
            stored: StoredReturns::new(&self.config),
            running: Vec::new(),
            config: self.config.clone(),
        })
    }
}

impl<P: Fn(Vec<u8>) -> F, F: Future<Output = Result<Option<Published>, String>>> Follower<'_, P> {
    async fn follow(mut self) -> Result<Option<Gathered>, String> {
        let mut chosen = None;
        if let Some(count) = self.plan.subset {
            chosen = Some(self.subset(count).await?);
        }
        if let Some((size, rest)) = self.plan.batch {
            return self.in_batches(chosen.as_deref(), size, rest).await;
        }
        let Some(job) = self.start(self.job(chosen.as_deref())).await? else { return Ok(None) };
        let mut collector = Collector::new(&self.config.cachedir);
        while !self.running.is_empty() {
            let note = |id: &str, data: Option<&Fields<'_>>| {
                collector.add(id, data);
                Ok(())
            };
            self.step(None, note).await?;
            collector.spool().await?;
        }
        Ok(Some(Gathered { jid: Some(job.jid), ..collector.gathered }.with_missing(job.missing)))
    }

    /// As in Salt, only minions that answer and have the function are picked.
    async fn subset(&mut self, count: usize) -> Result<Vec<String>, String> {
        let functions = self.load.get("fun").unwrap_or(Packed::NIL);
        let wanted: Vec<_> = functions.texts().collect();
        let mut able = Vec::new();
        self.start(self.question(None, "sys.list_functions", &[])).await?;
        let note = |id: &str, data: Option<&Fields<'_>>| {
            let known = data.and_then(|data| data.get("return")).unwrap_or(Packed::NIL);
            let has = |name: &&str| known.items().any(|function| function.str() == Some(name));
            able.extend(wanted.iter().all(has).then(|| id.to_owned()));
            Ok(())
        };
        self.gather(note).await?;
        Ok(some_of(able, count))
    }

    async fn in_batches(
        &mut self,
        chosen: Option<&[String]>,
        size: Size,
        rest: Duration,
    ) -> Result<Option<Gathered>, String> {
        let inherited = Marks::of(&self.load);
        let marks = |id: String| Marks { batch: Some((id, size.to_string())), ..inherited.clone() };
        let ping = self.question(chosen, "test.ping", &[]);
        let ping = Fields::parse(&ping).map_err(|error| error.to_string())?;
        let ping = Map::copy_of(&ping, &["kwargs"]).with("kwargs", marks(String::new()).put_in(ping.get("kwargs")));
        let Some(ping) = self.start(ping.finish()).await? else { return Ok(None) };
        let mut collector = Collector::new(&self.config.cachedir);
        let mut jid = None;
        let mut up = Vec::new();
        let note = |id: &str, data: Option<&Fields<'_>>| {
            match data {
                Some(_) => up.push(id.to_owned()),
                None => _ = collector.gathered.answers.insert(id.to_owned(), None),
            }
            Ok(())
        };
        self.gather(note).await?;
        let mut batch = Batch::new(up.clone(), size, rest, self.plan.failhard);
        let marks = marks(ping.jid.to_string());
        while !(batch.is_done() || batch.is_stopped()) {
            let next = batch.due(Time::now().seconds());
            if !next.is_empty() {
                let load = Map::copy_of(&self.load, &["jid", "tgt", "tgt_type", "kwargs"]);
                let job =
                    self.start(aimed_at(load.with("kwargs", marks.put_in(self.load.get("kwargs"))), &next)).await?;
                jid = Some(job.ok_or_else(|| format!("the keys of {} are gone", next.join(", ")))?.jid);
            }
            let wake = batch.next_opening();
            let note = |id: &str, data: Option<&Fields<'_>>| {
                batch.finished(id, data.is_none_or(|data| exit_status(data) != 0), Time::now().seconds());
                collector.add(id, data);
                Ok(())
            };
            self.step(wake, note).await?;
            collector.spool().await?;
        }
        up.retain(|id| !collector.gathered.answers.contains_key(id));
        Ok(Some(Gathered { jid, abandoned: up, ..collector.gathered }.with_missing(ping.missing)))
    }

    fn job(&self, only: Option<&[String]>) -> Vec<u8> {
        match only {
            Some(minions) => aimed_at(Map::copy_of(&self.load, &["tgt", "tgt_type"]), minions),
            None => Map::copy_of(&self.load, &[]).finish(),
        }
    }

    /// Another function for the job's minions, or some of them, whose results go nowhere else.
    fn question(&self, only: Option<&[String]>, function: &str, arguments: &[&str]) -> Vec<u8> {
        let load = Map::new().with("cmd", "publish").with("fun", function).with("arg", arguments).with("ret", "");
        let load = load.with_some("user", self.load.get("user"));
        let option = |name| self.load.get("kwargs").and_then(|options| options.get(name));
        // The user's rights must hold below the syndics for a question too.
        let options =
            Map::new().with_some("auth_list", option("auth_list")).with_some(marks::OPTION, option(marks::OPTION));
        if let Some(minions) = only {
            return aimed_at(load.with("kwargs", options), minions);
        }
        let load = load.with_some("tgt", self.load.get("tgt")).with_some("tgt_type", self.load.get("tgt_type"));
        load.with("kwargs", options.with_some("delimiter", option("delimiter"))).finish()
    }

    async fn start(&mut self, load: Vec<u8>) -> Result<Option<Published>, String> {
        let Some(job) = (self.publish)(load).await? else { return Ok(None) };
        let below = Below::new(&self.config, job.is_listed);
        // The others are reported as missing, and not as silent.
        let unknown = below.map(|_| job.missing.clone()).unwrap_or_default();
        let minions = job.minions.iter().map(MinionId::to_string).collect();
        let gathering = Gathering::new(job.jid.to_string(), minions, unknown, Instant::now(), self.plan.timeout);
        self.running.push(gathering.with_syndics(below));
        Ok(Some(job))
    }

    /// Waits for these minions of a job that has been published.
    pub fn expect(&mut self, jid: &Jid, minions: Vec<String>) {
        let gathering = Gathering::new(jid.to_string(), minions, Vec::new(), Instant::now(), self.plan.timeout);
        self.running.push(gathering.for_part_of_job());
    }

    pub fn is_waiting(&self) -> bool {
        !self.running.is_empty()
    }

    async fn gather(
        &mut self,
        mut tell: impl FnMut(&str, Option<&Fields<'_>>) -> Result<(), String>,
    ) -> Result<(), String> {
        while !self.running.is_empty() {
            self.step(None, &mut tell).await?;
        }
        Ok(())
    }

    /// Handles one event or deadline, and is back by `wake` at the latest.
    pub async fn step(
        &mut self,
        wake: Option<Instant>,
        mut tell: impl FnMut(&str, Option<&Fields<'_>>) -> Result<(), String>,
    ) -> Result<(), String> {
        let Some(deadline) = self.running.iter().map(Gathering::deadline).chain(wake).min() else { return Ok(()) };
        let event = self.next_event(deadline).await?;
        for index in (0..self.running.len()).rev() {
            if let Some((id, data)) = event.as_ref().and_then(|event| self.running[index].take(event, Instant::now())) {
                tell(id, Some(&data))?;
            }
            // On a busy bus there is always another event, so the clock decides, once those before it are read.
            let is_late = self.running[index].deadline() <= Instant::now() && self.events.is_up_to_date();
            if self.running[index].is_complete() || is_late && !self.enquire(index).await? {
                let mut job = self.running.remove(index);
                job.take_refusal().map_or(Ok(()), Err)?;
                job.silent().iter().try_for_each(|id| tell(id, None))?;
            }
        }
        Ok(())
    }

    /// From the job cache or the bus. `None` if there is none by `deadline`.
    async fn next_event(&mut self, deadline: Instant) -> Result<Option<Arc<Event>>, String> {
        if let Some(event) = self.stored.next(&mut self.running).await {
            return Ok(Some(event.into()));
        }
        let Ok(heard) = tokio::time::timeout_at(deadline.into(), self.events.next()).await else { return Ok(None) };
        if let Some(event) = heard {
            return Ok(Some(self.stored.untrimmed(&self.running, &event).await.map_or(event, Arc::new)));
        }
        let cause = std::mem::replace(&mut self.events, self.bus.listen()).cause();
        if !self.stored.make_up_for_gap(&mut self.running).await {
            return Err(format!("the wait was cut off, and the job cache does not keep the returns: {cause}"));
        }
        Ok(None)
    }

    /// Asks who is still at work, unless the job cache has news. False if it is time to give up.
    async fn enquire(&mut self, index: usize) -> Result<bool, String> {
        if self.running[index].has_stored() || self.stored.look_for(&mut self.running[index]).await {
            return Ok(true);
        }
        let job = &self.running[index];
        let Some(silent) = job.worth_asking() else { return Ok(false) };
        let silent: Vec<_> = silent.into_iter().cloned().collect();
        let question = self.question(Some(&silent), "saltutil.find_job", &[job.jid()]);
        let enquiry = if silent.is_empty() { None } else { (self.publish)(question).await? };
        let enquiry = enquiry.map(|enquiry| enquiry.jid.to_string());
        self.running[index].asked(enquiry, Instant::now(), self.plan.gather_job_timeout);
        Ok(true)
    }
}

/// Runs a [`Follower`] on a thread that may block.
pub fn block_on<T>(work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    let clock = tokio::runtime::Builder::new_current_thread().enable_time().build();
    clock.map_err(|error| format!("cannot start a timer: {error}"))?.block_on(work)
}

fn aimed_at(load: Map, minions: &[String]) -> Vec<u8> {
    load.with("tgt", minions).with("tgt_type", "list").finish()
}

/// Picked at random.
pub fn some_of(mut minions: Vec<String>, count: usize) -> Vec<String> {
    let shuffle = RandomState::new();
    minions.sort_by_cached_key(|id| shuffle.hash_one(id));
    minions.dedup();
    minions.truncate(count);
    minions
}

/// A return's `retcode`. Of several functions, the highest counts.
pub fn exit_status(data: &Fields<'_>) -> u8 {
    let status = |code: Packed<'_>| code.int().and_then(|code| code.try_into().ok()).unwrap_or(code.is_truthy().into());
    match data.get("retcode").unwrap_or(Packed::NIL) {
        codes if codes.is_map() => codes.entries().map(|(_, code)| status(code)).max().unwrap_or(0),
        codes if codes.is_array() => codes.items().map(status).max().unwrap_or(0),
        code => status(code),
    }
}
