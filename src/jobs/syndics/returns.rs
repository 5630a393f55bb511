//! The returns that a syndic forwards: those of many minions and jobs in one request.
//!
//! In Salt 3007: `salt.master.AESFuncs._syndic_return`.

use tracing::warn;

use super::{Forwarded, Refusal, Syndic};
use crate::jobs::publish::Error;
use crate::jobs::{Jobs, Receipt, commits};
use crate::model::pack::{Map, Verbatim};
use crate::model::text::shorten;
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::store::replication::shared_job::without_credentials;

/// What a syndic says once for a job, and a minion says in its return.
const OF_THE_JOB: [&str; 3] = ["fun", "out", "master_id"];
const OF_THE_MINION: [&str; 4] = ["return", "retcode", "success", "fun_args"];

impl Jobs {
    /// One return that is refused does not hold up the others, and gets no receipt.
    pub fn take_forwarded_returns(&self, syndic: &Syndic, request: &Fields<'_>) -> Vec<Receipt> {
        self.mark(syndic);
        let refuse = |what: &str, reason: &dyn std::fmt::Display| {
            warn!("Refused {what} from the syndic {}: {reason}", syndic.id);
        };
        let mut receipts = Vec::new();
        for job in request.get("load").unwrap_or(Packed::NIL).items().map(|job| Fields::parse(job.raw())) {
            let Some((returns, job)) = job.ok().and_then(|job| Some((job.get("return")?, job))) else {
                refuse("the returns of a job", &Error::Field("return"));
                continue;
            };
            if let Err(error) = self.record_job_from_below(&job) {
                warn!("A job from below the syndic {} is not stored: {error}", syndic.id);
            }
            for (id, outcome) in returns.entries() {
                let id = id.str().unwrap_or_default();
                match self.take_forwarded_return(syndic, &job, id, outcome) {
                    Ok(receipt) => receipts.push(receipt),
                    Err(reason) => refuse(&format!("the return of '{}'", shorten(id)), &reason),
                }
            }
        }
        receipts
    }

    fn take_forwarded_return(
        &self,
        syndic: &Syndic,
        job: &Fields<'_>,
        id: &str,
        outcome: Packed<'_>,
    ) -> Result<Receipt, Box<dyn std::error::Error>> {
        let id = MinionId::new(id)?;
        if !self.may_speak_for(syndic, id.as_str()) {
            return Err(Refusal::OwnMinion(id).into());
        }
        let outcome = Fields::parse(outcome.raw())?;
        let load = Map::new().with("cmd", "_return").with_some("jid", job.get("jid"));
        let load = OF_THE_JOB.iter().fold(load, |load, name| load.with_some(name, job.get(name)));
        let as_sent = |name| outcome.raw(name).map(|value| Verbatim(value.raw()));
        let load = OF_THE_MINION.iter().fold(load, |load, name| load.with_some(name, as_sent(name))).finish();
        Ok(self.take_return(&Forwarded::of(&id), &Fields::parse(&load)?)?)
    }

    /// The lower master's record comes with a job's first return. It counts only for a job that began down there.
    fn record_job_from_below(&self, job: &Fields<'_>) -> Result<(), Error> {
        let theirs = job.get("load").filter(|load| load.is_truthy()).and_then(|load| Fields::parse(load.raw()).ok());
        let (Some(theirs), Some(Ok(jid))) = (theirs, job.str("jid").map(Jid::new)) else { return Ok(()) };
        let stored = self.cache.job(&jid)?;
        if !self.config.job_cache || stored.is_recorded() {
            return Ok(());
        }
        let minions = ids_in(theirs.get("Minions"));
        let load = job.get("load").unwrap_or(Packed::EMPTY_MAP).raw();
        let record = without_credentials(load, &["Minions", "jid", commits::FIELD]).with("jid", &jid).finish();
        self.share_job(&jid, &record, &minions, true, true);
        self.copy_job(Verbatim(&record), &minions);
        Ok(stored.record(&record, Some(&minions), true)?)
    }
}

pub(super) fn ids_in(list: Option<Packed<'_>>) -> Vec<MinionId> {
    list.into_iter().flat_map(Packed::items).filter_map(|id| MinionId::new(id.str()?).ok()).collect()
}
