//! Sending a rollout or a queued job to some of its minions, so that none gets it twice.
//!
//! A minion is saved as active and *unconfirmed*, then the job is published, and then it is confirmed. Publishing records
//! the minion in the job cache before it sends anything. So after a crash, an unconfirmed minion that the job cache does
//! not name has not been sent the job, and any other may have been.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use super::text;
use crate::access::{AccessError, Holder, Rights};
use crate::jobs::ending::failure;
use crate::jobs::marks::Marks;
use crate::master::Master;
use crate::model::pack::{Map, Pack};
use crate::model::target::Expanded;
use crate::model::time::Time;
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::store::job_history::JobHistory;
use crate::store::replication::Stream;
use crate::store::work::{Status, Work};

pub const KEY_GONE: &str = "its key is no longer accepted";

/// Why each minion has failed, or `None` for one that has succeeded.
pub type Endings = BTreeMap<String, Option<String>>;

/// One piece of work, under the configuration of the moment.
pub struct Assignment<'a> {
    pub master: &'a Master,
    pub id: &'a Jid,
    pub work: &'a Work,
    pub load: Fields<'a>,
    rights: OnceCell<Result<Rights<'a>, AccessError>>,
}

impl<'a> Assignment<'a> {
    pub fn new(master: &'a Master, id: &'a Jid, work: &'a Work) -> Result<Self, String> {
        Ok(Assignment { master, id, work, load: Fields::parse(&work.load).map_err(text)?, rights: OnceCell::new() })
    }

    pub fn change<T: Default>(&self, change: impl FnMut(&mut Work) -> T) -> Result<T, String> {
        Ok(self.master.stores.work.change(self.id, change).map_err(text)?.unwrap_or_default())
    }

    /// The request to publish, for these minions or for the whole target.
    pub fn job(&self, only: Option<&[String]>) -> Map {
        let marks = Marks { is_sent_in_parts: true, ..Marks::default() };
        let replaced: &[&str] = if only.is_some() { &["kwargs", "tgt", "tgt_type"] } else { &["kwargs"] };
        let job = Map::copy_of(&self.load, replaced).with("kwargs", marks.put_in(self.load.get("kwargs")));
        job.with("jid", self.id).with_some("tgt", only).with_some("tgt_type", only.map(|_| "list"))
    }

    /// For a caller that has looked the author up itself, so that [`Assignment::authorize`] does not block.
    pub fn set_author(&self, author: Result<Holder, AccessError>) {
        _ = self.rights.set(author.map(|holder| self.master.access.rights_held_by(holder)));
    }

    /// With the author's rights of now. The inner error says that they do not allow it.
    pub fn authorize(&self, job: Map) -> Result<Result<Vec<u8>, String>, String> {
        let access = &self.master.access;
        let look_up = || access.look_up(&self.work.author).map(|holder| access.rights_held_by(holder));
        let refuse = |error: &AccessError| match error {
            AccessError::Unavailable(_) => Err(text(error)),
            _ => Ok(Err(format!("it is no longer allowed: {error}"))),
        };
        match self.rights.get_or_init(look_up) {
            Ok(rights) => rights.authorize(job).map_or_else(|error| refuse(&error), |job| Ok(Ok(job))),
            Err(error) => refuse(error),
        }
    }

    /// A question that the author has no say in, for minions that have been sent the job.
    pub fn enquiry(&self, minions: &[String], function: &str, arguments: impl Pack) -> Result<Vec<u8>, String> {
        Ok(question(&self.job(Some(minions)).finish(), self.id, function, arguments)?.finish())
    }

    pub fn ping(&self, minions: &[String]) -> Result<Vec<u8>, String> {
        self.enquiry(minions, "test.ping", Packed::EMPTY_ARRAY)
    }

    /// `minions` have been saved with [`mark_unconfirmed`]. Gives those that it was sent to.
    pub fn send(&self, job: &[u8], minions: &[String]) -> Result<Vec<String>, String> {
        if !self.master.stores.replication.is_leader() {
            return Err("this node no longer leads".into());
        }
        let published = self.master.jobs.publish_packed(job)?;
        let known = BTreeSet::from_iter(published.iter().flat_map(|job| &job.minions).map(MinionId::as_str));
        let may_be_below = self.master.config.syndics.is_some();
        let (reached, gone): (Vec<_>, Vec<_>) =
            minions.iter().cloned().partition(|id| may_be_below || known.contains(id.as_str()));
        self.change(|work| {
            work.unconfirmed.clear();
            gone.iter().for_each(|id| finish(work, id, Some(KEY_GONE)));
        })?;
        Ok(reached)
    }

    /// For work that has been left alone: puts back those that were never sent it, and gives the returns that have come.
    pub fn take_up(&self) -> Result<Endings, String> {
        let config = &self.master.config;
        self.master.stores.replication.await_senders(Stream::History)?;
        let _session = self.master.stores.replication.session(true);
        let job = JobHistory::new(&config.cachedir, config.hash_type).job(self.id).map_err(text)?;
        if !self.work.unconfirmed.is_empty() {
            let is_remembered =
                config.keep_jobs_seconds.is_zero() || self.work.last_sent.elapsed() < config.keep_jobs_seconds;
            // The job cache names a minion below a syndic only once that has said so.
            let is_remembered = is_remembered && config.syndics.is_none();
            let mut named = job.targeted().map_err(text)?;
            named.extend(job.returners().map_err(text)?);
            self.change(|work| {
                let unsent =
                    std::mem::take(&mut work.unconfirmed).into_iter().filter(|id| is_remembered && !named.contains(id));
                unsent.rev().for_each(|id| work.turns.put_back(&id));
            })?;
        }
        let mut endings = Endings::new();
        for id in &self.work.turns.active {
            if let Some(stored) = job.return_of(id).map_err(text)? {
                endings.insert(id.clone(), self.failure(id, &Fields::parse(&stored).map_err(text)?));
            }
        }
        Ok(endings)
    }

    pub fn target(&self) -> Result<Expanded, String> {
        let (kind, target) = (self.load.str("tgt_type").unwrap_or("glob"), self.load.get("tgt").unwrap_or(Packed::NIL));
        Expanded::read(kind, target, &self.master.config.nodegroups).map_err(text)
    }

    pub fn failure(&self, id: &str, data: &Fields<'_>) -> Option<String> {
        failure(&self.load, self.id, id, data)
    }
}

/// Another function for the minions of `job`, as a part of the work `id`.
pub fn question(job: &[u8], id: &Jid, function: &str, arguments: impl Pack) -> Result<Map, String> {
    let job = Fields::parse(job).map_err(text)?;
    let option = |name| job.get("kwargs").and_then(|options| options.get(name));
    let options = Marks::within(id).put_in(None).with_some("delimiter", option("delimiter"));
    let question = Map::new().with("cmd", "publish").with("fun", function).with("arg", arguments).with("ret", "");
    let question = ["user", "tgt", "tgt_type"].iter().fold(question, |it, name| it.with_some(name, job.get(name)));
    Ok(question.with("kwargs", options.with_some("auth_list", option("auth_list"))))
}

/// Shows why running work makes no progress.
pub fn hold_up(master: &Master, id: &Jid, problem: &str) {
    tracing::warn!("The work {id} is held up: {problem}");
    _ = master.stores.work.change(id, |work| {
        if work.status == Status::Running {
            work.reason = Some(format!("held up: {problem}"));
        }
    });
}

/// `minions` are active, and about to be sent the job.
pub fn mark_unconfirmed(work: &mut Work, minions: &[String]) {
    (work.unconfirmed, work.last_sent) = (minions.to_vec(), Time::now());
}

/// Does nothing unless the minion is active.
pub fn finish(work: &mut Work, id: &str, failure: Option<&str>) {
    work.rollout.unchecked.remove(id);
    if work.turns.finished(id, failure.is_some(), Time::now().seconds()) {
        match failure {
            Some(cause) => _ = work.failed.insert(id.into(), cause.into()),
            None => _ = work.ok.insert(id.into()),
        }
    }
}
