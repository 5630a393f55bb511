//! Publishes jobs and follows them to their end.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::events::Listener;
use super::{Proof, TIMEOUT, ask, refusal, require_master};
use crate::config::Config;
use crate::jobs::follow::exit_status;
use crate::jobs::gather::Gathering;
use crate::model::pack::{Map, Pack, Verbatim};
use crate::model::target::Expanded;
use crate::model::text::sanitize;
use crate::model::{Fields, MinionId, Packed};
use crate::store::activity::{ActivityFile, Record};
use crate::store::minion_data::Part;
use crate::targeting::Selector;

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
    /// The replies in which it did, until they are told of.
    gathered: VecDeque<Vec<u8>>,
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
}

/// The daemon's answer to a job that it has sent.
pub struct Published {
    pub jid: String,
    pub minions: Vec<String>,
    pub missing: Vec<String>,
    pub reply: Vec<u8>,
}

impl Job {
    pub fn aimed_at(&self, minions: &[String]) -> Job {
        Job { target: Expanded::list(minions.to_vec()), ..self.clone() }
    }

    /// Another function for the same minions, whose results go nowhere else.
    pub fn asking(&self, function: &str, arguments: Vec<u8>) -> Job {
        let returners = String::new();
        let options = Map::new().finish();
        Job { function: function.packed(), arguments, returners, options, ..self.clone() }
    }

    fn enquiry(jid: &str, minions: &[&String]) -> Job {
        Job {
            target: Expanded::list(minions.iter().copied().cloned().collect()),
            delimiter: ":".into(),
            function: "saltutil.find_job".packed(),
            arguments: [jid][..].packed(),
            returners: String::new(),
            options: Map::new().finish(),
        }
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
        Ok(Client { config, proof, listener, gathered: VecDeque::new(), waits, timeout, running: Vec::new() })
    }

    /// `None` if the target matches no minion.
    pub async fn start(&mut self, job: &Job) -> Result<Option<Started>, String> {
        let wait = (self.waits && self.listener.is_none()).then_some(self.timeout);
        let published = publish(self.config, &self.proof, job, wait).await?;
        let Some(Published { jid, minions, missing, reply }) = published else { return Ok(None) };
        let started = Started { jid: jid.clone(), minions: minions.len() };
        match self.listener {
            Some(_) => self.running.push(Gathering::new(jid, minions, missing, Instant::now(), self.timeout)),
            None => self.gathered.push_back(reply),
        }
        Ok(Some(started))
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
        if let Some(reply) = self.gathered.pop_front() {
            return tell_gathered(&reply, tell);
        }
        let Some(deadline) = self.running.iter().map(Gathering::deadline).chain(wake).min() else { return Ok(()) };
        let Some(listener) = &mut self.listener else {
            tokio::time::sleep_until(deadline.into()).await;
            return Ok(());
        };
        // Events that have arrived come before the deadline, however long printing has kept us.
        let event = listener.next(deadline).await?;
        for index in (0..self.running.len()).rev() {
            let job = &mut self.running[index];
            let is_over = match &event {
                Some(event) => {
                    if let Some((id, data)) = job.take(event, Instant::now()) {
                        tell(Answer { jid: job.jid(), id, data: Some(&data), is_disconnected: false })?;
                    }
                    job.is_complete()
                }
                None => job.deadline() <= deadline && !enquire(self.config, &self.proof, job).await?,
            };
            if is_over {
                let job = self.running.remove(index);
                let jid = job.jid().to_owned();
                let silent = job.silent();
                let disconnected = disconnected(self.config, &silent);
                for id in &silent {
                    tell(Answer { jid: &jid, id, data: None, is_disconnected: disconnected.contains(&id) })?;
                }
            }
        }
        Ok(())
    }
}

fn tell_gathered(reply: &[u8], mut tell: impl FnMut(Answer<'_>) -> Result<(), String>) -> Result<(), String> {
    let load = Packed::parse(reply).ok().and_then(|reply| reply.get("load")).unwrap_or(Packed::NIL);
    let jid = load.get("jid").and_then(Packed::str).unwrap_or_default();
    let returns =
        load.get("returns").ok_or_else(|| format!("job {jid} was sent, but this user cannot hear its returns"))?;
    returns.entries().try_for_each(|(id, event)| {
        let data = Fields::parse(event.raw()).ok();
        tell(Answer { jid, id: id.str().unwrap_or_default(), data: data.as_ref(), is_disconnected: false })
    })
}

/// Asks who is still at work. False if it is time to give up.
async fn enquire(config: &Config, proof: &Proof, job: &mut Gathering) -> Result<bool, String> {
    let Some(minions) = job.worth_asking() else { return Ok(false) };
    let enquiry = publish(config, proof, &Job::enquiry(job.jid(), &minions), None).await?;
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
    let packed = ask(config, load, wait.map_or(TIMEOUT, |_| Duration::MAX)).await?;
    let reply = Packed::parse(&packed).map_err(|error| format!("the master's reply is unreadable: {error}"))?;
    let load = reply.get("load").ok_or_else(|| refusal(reply))?;
    if let Some(warning) = load.get("warning").and_then(Packed::str) {
        eprintln!("warning: {}", sanitize(warning));
    }
    let names =
        |field| load.get(field).into_iter().flat_map(Packed::items).filter_map(Packed::str).map(String::from).collect();
    let jid = load.get("jid").and_then(Packed::str).map(String::from);
    let minions = names("minions");
    let missing = names("missing");
    Ok(jid.map(|jid| Published { jid, minions, missing, reply: packed }))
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
