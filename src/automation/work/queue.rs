//! Delivers queued jobs. A minion is sent one only after it has answered a ping, and after its earlier ones have ended.
//!
//! Subscribers have no names, so a new connection only says that it is worth pinging those who wait.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::assignment::{Assignment, finish, mark_unconfirmed};
use super::supervisor::Unrest;
use super::{RECONNECT_TIME, text};
use crate::cluster;
use crate::jobs::ending::SILENT;
use crate::master::Master;
use crate::model::pack::Map;
use crate::model::target::{Expanded, Kind};
use crate::model::text::hex;
use crate::model::time::Time;
use crate::model::{Jid, MinionId, Packed};
use crate::store::keys::Status as KeyStatus;
use crate::store::work::{Status, Work};

/// The seconds from each ping to the next, from a new connection on. A minion that has just connected may not answer yet.
const PING_PAUSES: [u64; 6] = [2, 3, 5, 10, 40, 300];
/// An older answer does not show that the minion is there now.
const ANSWER_TIME: Duration = Duration::from_secs(30);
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
    /// The waiting minions that were first in line at the last round.
    first_in_line: BTreeSet<String>,
    pings: Vec<(String, Instant)>,
    last_ping: Option<Instant>,
    /// How many pings have been sent since the last reason for one.
    pings_sent: usize,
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
    pub fn round(&mut self, master: &Master, unrest: &Unrest) -> Result<(), String> {
        let connections = (master.presence.subscriber_changes(), cluster::subscribers(master));
        let has_newcomer = std::mem::replace(&mut self.connections, connections) != connections;
        let mut outcome = Ok(());
        if !std::mem::replace(&mut self.is_lined_up, true) {
            self.line_up();
        }
        for (id, queued) in &mut self.jobs {
            if has_newcomer {
                queued.pings_sent = 0;
            }
            if let Err(problem) = queued.round(master, id, unrest) {
                (queued.is_taken_up, self.is_lined_up) = (false, false);
                outcome = Err(format!("The queued job {id} is held up: {problem}"));
            }
        }
        let asked = self.jobs.values().flat_map(|it| it.pings.iter().map(|(jid, _)| jid).chain(&it.enquiry));
        let watched = BTreeSet::from_iter(asked.map(String::as_str).chain(self.jobs.keys().map(Jid::as_str)));
        master.jobs.watch.retain(|jid| watched.contains(jid));
        outcome
    }

    fn line_up(&mut self) {
        let mut taken = foldhash::HashSet::<&String>::default();
        for Queued { work, first_in_line, pings_sent, last_ping, .. } in self.jobs.values_mut() {
            let waiting = BTreeSet::from_iter(work.turns.pending.iter().filter(|id| !taken.contains(id)).cloned());
            if !waiting.is_subset(first_in_line) {
                (*pings_sent, *last_ping) = (0, None);
            }
            *first_in_line = waiting;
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
            first_in_line: BTreeSet::new(),
            pings: Vec::new(),
            last_ping: None,
            pings_sent: 0,
            enquiry: None,
            next_enquiry: Instant::now() + ENQUIRY_PAUSE,
            silent_rounds: BTreeMap::new(),
        }
    }

    fn round(&mut self, master: &Master, id: &Jid, unrest: &Unrest) -> Result<(), String> {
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
            self.ping(&job)?;
        }
        Ok(())
    }

    /// Gives the minions that have been silent for too long.
    fn enquire(&mut self, job: &Assignment<'_>, unrest: &Unrest) -> Result<Vec<String>, String> {
        let active = &job.work.turns.active;
        self.next_enquiry = Instant::now() + ENQUIRY_PAUSE.max(sending_time(job.master, active));
        let heard = self.enquiry.take().map(|jid| job.master.jobs.watch.take(&jid)).unwrap_or_default();
        let may_be_cut_off = unrest.since().elapsed() < RECONNECT_TIME;
        self.silent_rounds
            .retain(|id, _| active.contains(id) && !heard.get(id).map_or(may_be_cut_off, |it| it.is_truthy));
        let silent = self
            .silent_rounds
            .iter()
            .filter(|(_, rounds)| **rounds >= MOST_SILENT_ROUNDS)
            .map(|(id, _)| id.clone())
            .collect();
        active.iter().for_each(|id| *self.silent_rounds.entry(id.clone()).or_default() += 1);
        let minions = Vec::from_iter(active.iter().cloned());
        self.enquiry = Some(ask(job.master, &job.enquiry(&minions, "saltutil.find_job", &[job.id][..])?)?);
        Ok(silent)
    }

    /// Where the target is not by id, the ping asks whether the minion matches it, as the job itself would.
    fn ping(&mut self, job: &Assignment<'_>) -> Result<(), String> {
        let pause = Duration::from_secs(PING_PAUSES[self.pings_sent.saturating_sub(1).min(PING_PAUSES.len() - 1)]);
        let is_too_soon = |since| since < pause || since < sending_time(job.master, &self.first_in_line);
        if self.first_in_line.is_empty() || self.last_ping.is_some_and(|last| is_too_soon(last.elapsed())) {
            return Ok(());
        }
        (self.last_ping, self.pings_sent) = (Some(Instant::now()), self.pings_sent + 1);
        let minions = Vec::from_iter(self.first_in_line.iter().cloned());
        let kind = job.load.str("tgt_type").unwrap_or("glob");
        let target = Expanded::read(kind, job.load.get("tgt").unwrap_or(Packed::NIL), &job.master.config.nodegroups)
            .map_err(text)?;
        let delimiter = job.load.get("kwargs").and_then(|options| options.get("delimiter")?.str()).unwrap_or(":");
        let matcher = format!("match.{}", target.type_name());
        let ping = match target.kind() {
            kind if kind.is_by_id() => job.ping(&minions),
            kind => {
                // As a keyword in a map, so that the minion does not take `a:b=c` for one.
                let arguments = Map::new().with("__kwarg__", true).with("tgt", target.expression());
                let delimiter = matches!(kind, Kind::Grain(_) | Kind::Pillar(_)).then_some(delimiter);
                job.enquiry(&minions, &matcher, &[arguments.with_some("delimiter", delimiter)][..])
            }
        };
        self.pings.push((ask(job.master, &ping?)?, Instant::now()));
        Ok(())
    }

    fn deliver(&mut self, job: &Assignment<'_>) -> Result<(), String> {
        let master = job.master;
        self.pings.retain(|(_, sent)| sent.elapsed() < ANSWER_TIME);
        let answers = self.pings.iter().flat_map(|(jid, _)| master.jobs.watch.take(jid));
        let answers = Vec::from_iter(answers.filter(|(minion, _)| self.first_in_line.remove(minion)));
        if answers.is_empty() {
            return Ok(());
        }
        master.stores.replication.sync_keys().map_err(text)?;
        let mut refused = BTreeMap::new();
        let mut unmatched = BTreeSet::new();
        let mut ready = Vec::new();
        for (minion, heard) in answers {
            let obstacle = match heard.failure {
                Some(failure) => Some(format!("it did not answer as it should: {failure}")),
                None if !heard.is_truthy => {
                    unmatched.insert(minion);
                    continue;
                }
                None if key_digest(master, &minion)?.as_ref() != job.work.keys.get(&minion) => {
                    Some("its key has changed".into())
                }
                None => None,
            };
            match obstacle {
                Some(obstacle) => _ = refused.insert(minion, obstacle),
                None => ready.push(minion),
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
