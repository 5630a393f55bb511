//! What runners need of jobs: a place in the cache, and asking minions from inside the daemon.

use std::io;

use super::Jobs;
use super::follow::{Answers, Plan};
use crate::document::Document;
use crate::model::pack::Map;
use crate::model::target::Expanded;
use crate::model::{Jid, MinionId, Packed};
use crate::store::replication::Record;

/// Of a larger result, the job's load, other nodes and `master_job_cache` get an outline without the minions' returns.
const MOST_COPY_BYTES: usize = 8 << 20;

impl Jobs {
    /// Stores a finished runner as Salt's `store_job` does: as a return of the master's id. `ending` is its last event.
    pub fn record_run(&self, jid: &Jid, function: &str, user: &str, ending: &Document) -> Result<(), String> {
        let id = MinionId::new(&self.config.id).map_err(|error| error.to_string())?;
        let copy = ending.load_up_to(MOST_COPY_BYTES)?.unwrap_or_else(|| {
            ending.outline(&format!("Too large to copy; the job cache of {id} has it under job {jid}"))
        });
        let load = || {
            let job = Map::new().with("id", &id).with("tgt", &id).with("jid", jid).with("fun", function);
            job.with("user", user).with("return", &copy)
        };
        self.copy_job(load(), &[]);
        self.copy_return(load);
        if let Some(client) = self.replication.client() {
            self.share_job(jid, &load().finish(), &[], true, false);
            client.post(Record::job_return(jid.as_str(), id.as_str(), load().finish()), None);
        }
        let job = self.cache.job(jid).map_err(|error| error.to_string())?;
        job.record(&load().finish(), Some(&[]), true).map_err(|error| error.to_string())?;
        let pieces = Document::map([("return", ending.clone())]).pieces();
        job.add_return_in_pieces(&id, pieces.map(|piece| piece.map_err(io::Error::other)))
            .map_err(|error| error.to_string())
    }

    /// Runs a function without arguments. Blocks as long as `salt` would wait. Not for a thread of the runtime.
    pub fn ask(&self, target: &Expanded, function: &str, user: &str, plan: &Plan) -> Result<Answers, String> {
        let load = Map::new().with("cmd", "publish").with("tgt", target).with("tgt_type", target.type_name());
        let load = load.with("fun", function).with("arg", Packed::EMPTY_ARRAY).with("ret", "").with("user", user);
        Ok(self.run(&load.finish(), plan)?.unwrap_or_default().answers)
    }

    /// Pings exactly these, if there are any.
    pub fn ping(&self, minions: &[MinionId], user: &str, plan: &Plan) -> Result<Answers, String> {
        if minions.is_empty() {
            return Ok(Answers::new());
        }
        self.ask(&Expanded::list(minions.iter().map(MinionId::to_string).collect()), "test.ping", user, plan)
    }
}
