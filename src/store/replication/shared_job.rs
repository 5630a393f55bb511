//! A job's record on a node's disk. It is put together from records of several streams and nodes, which come in any order.

use parking_lot::Mutex;

use super::MAX_RECORD_BYTES;
use crate::model::pack::Map;
use crate::model::{CREDENTIALS, Fields, MinionId, Packed};
use crate::store::disk::{self, Error};
use crate::store::jobs::Job;

/// The map in a job's load that holds what Salt does not know.
const OURS: &str = "saltern";
const FORMAT: i64 = 1;
/// In that map: for each node that did not send the job, the cause.
const UNSENT: &str = "unsent";

/// A load is read, changed and written again.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

/// `body` is that of a job's record. What is known of nodes that did not send the job stays.
pub fn write(job: &Job<'_>, body: &Fields<'_>) -> Result<(), Error> {
    let load = body.get("load").ok_or_else(|| Error::unusable(job.directory(), "the store's job has no load"))?;
    let minions =
        body.get("minions").map(|ids| Vec::from_iter(ids.items().filter_map(|id| MinionId::new(id.str()?).ok())));
    let _turn = ONE_AT_A_TIME.lock();
    let is_guessed = load.get("cmd").and_then(Packed::str) == Some("_return");
    if is_guessed && job.is_recorded() {
        return Ok(());
    }
    let earlier = read_load(job)?;
    let merged =
        earlier.as_deref().and_then(unsent_in).map(|unsent| with_unsent(load.raw(), Map::copy_of(&unsent, &[])));
    job.record(merged.as_deref().unwrap_or(load.raw()), minions.as_deref(), body.flag("keeps_returns"))
}

pub fn note_unsent(job: &Job<'_>, node: &str, cause: &str) -> Result<(), Error> {
    let _turn = ONE_AT_A_TIME.lock();
    let load = read_load(job)?.unwrap_or_default();
    let unsent = Map::copy_of(&unsent_in(&load).unwrap_or_default(), &[node]).with(node, cause);
    job.record(&with_unsent(&load, unsent), None, true)
}

fn read_load(job: &Job<'_>) -> Result<Option<Vec<u8>>, Error> {
    disk::read(&job.directory().join(".load.p"), MAX_RECORD_BYTES as u64)
}

fn unsent_in(load: &[u8]) -> Option<Fields<'_>> {
    Fields::parse(Packed::parse(load).ok()?.get(OURS)?.get(UNSENT)?.raw()).ok()
}

fn with_unsent(load: &[u8], unsent: Map) -> Vec<u8> {
    let load = Fields::parse(load).unwrap_or_default();
    let ours = match load.get(OURS).and_then(|ours| Fields::parse(ours.raw()).ok()) {
        Some(ours) => Map::copy_of(&ours, &[UNSENT]),
        None => Map::new().with("format", FORMAT),
    };
    Map::copy_of(&load, &[OURS]).with(OURS, ours.with(UNSENT, unsent)).finish()
}

/// A job's record as Salt stores it, less its passwords, tokens and root key, and less the fields `also`.
pub fn without_credentials(load: &[u8], also: &[&str]) -> Map {
    let load = Packed::parse(load).unwrap_or(Packed::EMPTY_MAP);
    let kept = load.entries().filter_map(|(name, value)| Some((name.str()?, value)));
    let kept = kept.filter(|(name, _)| !CREDENTIALS.contains(name) && *name != "tok" && !also.contains(name));
    let add = |job: Map, (name, value): (&str, Packed<'_>)| match Fields::parse(value.raw()) {
        Ok(options) if name == "kwargs" => job.with(name, Map::copy_of(&options, &CREDENTIALS)),
        _ => job.with(name, value),
    };
    kept.fold(Map::new(), add)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Jid;
    use crate::store::jobs::JobCache;

    #[test]
    fn the_order_of_its_records_does_not_change_a_job() {
        let body =
            |cmd: &str| Map::new().with("load", Map::new().with("cmd", cmd)).with("keeps_returns", true).finish();
        let orders =
            [["publish", "_return", "unsent"], ["_return", "unsent", "publish"], ["unsent", "publish", "_return"]];
        for order in orders {
            let cachedir = tempfile::tempdir().unwrap();
            let cache = JobCache::new(cachedir.path(), "sha256");
            let job = cache.job(&Jid::new("20260101120000123456").unwrap()).unwrap();
            for step in order {
                match step {
                    "unsent" => note_unsent(&job, "east", "it was late").unwrap(),
                    cmd => write(&job, &Fields::parse(&body(cmd)).unwrap()).unwrap(),
                }
            }
            let load = read_load(&job).unwrap().unwrap();
            assert_eq!(Fields::parse(&load).unwrap().str("cmd"), Some("publish"), "{order:?}");
            assert_eq!(unsent_in(&load).unwrap().str("east"), Some("it was late"), "{order:?}");
        }
    }
}
