//! What minions send back: stored first, then announced.
//!
//! In Salt 3007: `salt.master.AESFuncs._return`, `salt.utils.job.store_job`.

use tracing::{info, warn};

use super::publish::Error;
use super::state_runs::StateRun;
use super::{Jobs, Pending, commits};
use crate::events::pace::TooFast;
use crate::events::{ProvenMinion, Source, WITHHELD};
use crate::history::Origin;
use crate::model::pack::{Map, Pack, Verbatim};
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::util::metrics::RETURNS;

/// The functions whose failed states each get events of their own.
const STATE_RUNS: [&str; 2] = ["state.sls", "state.highstate"];

/// Only a return that is as safe as the configuration asks is acknowledged.
pub enum Receipt {
    Kept,
    OnlyAnnounced,
    /// The other nodes do not have it yet.
    Pending(Pending),
}

impl Jobs {
    /// A return that cannot be stored is still announced, so that whoever waits for it is served.
    pub fn take_return(&self, minion: &dyn ProvenMinion, load: &Fields<'_>) -> Result<Receipt, Error> {
        let id = minion.id();
        self.note_minion(id);
        // It may be long, so its texts get their types only once.
        let result = load.raw("return").ok_or(Error::Field("return"))?.packed();
        let named = load.str("jid").ok_or(Error::Field("jid"))?;
        let jid = match named {
            "nocache" => None,
            "req" => Some(self.jid_for(id, load)?),
            jid => Some(Jid::new(jid)?),
        };
        let jid_text = jid.as_ref().map_or(named, Jid::as_str);
        let outline = || describe(id, jid_text, load, named == "req");
        let whole = || outline().with("return", Verbatim(&result));
        let run = self.state_run(id, &jid.clone().unwrap_or_else(|| self.new_jid()), load, None);
        let store = |jid| self.store_return(id, jid, load, &result, run.as_ref(), outline);
        let stored = jid.as_ref().filter(|_| self.config.job_cache).map(store);
        if stored.is_some() {
            if named == "req" && self.has_returner() {
                self.copy_job(whole(), std::slice::from_ref(id));
            }
            self.copy_return(whole);
        }
        RETURNS.count(if let Some(Err(_)) = stored { "not_stored" } else { "ok" });
        if let Some(Err(error)) = &stored {
            warn!("The return of {id} for job {jid_text} is not stored: {error}");
            self.activity.count(|faults| &mut faults.returns_not_stored);
        }
        let origin = if let Some(Ok(())) = stored { Origin::Stored } else { Origin::Unstored };
        let own_record = run.as_ref().and_then(StateRun::own_record);
        run.into_iter().for_each(|run| self.note_state_run(run, origin));
        self.watch.note(jid_text, id, load);
        info!("{id} returned job {jid_text}");
        let is_kept =
            || stored.is_some() && jid.iter().flat_map(|jid| self.cache.job(jid)).all(|job| job.keeps_returns());
        let pending = match self.replication.client() {
            Some(client) if is_kept() => {
                Some(self.share_return(client, jid_text, id, whole().with_some(commits::FIELD, own_record)))
            }
            _ => None,
        };
        if pending.is_none() {
            self.events.fire(&format!("salt/job/{jid_text}/ret/{id}"), whole);
        }
        if let Err(refusal) = self.announce_failed_states(minion, jid_text, load) {
            warn!("Dropped the events for failed states in job {jid_text} of {id}: {refusal}");
        }
        Ok(match (pending, stored) {
            (Some(pending), _) => Receipt::Pending(pending),
            (None, Some(Err(_))) => Receipt::OnlyAnnounced,
            (None, _) => Receipt::Kept,
        })
    }

    fn jid_for(&self, id: &MinionId, load: &Fields<'_>) -> Result<Jid, Error> {
        let request = [id.as_str().as_bytes(), b"/", load.bytes("nonce").unwrap_or_default()].concat();
        self.assigned.get_or_make(&request, || Ok((self.new_jid(), 48)))
    }

    fn store_return(
        &self,
        id: &MinionId,
        jid: &Jid,
        load: &Fields<'_>,
        result: &[u8],
        run: Option<&StateRun>,
        outline: impl Fn() -> Map,
    ) -> Result<(), Error> {
        let job = self.cache.job(jid)?;
        if !job.is_recorded() {
            let served = run.map_or_else(|| self.commits(load.get("fun_args")), |run| run.summary.commits.clone());
            // With the return last, a list of jobs need not read it.
            let record = outline().with(commits::FIELD, commits::record(&served));
            let record = record.with("return", Verbatim(result)).finish();
            let minions = std::slice::from_ref(id);
            let keeps_returns = !load.flag("nocache");
            self.share_job(jid, &record, minions, keeps_returns, true);
            job.record(&record, Some(minions), keeps_returns)?;
        }
        Ok(job.add_result(id, Some(Verbatim(result)), load, run.and_then(StateRun::own_record))?)
    }

    fn announce_failed_states(&self, minion: &dyn ProvenMinion, jid: &str, load: &Fields<'_>) -> Result<(), TooFast> {
        let function = load.str("fun").filter(|function| STATE_RUNS.contains(function) && load.flag("retcode"));
        let (Some(function), Some(states)) = (function, load.get("return")) else { return Ok(()) };
        let source = Source { minion, sending: None };
        for (name, state) in states.entries() {
            let (Some(name), Ok(state)) = (name.str(), Fields::parse(state.raw())) else { continue };
            if state.get("result").is_none_or(Packed::is_truthy) {
                continue;
            }
            let mut parts = name.split("_|-");
            let kind = format!("{}.{}", parts.next().unwrap_or_default(), parts.last().unwrap_or_default());
            let replaced = [&WITHHELD[..], &["retcode", "jid", "success", "return", "fun", "user"]].concat();
            let data = || Map::copy_of(&state, &replaced).with("retcode", load.get("retcode"));
            self.events.fire_for(source, &kind, data)?;
            self.events.fire_at_pace_of(
                source,
                &format!("salt/job/{jid}/sub/{}/error/{function}", minion.id()),
                || {
                    let data = data().with("jid", jid).with("id", minion.id()).with("success", false);
                    data.with("return", format!("Error: {kind}"))
                        .with("fun", function)
                        .with_some("user", load.get("user"))
                },
            )?;
        }
        Ok(())
    }
}

/// What listeners see of a return beside the result. A minion's own job is made to look as if it had been sent to it.
fn describe(id: &MinionId, jid: &str, load: &Fields<'_>, is_own_job: bool) -> Map {
    let replaced: &[&str] = if is_own_job { &["jid", "arg", "tgt", "tgt_type"] } else { &["jid"] };
    let left_out = [&WITHHELD[..], replaced, &["return", commits::FIELD]].concat();
    let map = Map::copy_of(load, &left_out).with("id", id).with("jid", jid);
    if !is_own_job {
        return map;
    }
    let arguments = load.get("arg").or(load.get("fun_args")).unwrap_or(Packed::EMPTY_ARRAY);
    map.with("arg", arguments).with("tgt_type", "glob").with("tgt", id)
}
