//! Delivers queued jobs. A minion is sent one only after it has answered a ping, and after its earlier ones have ended.

mod author;
mod readiness;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::author::AuthorLookup;
use self::readiness::{Answer, Readiness};
use super::assignment::{Assignment, finish, hold_up, mark_unconfirmed};
use super::supervisor::Unrest;
use super::{RECONNECT_TIME, text};
use crate::access::AccessError;
use crate::cluster;
use crate::jobs::ending::SILENT;
use crate::jobs::running::needs_idle_minion;
use crate::jobs::watch::Heard;
use crate::master::Master;
use crate::model::pack::Map;
use crate::model::text::hex;
use crate::model::time::Time;
use crate::model::{Jid, MinionId};
use crate::store::keys::Status as KeyStatus;
use crate::store::work::{Status, Work};

const ENQUIRY_PAUSE: Duration = Duration::from_secs(12);
/// A minion counts as failed once it has not owned to the job at so many enquiries in a row.
const MOST_SILENT_ROUNDS: u8 = 3;
/// Every subscriber gets each ping and enquiry with its whole list of ids, so a long list is sent less often.
const LIST_BYTES_PER_SECOND: f64 = 50e6;

/// The unfinished queued jobs, oldest first.
#[derive(Default)]
pub struct Queue {
    jobs: BTreeMap<Jid, Queued>,
    /// Counts that change when a minion connects here, or to another node.
    connections: (u64, usize),
    /// No job has changed since it was last worked out who is first in line for each.
    is_lined_up: bool,
}

struct Queued {
    work: Arc<Work>,
    is_taken_up: bool,
    readiness: Readiness,
    author: AuthorLookup,
    enquiry: Option<String>,
    next_enquiry: Instant,
    silent_rounds: BTreeMap<String, u8>,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// `None` if it has ended.
    pub fn note(&mut self, id: &Jid, work: Option<Work>) {
        self.is_lined_up &= work.is_none() && !self.jobs.contains_key(id);
        match (self.jobs.get_mut(id), work) {
            (_, None) => _ = self.jobs.remove(id),
            (Some(known), Some(work)) => known.work = work.into(),
            (None, Some(work)) => _ = self.jobs.insert(id.clone(), Queued::new(work)),
        }
    }

    /// A fault in one job holds up only the later jobs of its minions.
    pub fn round(&mut self, master: &Arc<Master>, unrest: &Unrest) -> Result<(), String> {
        let connections = (master.presence.subscriber_changes(), cluster::subscribers(master));
        let has_newcomer = std::mem::replace(&mut self.connections, connections) != connections;
        let mut outcome = Ok(());
        if !std::mem::replace(&mut self.is_lined_up, true) {
            self.line_up();
        }
        for (id, queued) in &mut self.jobs {
            if has_newcomer {
                queued.readiness.hurry();
            }
            if let Err(problem) = queued.round(master, id, unrest) {
                (queued.is_taken_up, self.is_lined_up) = (false, false);
                outcome = Err(format!("The queued job {id} is held up: {problem}"));
            }
        }
        let asked = self.jobs.values().flat_map(|it| it.readiness.job_ids().chain(&it.enquiry));
        let watched = BTreeSet::from_iter(asked.map(String::as_str).chain(self.jobs.keys().map(Jid::as_str)));
        master.jobs.watch.retain(|jid| watched.contains(jid));
        outcome
    }

    fn line_up(&mut self) {
        let mut taken = foldhash::HashSet::<&String>::default();
        for Queued { work, readiness, .. } in self.jobs.values_mut() {
            readiness.line_up(work.turns.pending.iter().filter(|id| !taken.contains(id)).cloned().collect());
            let goes_on = work.goes_on();
            taken.extend(work.turns.active.iter().chain(work.turns.pending.iter().filter(|_| goes_on)));
        }
    }
}

impl Queued {
    fn new(work: Work) -> Self {
        Queued {
            work: work.into(),
            is_taken_up: false,
            readiness: Readiness::default(),
            author: AuthorLookup::default(),
            enquiry: None,
            next_enquiry: Instant::now() + ENQUIRY_PAUSE,
            silent_rounds: BTreeMap::new(),
        }
    }

    fn round(&mut self, master: &Arc<Master>, id: &Jid, unrest: &Unrest) -> Result<(), String> {
        let work = self.work.clone();
        let job = Assignment::new(master, id, &work)?;
        master.jobs.watch.add(id.as_str());
        let is_enquiry_due = Instant::now() >= self.next_enquiry && !work.turns.active.is_empty();
        let mut endings = if !self.is_taken_up || is_enquiry_due { job.take_up()? } else { BTreeMap::new() };
        self.is_taken_up = true;
        endings.extend(master.jobs.watch.take(id.as_str()).into_iter().map(|(minion, heard)| (minion, heard.failure)));
        if is_enquiry_due {
            for id in self.enquire(&job, unrest)? {
                endings.entry(id).or_insert(Some(SILENT.into()));
            }
        }
        let is_expired = work.goes_on() && !work.turns.pending.is_empty() && has_expired(&work);
        if !endings.is_empty() || is_expired || work.goes_on() && work.turns.is_done() {
            job.change(|work| {
                endings.iter().for_each(|(id, failure)| finish(work, id, failure.as_deref()));
                work.turns.resting.clear();
                if has_expired(work) && work.goes_on() {
                    work.missing.extend(work.turns.pending.drain(..).map(|id| (id, "the job expired first".into())));
                }
                if work.turns.is_done() {
                    work.finish();
                }
            })?;
        }
        if work.status == Status::Running && !is_expired {
            self.deliver(&job)?;
            if self.readiness.is_ping_due(master) && self.knows_author(master, &job)? {
                self.readiness.ping(&job)?;
            }
        }
        Ok(())
    }

    /// Comes before each ping, so that an answer never has to wait for it.
    fn knows_author(&mut self, master: &Arc<Master>, job: &Assignment<'_>) -> Result<bool, String> {
        match self.author.refresh(master, &job.work.author)? {
            None => Ok(false),
            Some(Err(problem @ AccessError::Unavailable(_))) => {
                if job.work.reason.as_ref().is_none_or(|reason| !reason.ends_with(&text(problem))) {
                    hold_up(master, job.id, &text(problem));
                }
                Ok(false)
            }
            Some(_) if job.work.reason.is_none() => Ok(true),
            Some(_) => job.change(|work| work.reason.take_if(|_| work.status == Status::Running)).map(|_| true),
        }
    }

    /// Gives the minions that have been silent for too long.
    fn enquire(&mut self, job: &Assignment<'_>, unrest: &Unrest) -> Result<Vec<String>, String> {
        let active = &job.work.turns.active;
        self.next_enquiry = Instant::now() + ENQUIRY_PAUSE.max(sending_time(job.master, active));
        let heard = self.enquiry.take().map(|jid| job.master.jobs.watch.take(&jid)).unwrap_or_default();
        let may_be_cut_off = unrest.since().elapsed() < RECONNECT_TIME;
        // Any state run counts, since the job may be in line behind it.
        let may_be_in_line = needs_idle_minion(&job.load);
        let is_at_work = |heard: &Heard| if may_be_in_line { heard.has_state_job } else { heard.is_truthy };
        self.silent_rounds.retain(|id, _| active.contains(id) && !heard.get(id).map_or(may_be_cut_off, is_at_work));
        let silent = self
            .silent_rounds
            .iter()
            .filter(|(_, rounds)| **rounds >= MOST_SILENT_ROUNDS)
            .map(|(id, _)| id.clone())
            .collect();
        active.iter().for_each(|id| *self.silent_rounds.entry(id.clone()).or_default() += 1);
        let minions = Vec::from_iter(active.iter().cloned());
        let enquiry = match may_be_in_line {
            true => job.master.jobs.question_of_running(&minions),
            false => job.enquiry(&minions, "saltutil.find_job", &[job.id][..])?,
        };
        self.enquiry = Some(ask(job.master, &enquiry)?);
        Ok(silent)
    }

    fn deliver(&mut self, job: &Assignment<'_>) -> Result<(), String> {
        let master = job.master;
        let answers = self.readiness.take_answers(job)?;
        let Some(author) = self.author.latest().filter(|_| !answers.is_empty()) else { return Ok(()) };
        job.set_author(author.clone());
        master.stores.replication.sync_keys().map_err(text)?;
        let mut refused = BTreeMap::new();
        let mut unmatched = BTreeSet::new();
        let mut ready = Vec::new();
        for (minion, answer) in answers {
            match answer {
                Answer::Failure(cause) => {
                    _ = refused.insert(minion, format!("it did not answer as it should: {cause}"))
                }
                Answer::Unmatched => _ = unmatched.insert(minion),
                Answer::Ready if key_digest(master, &minion)?.as_ref() != job.work.keys.get(&minion) => {
                    refused.insert(minion, "its key has changed".into());
                }
                Answer::Ready => ready.push(minion),
            }
        }
        // The author may have lost the right to only some of them.
        if !ready.is_empty() && job.authorize(job.job(Some(&ready)))?.is_err() {
            for id in std::mem::take(&mut ready) {
                match job.authorize(job.job(Some(std::slice::from_ref(&id))))? {
                    Ok(_) => ready.push(id),
                    Err(refusal) => _ = refused.insert(id, refusal),
                }
            }
        }
        let ready = BTreeSet::from_iter(ready);
        let chosen: Vec<String> = job.change(|work| {
            if work.status != Status::Running || has_expired(work) {
                return Vec::new();
            }
            let waiting = std::mem::take(&mut work.turns.pending).into_iter();
            let (chosen, waiting): (Vec<_>, Vec<_>) = waiting.partition(|id| ready.contains(id));
            for id in waiting {
                match refused.get(&id) {
                    Some(obstacle) => _ = work.missing.insert(id, obstacle.clone()),
                    None if unmatched.contains(&id) => _ = work.unmatched.insert(id),
                    None => work.turns.pending.push_back(id),
                }
            }
            work.turns.active.extend(chosen.iter().cloned());
            mark_unconfirmed(work, &chosen);
            chosen
        })?;
        if !chosen.is_empty() {
            job.send(&job.authorize(job.job(Some(&chosen)))??, &chosen)?;
        }
        Ok(())
    }
}

fn sending_time<'m>(master: &Master, minions: impl IntoIterator<Item = &'m String>) -> Duration {
    let list_bytes: usize = minions.into_iter().map(String::len).sum();
    Duration::from_secs_f64((list_bytes * cluster::subscribers(master)) as f64 / LIST_BYTES_PER_SECOND)
}

fn has_expired(work: &Work) -> bool {
    work.expires.is_some_and(|time| time <= Time::now())
}

/// Publishes a question, and gives the id under which its answers are watched.
fn ask(master: &Master, question: &[u8]) -> Result<String, String> {
    let jid = master.jobs.new_jid();
    master.jobs.watch.add(jid.as_str());
    let question = Map::copy_of(&crate::model::Fields::parse(question).map_err(text)?, &[]).with("jid", &jid);
    master.jobs.publish_packed(&question.finish()).map(|_| jid.to_string())
}

/// `None` if it has no accepted key. How the key is laid out in lines makes no difference.
pub fn key_digest(master: &Master, id: &str) -> Result<Option<String>, String> {
    let mut pem = master.stores.keys.read(KeyStatus::Accepted, &MinionId::new(id).map_err(text)?).map_err(text)?;
    pem.iter_mut().for_each(|pem| pem.retain(|byte| !byte.is_ascii_whitespace()));
    Ok(pem.map(|pem| hex(&openssl::sha::sha256(&pem)[..16])))
}
