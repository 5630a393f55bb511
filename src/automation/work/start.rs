//! Starting a rollout or a queued job. All that can be refused is refused here, before anything is sent.

use std::time::Duration;

use super::assignment::{Assignment, question};
use super::queue::key_digest;
use super::text;
use crate::access::Rights;
use crate::events::audit;
use crate::master::Master;
use crate::model::batch::Size;
use crate::model::pack::Map;
use crate::model::time::Time;
use crate::model::{Arena, Fields, Jid, MinionId};
use crate::store::work::{Kind, Rollout, Work};
use crate::util::metrics::LIMIT_HITS;
use crate::yaml;

/// Who asks for something to be started, seen or changed.
pub struct Asker<'a> {
    pub master: &'a Master,
    pub user: &'a str,
    /// Packed, as [`Work::author`].
    pub author: &'a [u8],
    pub rights: Rights<'a>,
}

impl<'a> Asker<'a> {
    pub fn new(master: &'a Master, user: &'a str, author: &'a [u8]) -> Result<Self, String> {
        Ok(Asker { master, user, author, rights: master.access.rights_of(author).map_err(text)? })
    }

    /// `job` is a request to publish, without a user.
    pub fn start_rollout(&self, kind: Kind, job: Map, rollout: Rollout) -> Result<Jid, String> {
        Size::parse(&rollout.batch).map_err(|problem| format!("batch: {problem}"))?;
        allowed_failures(&rollout.max_fail, 0).map_err(|problem| format!("max_fail: {problem}"))?;
        let (id, work, _) = self.prepare(kind, job)?;
        if !rollout.check.is_empty() {
            self.rights.authorize(check_job(&work.load, &id, &rollout.check)?).map_err(text)?;
        }
        self.create(id, &Work { rollout, ..work })
    }

    pub fn start_queued(&self, job: Map, span: Duration) -> Result<(Jid, Work), String> {
        if self.master.config.syndics.is_some() {
            return Err(
                "a job cannot be queued under order_masters: the minions below a syndic are not known here".into()
            );
        }
        let (id, mut work, minions) = self.prepare(Kind::Queued, job)?;
        work.expires = Some(Time::now().after(span));
        let target = Assignment::new(self.master, &id, &work)?.target()?;
        let unknown = target.listed().into_iter().filter(|id| !id.is_empty() && !self.master.fleet.is_accepted(id));
        work.missing = unknown.map(|id| (id.into(), "it has no accepted key".into())).collect();
        for id in minions.iter().map(MinionId::to_string) {
            work.keys.extend(key_digest(self.master, &id)?.map(|digest| (id.clone(), digest)));
            work.turns.pending.push_back(id);
        }
        Ok((self.create(id, &work)?, work))
    }

    fn prepare(&self, kind: Kind, job: Map) -> Result<(Jid, Work, Vec<MinionId>), String> {
        let master = self.master;
        let load = job.with("user", self.user).finish();
        let job = self.rights.authorize(Map::copy_of(&Fields::parse(&load).map_err(text)?, &[])).map_err(text)?;
        master.stores.replication.sync_keys().map_err(text)?;
        let minions = master.jobs.expected(&Fields::parse(&job).map_err(text)?)?;
        if minions.is_empty() && master.config.syndics.is_none() {
            return Err("no minions matched the target".into());
        }
        let work = Work { kind, author: self.author.into(), load, last_sent: Time::now(), ..Work::default() };
        Ok((master.jobs.new_jid(), work, minions))
    }

    fn create(&self, id: Jid, work: &Work) -> Result<Jid, String> {
        let store = &self.master.stores.work;
        let most = self.master.config.limits.unfinished_work;
        let ids = store.ids().map_err(text)?;
        let is_unfinished = |id: &&Jid| {
            store.read(id).ok().flatten().is_some_and(|it| it.ended.is_none() && it.kind != Kind::Orchestration)
        };
        if ids.len() >= most && ids.iter().filter(is_unfinished).count() >= most {
            LIMIT_HITS.count("unfinished_work");
            return Err(format!("{most} rollouts and queued jobs are unfinished already (saltern: unfinished_work)"));
        }
        store.create(&id, work).map_err(text)?;
        audit::steered(
            self.user,
            if work.kind == Kind::Queued { "queue" } else { "start" },
            &work.kind.to_string(),
            &id,
        );
        Ok(id)
    }
}

/// `limit` is a number, or a percentage of `minions`.
pub fn allowed_failures(limit: &str, minions: usize) -> Result<u64, &'static str> {
    let allowed = match limit.strip_suffix('%') {
        Some(share) => {
            let share = share.parse::<f64>().ok().filter(|share| (0.0..=100.0).contains(share));
            share.map(|share| (share * minions as f64 / 100.0) as u64)
        }
        None => limit.parse().ok(),
    };
    allowed.ok_or("it must be a number or a percentage, such as 0, 3 or 5%")
}

/// A rollout's health check, for the minions of `job`. `check` is a function and its words.
pub(super) fn check_job(job: &[u8], rollout: &Jid, check: &[String]) -> Result<Map, String> {
    let (function, words) = check.split_first().ok_or("the check names no function")?;
    let arena = Arena::default();
    // The minion reads keywords itself.
    let typed =
        words.iter().map(|word| yaml::keyword(word).map_or_else(|| yaml::argument(&arena, word), |_| arena.str(word)));
    question(job, rollout, function, arena.list(typed))
}
