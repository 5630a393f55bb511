//! Publishes jobs and follows them to their end.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::events::{self, Listener};
use super::{Proof, TIMEOUT, ask, ask_at_length, checked, refusal, require_master};
use crate::config::Config;
use crate::document::{Document, Entries, Opened, find};
use crate::jobs::below::Below;
use crate::jobs::follow::exit_status;
use crate::jobs::gather::Gathering;
use crate::jobs::marks::Marks;
use crate::jobs::stored_returns::StoredReturns;
use crate::model::pack::{Map, Pack, Verbatim};
use crate::model::target::{Expanded, Kind};
use crate::model::text::sanitize;
use crate::model::{Fields, MinionId, Packed};
use crate::store::activity::{ActivityFile, Record};
use crate::store::minion_data::Part;
use crate::targeting::Selector;
use crate::wire::event::Event;

/// A master that closes the event socket so often in a row, without an event between, is stopping or has no room.
const MOST_CUTS: u32 = 3;

/// The bytes are packed, and hold what Salt's client would send.
#[derive(Clone)]
pub struct Job {
    pub target: Expanded,
    pub delimiter: String,
    pub function: Vec<u8>,
    pub arguments: Vec<u8>,
    pub returners: String,
    pub options: Vec<u8>,
}

/// A command's connections to the daemon, for publishing jobs and hearing their returns.
pub struct Client<'c> {
    config: &'c Config,
    proof: Proof,
    /// `None` for a user who may not listen to events. The master then gathers the returns, all at once.
    listener: Option<Listener>,
    /// Each of those jobs with its returns, until they are told of.
    gathered: VecDeque<(String, Option<Entries>)>,
    stored: StoredReturns,
    /// How often the listener has been cut off since its last event.
    cuts: u32,
    waits: bool,
    timeout: Duration,
    running: Vec<Gathering>,
}

/// A job that has been sent and is not waited for.
pub struct Started {
    pub jid: String,
    pub minions: usize,
}

/// How a job ended on one minion.
pub struct Answer<'a> {
    pub jid: &'a str,
    pub id: &'a str,
    /// `None` if it did not return.
    pub data: Option<&'a Fields<'a>>,
    pub is_disconnected: bool,
    /// It did not return, though a lower master has sent it the job.
    pub is_from_below: bool,
}

/// The daemon's answer to a job that it has sent.
pub struct Published {
    pub jid: String,
    pub minions: Vec<String>,
    pub missing: Vec<String>,
    /// Each minion's event, if the daemon has waited for them.
    pub returns: Option<Entries>,
}

impl Job {
    pub fn aimed_at(&self, minions: &[String]) -> Job {
        Job { target: Expanded::list(minions.to_vec()), ..self.clone() }
    }

    /// As a part of a batch run.
    pub fn marked(&self, marks: &Marks) -> Job {
        Job { options: marks.put_in(Packed::parse(&self.options).ok()).finish(), ..self.clone() }
    }

    /// As the runners that start work take it.
    pub fn keywords(&self) -> Map {
        let options =
            Map::copy_of(&Fields::parse(&self.options).unwrap_or_default(), &[]).with("delimiter", &self.delimiter);
        let job =
            Map::new().with("tgt", &self.target).with("tgt_type", self.target.type_name()).with("options", options);
        job.with("fun", Verbatim(&self.function)).with("arg", Verbatim(&self.arguments)).with("ret", &self.returners)
    }

    /// Another function for the same minions, whose results go nowhere else.
    pub fn asking(&self, function: &str, arguments: Vec<u8>) -> Job {
        let returners = String::new();
        let options = Map::new().finish();
        Job { function: function.packed(), arguments, returners, options, ..self.clone() }
    }

    /// Without options or returners. `arguments` is a packed list.
    pub fn plain(target: Expanded, function: &str, arguments: Vec<u8>) -> Job {
        let (returners, options) = (String::new(), Map::new().finish());
        Job { target, delimiter: ":".into(), function: function.packed(), arguments, returners, options }
    }

    fn enquiry(jid: &str, minions: &[&String]) -> Job {
        Job::plain(Expanded::list(minions.iter().copied().cloned().collect()), "saltutil.find_job", [jid][..].packed())
    }
}

impl<'a> Answer<'a> {
    pub fn result(&self) -> Packed<'a> {
        self.data.and_then(|data| data.get("return")).unwrap_or(Packed::NIL)
    }

    pub fn code(&self) -> u8 {
        self.data.map_or(1, exit_status)
    }
}

impl<'c> Client<'c> {
    /// Listens from now on, so that no return is missed.
    pub async fn connect(config: &'c Config, proof: Proof, timeout: Duration, waits: bool) -> Result<Self, String> {
        let listener = match Listener::connect(config).await {
            Err(_) if proof.is_external() => require_master(config).await.map(|()| None)?,
            listener => Some(listener?),
        };
        let stored = StoredReturns::new(config);
        Ok(Client {
            config,
            proof,
            listener,
            gathered: VecDeque::new(),
            stored,
            cuts: 0,
            waits,
            timeout,
            running: Vec::new(),
        })
    }

    /// `None` if the target matches no minion.
    pub async fn start(&mut self, job: &Job) -> Result<Option<Started>, String> {
        let wait = (self.waits && self.listener.is_none()).then_some(self.timeout);
        let published = publish(self.config, &self.proof, job, wait).await?;
        let Some(Published { jid, minions, missing, returns }) = published else { return Ok(None) };
        let started = Started { jid: jid.clone(), minions: minions.len() };
        match self.listener {
            Some(_) => {
                let below = Below::new(self.config, job.target.kind() == Kind::List);
                let gathering = Gathering::new(jid, minions, missing, Instant::now(), self.timeout);
                self.running.push(gathering.with_syndics(below));
            }
            None => self.gathered.push_back((jid, returns)),
        }
        Ok(Some(started))
    }

    /// Has the daemon send it to each minion as soon as that answers, for so long. Gives when that ends.
    pub async fn start_queued(&mut self, job: &Job, span: Duration) -> Result<(Started, String), String> {
        let reply =
            super::call(self.config, &self.proof, "saltern.queue", job.keywords().with("expires", span.as_secs_f64()))
                .await?;
        let text = |name| reply.get().get(name).and_then(Packed::str).unwrap_or_default().to_owned();
        let minions = reply.get().get("minions").into_iter().flat_map(Packed::items).filter_map(Packed::str);
        let minions = Vec::from_iter(minions.map(String::from));
        let started = Started { jid: text("id"), minions: minions.len() };
        if self.listener.is_some() {
            self.running.push(Gathering::new(text("id"), minions, Vec::new(), Instant::now(), self.timeout));
        }
        Ok((started, text("expires")))
    }

    pub fn unfinished(&self) -> Vec<&str> {
        self.running.iter().map(Gathering::jid).collect()
    }

    /// Tells of each return as it comes, and then of the minions that never answered.
    pub async fn gather(&mut self, mut tell: impl FnMut(Answer<'_>) -> Result<(), String>) -> Result<(), String> {
        while !(self.running.is_empty() && self.gathered.is_empty()) {
            self.step(None, &mut tell).await?;
        }
        Ok(())
    }

    /// Handles one event or deadline, and is back by `wake` at the latest.
    pub async fn step(
        &mut self,
        wake: Option<Instant>,
        mut tell: impl FnMut(Answer<'_>) -> Result<(), String>,
    ) -> Result<(), String> {
        if let Some((jid, returns)) = self.gathered.pop_front() {
            return tell_gathered(&jid, returns, tell);
        }
        let Some(deadline) = self.running.iter().map(Gathering::deadline).chain(wake).min() else { return Ok(()) };
        let event = self.next_event(deadline).await?;
        for index in (0..self.running.len()).rev() {
            let job = &mut self.running[index];
            let is_over = match &event {
                Some(event) => {
                    if let Some((id, data)) = job.take(event, Instant::now()) {
                        tell(Answer {
                            jid: job.jid(),
                            id,
                            data: Some(&data),
                            is_disconnected: false,
                            is_from_below: false,
                        })?;
                    }
                    job.is_complete()
                }
                None if job.deadline() > deadline || self.stored.look_for(job).await => false,
                None => !enquire(self.config, &self.proof, job).await?,
            };
            if is_over {
                let mut job = self.running.remove(index);
                let refusal = job.take_refusal();
                let jid = job.jid().to_owned();
                let from_below = job.take_named_below();
                let silent = job.silent();
                let disconnected = disconnected(self.config, &silent);
                for id in &silent {
                    let (is_disconnected, is_from_below) = (disconnected.contains(&id), from_below.contains(id));
                    tell(Answer { jid: &jid, id, data: None, is_disconnected, is_from_below })?;
                }
                refusal.map_or(Ok(()), Err)?;
            }
        }
        Ok(())
    }

    /// From the job cache or the bus. Events that have arrived come before the deadline, however long printing has
    /// kept us. `None` once they are read.
    async fn next_event(&mut self, deadline: Instant) -> Result<Option<Event>, String> {
        loop {
            if let Some(event) = self.stored.next(&mut self.running).await {
                return Ok(Some(event));
            }
            let Some(listener) = &mut self.listener else {
                tokio::time::sleep_until(deadline.into()).await;
                return Ok(None);
            };
            match listener.next(deadline).await {
                Ok(Some(event)) => {
                    self.cuts = 0;
                    return Ok(self.stored.untrimmed(&self.running, &event).await.or(Some(event)));
                }
                Ok(None) => return Ok(None),
                Err(events::Error::Closed) if self.listen_again().await => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Says whether it can go on, with the job cache making up for what it has missed.
    async fn listen_again(&mut self) -> bool {
        self.cuts += 1;
        let listener = Listener::connect(self.config).await.ok().filter(|_| self.cuts <= MOST_CUTS);
        let is_listening = listener.is_some();
        self.listener = listener.or(self.listener.take());
        self.stored.make_up_for_gap(&mut self.running).await
            && (is_listening || self.running.iter().any(Gathering::has_stored))
    }
}

fn tell_gathered(
    jid: &str,
    returns: Option<Entries>,
    mut tell: impl FnMut(Answer<'_>) -> Result<(), String>,
) -> Result<(), String> {
    let returns = returns.ok_or_else(|| format!("job {jid} was sent, but this user cannot hear its returns"))?;
    returns.iter().try_for_each(|(id, event)| {
        let event = event.load()?;
        let data = Fields::parse(event.raw()).ok();
        tell(Answer {
            jid,
            id: id.get().str().unwrap_or_default(),
            data: data.as_ref(),
            is_disconnected: false,
            is_from_below: false,
        })
    })
}

/// Asks who is still at work. False if it is time to give up.
async fn enquire(config: &Config, proof: &Proof, job: &mut Gathering) -> Result<bool, String> {
    let Some(minions) = job.worth_asking() else { return Ok(false) };
    let question = Job::enquiry(job.jid(), &minions);
    let enquiry = if minions.is_empty() { None } else { publish(config, proof, &question, None).await? };
    job.asked(enquiry.map(|enquiry| enquiry.jid), Instant::now(), config.gather_job_timeout);
    Ok(true)
}

/// With `wait`, the master answers once the job has ended.
pub async fn publish(
    config: &Config,
    proof: &Proof,
    job: &Job,
    wait: Option<Duration>,
) -> Result<Option<Published>, String> {
    let options = Fields::parse(&job.options).map_err(|error| format!("the job's options: {error}"))?;
    let load = proof
        .request(config, "publish")?
        .with("tgt", &job.target)
        .with("tgt_type", job.target.type_name())
        .with("fun", Verbatim(&job.function))
        .with("arg", Verbatim(&job.arguments))
        .with("kwargs", proof.added_to(Map::copy_of(&options, &[]).with("delimiter", &job.delimiter)))
        .with_some("wait", wait.map(|timeout| timeout.as_secs().max(1)))
        .with("ret", &job.returners)
        .with("jid", "");
    let reply = match wait {
        Some(_) => ask_at_length(config, load).await?,
        None => checked(ask(config, load, TIMEOUT).await?)?.into(),
    };
    let Some(load) = reply.field("load")? else { return Err(refusal(reply.load()?.get())) };
    let mut fields = Vec::clone(&*load.entries()?.unwrap_or_default());
    let returns = find(&fields, "returns").map(Document::entries).transpose()?.flatten();
    fields.retain(|(name, _)| name.get().str() != Some("returns"));
    let load = Document::from(Opened::Map(fields.into())).load()?;
    let load = load.get();
    if let Some(warning) = load.get("warning").and_then(Packed::str) {
        eprintln!("warning: {}", sanitize(warning));
    }
    let names =
        |field| load.get(field).into_iter().flat_map(Packed::items).filter_map(Packed::str).map(String::from).collect();
    let jid = load.get("jid").and_then(Packed::str).map(String::from);
    let minions = names("minions");
    let missing = names("missing");
    Ok(jid.map(|jid| Published { jid, minions, missing, returns }))
}

/// As in Salt, that is said only of a minion that has been seen before, and only while another is connected.
fn disconnected<'i>(config: &Config, silent: &'i [String]) -> BTreeSet<&'i String> {
    if silent.is_empty() {
        return BTreeSet::new();
    }
    let Record { connected, uncertain, .. } = ActivityFile::new(&config.cachedir).read().unwrap_or_default();
    let selector = Selector::new(config);
    let is_known =
        |id: &str| MinionId::new(id).is_ok_and(|id| matches!(selector.cached(&id, Part::Grains), Ok(Some(_))));
    let is_away = |id: &String| !connected.contains_key(id) && !uncertain.contains(id);
    let has_others = !(connected.is_empty() && uncertain.is_empty());
    silent.iter().filter(|id| has_others && is_away(id) && is_known(id)).collect()
}
