//! Publishes jobs and follows them to their end.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::events::Listener;
use super::{ask, authorized, refusal};
use crate::config::Config;
use crate::model::pack::{Map, Pack, Verbatim};
use crate::model::text::harmless;
use crate::model::{Fields, MinionId, Packed};
use crate::services::jobs::follow::exit_status;
use crate::services::jobs::gather::Gathering;
use crate::services::selection::Selector;
use crate::store::activity::ActivityFile;
use crate::store::minion_data::Part;

/// Longer than a request may wait in the master's queue by default.
const PUBLISH_PATIENCE: Duration = Duration::from_secs(60);

/// The bytes are packed, and hold what Salt's client would send.
#[derive(Clone)]
pub struct Job {
    pub target: Vec<u8>,
    pub target_type: &'static str,
    pub delimiter: String,
    pub function: Vec<u8>,
    pub arguments: Vec<u8>,
    pub returners: String,
    pub options: Vec<u8>,
}

pub struct Client<'c> {
    config: &'c Config,
    listener: Listener,
    timeout: Duration,
    running: Vec<Gathering>,
}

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

pub(super) struct Published {
    jid: String,
    pub minions: Vec<String>,
    missing: Vec<String>,
}

impl Job {
    pub fn aimed_at(&self, minions: &[String]) -> Job {
        Job { target: minions.packed(), target_type: "list", ..self.clone() }
    }

    /// Another function for the same minions, whose results go nowhere else.
    pub fn asking(&self, function: &str, arguments: Vec<u8>) -> Job {
        let (returners, options) = (String::new(), Map::new().finish());
        Job { function: function.packed(), arguments, returners, options, ..self.clone() }
    }

    fn enquiry(jid: &str, minions: &[&String]) -> Job {
        Job {
            target: minions.packed(),
            target_type: "list",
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
    pub async fn connect(config: &'c Config, timeout: Duration) -> Result<Self, String> {
        Ok(Client { config, listener: Listener::connect(config).await?, timeout, running: Vec::new() })
    }

    /// `None` if the target matches no minion.
    pub async fn start(&mut self, job: &Job) -> Result<Option<Started>, String> {
        let Some(Published { jid, minions, missing }) = publish(self.config, job).await? else { return Ok(None) };
        let started = Started { jid: jid.clone(), minions: minions.len() };
        self.running.push(Gathering::new(jid, minions, missing, Instant::now(), self.timeout));
        Ok(Some(started))
    }

    pub fn unfinished(&self) -> Vec<&str> {
        self.running.iter().map(Gathering::jid).collect()
    }

    /// Tells of each return as it comes, and then of the minions that never answered.
    pub async fn gather(&mut self, mut tell: impl FnMut(Answer<'_>) -> Result<(), String>) -> Result<(), String> {
        while !self.running.is_empty() {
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
        let Some(deadline) = self.running.iter().map(Gathering::deadline).chain(wake).min() else { return Ok(()) };
        // Events that have arrived come before the deadline, however long printing has kept us.
        let event = self.listener.next(deadline).await?;
        for index in (0..self.running.len()).rev() {
            let job = &mut self.running[index];
            let is_over = match &event {
                Some(event) => {
                    if let Some((id, data)) = job.take(event, Instant::now()) {
                        tell(Answer { jid: job.jid(), id, data: Some(&data), is_disconnected: false })?;
                    }
                    job.is_complete()
                }
                None => job.deadline() <= deadline && !enquire(self.config, job).await?,
            };
            if is_over {
                let job = self.running.remove(index);
                let (jid, silent) = (job.jid().to_owned(), job.silent());
                let disconnected = disconnected(self.config, &silent);
                for id in &silent {
                    tell(Answer { jid: &jid, id, data: None, is_disconnected: disconnected.contains(&id) })?;
                }
            }
        }
        Ok(())
    }
}

/// Asks who is still at work. False if it is time to give up.
async fn enquire(config: &Config, job: &mut Gathering) -> Result<bool, String> {
    let Some(minions) = job.worth_asking() else { return Ok(false) };
    let enquiry = publish(config, &Job::enquiry(job.jid(), &minions)).await?;
    job.asked(enquiry.map(|enquiry| enquiry.jid), Instant::now(), config.gather_job_timeout);
    Ok(true)
}

pub(super) async fn publish(config: &Config, job: &Job) -> Result<Option<Published>, String> {
    let options = Fields::parse(&job.options).map_err(|error| format!("the job's options: {error}"))?;
    let load = authorized(config, "publish")?
        .with("tgt", Verbatim(&job.target))
        .with("tgt_type", job.target_type)
        .with("fun", Verbatim(&job.function))
        .with("arg", Verbatim(&job.arguments))
        .with("kwargs", Map::copy_of(&options, &[]).with("delimiter", &job.delimiter))
        .with("ret", &job.returners)
        .with("jid", "");
    let reply = ask(config, load, PUBLISH_PATIENCE).await?;
    let reply = Packed::parse(&reply).map_err(|error| format!("the master's reply is unreadable: {error}"))?;
    let load = reply.get("load").ok_or_else(|| refusal(reply))?;
    if let Some(warning) = load.get("warning").and_then(Packed::str) {
        eprintln!("warning: {}", harmless(warning));
    }
    let names =
        |field| load.get(field).into_iter().flat_map(Packed::items).filter_map(Packed::str).map(String::from).collect();
    let jid = load.get("jid").and_then(Packed::str);
    Ok(jid.map(|jid| Published { jid: jid.into(), minions: names("minions"), missing: names("missing") }))
}

/// As in Salt, that is said only of a minion that has been seen before, and only while another is connected.
fn disconnected<'i>(config: &Config, silent: &'i [String]) -> BTreeSet<&'i String> {
    if silent.is_empty() {
        return BTreeSet::new();
    }
    let (connected, selector) =
        (ActivityFile::new(&config.cachedir).read().unwrap_or_default().connected, Selector::new(config));
    let is_known =
        |id: &str| MinionId::new(id).is_ok_and(|id| matches!(selector.cached(&id, Part::Grains), Ok(Some(_))));
    silent.iter().filter(|id| !connected.is_empty() && !connected.contains_key(*id) && is_known(id)).collect()
}
