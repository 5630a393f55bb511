//! The events that a syndic forwards. Each is fired below `syndic/<id>/`, and most also under their own tag.
//!
//! In Salt 3008: `salt.daemons.masterapi.RemoteFuncs._minion_event`, `salt.master.AESFuncs._handle_minion_event`.

use tracing::warn;

use super::returns::ids_in;
use super::{Forwarded, Refusal, Syndic};
use crate::events::{Sending, Source, tags};
use crate::jobs::Jobs;
use crate::jobs::publish::Error;
use crate::model::pack::Map;
use crate::model::text::shorten;
use crate::model::{CREDENTIALS, Fields, Jid, MinionId, Packed};
use crate::store::job_history::JobHistory;
use crate::store::syndics::Standing;

const PREFIX: &str = "syndic/";
/// Under their own tags, the lower master's events of these kinds would pass for ours.
const NEVER_REPEATED: [&str; 7] =
    ["salt/key", "salt/run/", "salt/wheel/", "salt/cloud/", "salt/cluster/", "salt/batch/", "saltern/"];

impl Jobs {
    /// Looks at every `_minion_event` first. Says whether it was a syndic's batch, and so is dealt with.
    pub fn take_forwarded_events(&self, id: &MinionId, sending: Sending, load: &Fields<'_>) -> Result<bool, Refusal> {
        let is_own_start = |tag: &str, family: &str| tag == format!("salt/{family}/{id}/start");
        let Some(batch) = load.get("events") else {
            match load.str("tag").unwrap_or_default() {
                tag if is_own_start(tag, "syndic") => self.note_syndic_start(id),
                tag if is_own_start(tag, "minion") => self.note_minion(id),
                tag if tag.starts_with(PREFIX) && self.config.syndics.is_some() => return Err(Refusal::NotSyndic),
                _ => {}
            }
            return Ok(false);
        };
        // Salt's client learns from these tags whom to wait for.
        let is_forwarded = load.str("pretag").is_some_and(|pretag| format!("{pretag}/").starts_with(PREFIX))
            || batch.items().any(|event| tag_of(event).is_some_and(|tag| tag.starts_with(PREFIX)));
        if !is_forwarded || self.config.syndics.is_none() {
            return Ok(false);
        }
        let syndic = self.syndic(id)?;
        for event in batch.items() {
            let data = Fields::parse(event.get("data").unwrap_or(event).raw());
            match (tag_of(event).filter(|tag| tags::is_sound(id, tag)), data) {
                (Some(tag), Ok(data)) => self.take_forwarded_event(&syndic, sending, tag, &data),
                _ => {
                    warn!("Dropped an event from the syndic {id}: it needs a tag, and data that is a map of text keys")
                }
            }
        }
        Ok(true)
    }

    fn take_forwarded_event(&self, syndic: &Syndic, sending: Sending, tag: &str, data: &Fields<'_>) {
        if let (Some(minions), Some(Ok(jid))) = (data.get("minions"), data.str("jid").map(Jid::new))
            && let Err(error) = self.add_minions(syndic, &jid, &ids_in(Some(minions)))
        {
            warn!("The minions of job {jid} below the syndic {} are not stored: {error}", syndic.id);
        }
        // Salt's refusal of a job repeats the request, with the lower master's root key.
        let is_refusal = tag.contains("salt/job/") && tag.ends_with("/error");
        let withheld = [&["_stamp", "tok"][..], if is_refusal { &CREDENTIALS } else { &[] }].concat();
        let prefixed = format!("{PREFIX}{}/{tag}", syndic.id);
        for tag in self.is_repeated(syndic, tag, data).then_some(tag).into_iter().chain([prefixed.as_str()]) {
            let source = Source { minion: &Forwarded::of(&syndic.id), sending: Some(sending) };
            if let Err(refusal) = self.events.fire_at_pace_of(source, tag, || Map::copy_of(data, &withheld)) {
                warn!("Dropped the event '{}' from the syndic {}: {refusal}", shorten(tag), syndic.id);
            }
        }
    }

    /// Whether it is fired under its own tag too. A self-declared syndic may use only the tags of the minions below it.
    fn is_repeated(&self, syndic: &Syndic, tag: &str, data: &Fields<'_>) -> bool {
        if syndic.standing == Standing::SelfDeclared {
            let owner = tags::owner(syndic.id.as_str(), tag).filter(|_| !tag.starts_with(PREFIX));
            return owner.is_some_and(|owner| {
                [Some(owner), data.str("id")].into_iter().flatten().all(|id| self.may_speak_for(syndic, id))
            });
        }
        let stage = tag.strip_prefix("salt/job/").and_then(|rest| rest.split('/').nth(1));
        !matches!(stage, Some("new" | "publish" | "ret" | "return"))
            && !NEVER_REPEATED.iter().any(|start| tag.starts_with(start))
    }

    fn add_minions(&self, syndic: &Syndic, jid: &Jid, minions: &[MinionId]) -> Result<(), Error> {
        if !self.config.job_cache {
            return Ok(());
        }
        let job = self.cache.job(jid)?;
        job.add_minions_below(&syndic.id, minions)?;
        if !self.replication.is_local() {
            let stored = JobHistory::new(&self.config.cachedir, self.config.hash_type).job(jid)?;
            if let Some(load) = stored.load()? {
                let all = Vec::from_iter(stored.targeted()?.iter().filter_map(|id| MinionId::new(id).ok()));
                self.share_job(jid, &load, &all, job.keeps_returns(), false);
            }
        }
        Ok(())
    }
}

fn tag_of(event: Packed<'_>) -> Option<&str> {
    event.get("tag")?.str()
}
