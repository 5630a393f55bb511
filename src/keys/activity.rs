//! What the daemon has seen of each minion, and the faults it has counted.

use std::net::IpAddr;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use tracing::warn;

use super::Fleet;
use super::presence::Presence;
use crate::host::python::roster::{self, Post};
use crate::model::MinionId;
use crate::model::text::shorten;
use crate::store;
use crate::store::activity::{ActivityFile, Children, FailedReaction, Faults, Highstate, Record, Seen};
use crate::store::pillar_errors::Report;

/// A larger fleet's file is written less often.
const MINIONS_SAVED_PER_SECOND: u64 = 1000;
const MOST_FAILED_REACTIONS: usize = 100;

/// The record behind `master status`, kept in memory and saved now and then.
pub struct Activity {
    file: ActivityFile,
    record: Mutex<Record>,
    has_changed: AtomicBool,
    next_save: Mutex<Instant>,
}

impl Activity {
    pub fn open(cachedir: &Path) -> Self {
        let file = ActivityFile::new(cachedir);
        let old = file.read().inspect_err(|error| warn!("The minions' last contacts are forgotten: {error}"));
        let record = Record { minions: old.unwrap_or_default().minions, ..Record::default() };
        Activity { file, record: Mutex::new(record), has_changed: true.into(), next_save: Instant::now().into() }
    }

    /// Where and when each minion was last heard.
    pub fn last_seen(&self) -> Vec<(MinionId, IpAddr, SystemTime)> {
        let read = |(id, seen): (&String, &Seen)| {
            let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seen.last_contact))?;
            Some((MinionId::new(id).ok()?, seen.last_address.parse().ok()?, time))
        };
        self.record.lock().minions.iter().filter_map(read).collect()
    }

    /// Says whether it is the first since the minion's key was accepted.
    pub fn note_contact(&self, id: &MinionId, address: IpAddr) -> bool {
        let mut is_first = false;
        self.update(id, |seen| {
            is_first = seen.last_contact == 0;
            (seen.last_contact, seen.last_address) = (now(), address.to_canonical().to_string());
        });
        is_first
    }

    /// For one that was run, and not as a trial. One that is older than the last changes nothing.
    pub fn note_highstate(&self, id: &MinionId, run: Highstate) {
        self.update(id, |seen| {
            if seen.last_highstate.as_ref().is_none_or(|last| last.time <= run.time || last.time > now()) {
                seen.last_highstate = Some(run);
            }
        });
    }

    /// Each minion's last, as its age in seconds and whether it succeeded.
    pub fn highstates(&self) -> Vec<(u64, bool)> {
        let minions = &self.record.lock().minions;
        let runs = minions.values().filter_map(|seen| seen.last_highstate.as_ref());
        runs.map(|run| (now().saturating_sub(run.time), run.success)).collect()
    }

    /// `failure` has the event's tag. Without one, the file counts as mended.
    pub fn note_reaction(&self, file: &str, failure: Option<(&str, &Report)>) {
        let mut record = self.record.lock();
        if record.reactions.remove(file).is_some() || failure.is_some() {
            self.has_changed.store(true, Relaxed);
        }
        let Some((tag, error)) = failure else { return };
        record.faults.reactions_failed += 1;
        if record.reactions.len() < MOST_FAILED_REACTIONS {
            record
                .reactions
                .insert(file.into(), FailedReaction { tag: shorten(tag), time: now(), error: error.clone() });
        }
    }

    /// For a new map, which may no longer have their files.
    pub fn forget_reactions(&self) {
        self.record.lock().reactions.clear();
        self.has_changed.store(true, Relaxed);
    }

    pub fn note_children(&self) {
        let children = |(name, post): (String, Post)| {
            (name, Children { pids: Vec::from_iter(post.pids), restarts: post.restarts })
        };
        let python = roster::all().into_iter().map(children).collect();
        let mut record = self.record.lock();
        if record.python != python {
            record.python = python;
            self.has_changed.store(true, Relaxed);
        }
    }

    pub fn count(&self, counter: fn(&mut Faults) -> &mut u64) {
        *counter(&mut self.record.lock().faults) += 1;
        self.has_changed.store(true, Relaxed);
    }

    pub fn save_if_due(&self, fleet: &Fleet, presence: &Presence) -> Result<(), store::Error> {
        let is_due =
            Instant::now() >= *self.next_save.lock() && presence.take_change() | self.has_changed.swap(false, Relaxed);
        if is_due { self.save(fleet, presence) } else { Ok(()) }
    }

    pub fn save(&self, fleet: &Fleet, presence: &Presence) -> Result<(), store::Error> {
        let mut record = {
            let mut record = self.record.lock();
            record.minions.retain(|id, _| fleet.is_accepted(id));
            record.clone()
        };
        let census = presence.census();
        record.connected = census.present.iter().map(|(id, at)| (id.to_string(), at.to_string())).collect();
        record.uncertain = census.uncertain.keys().map(MinionId::to_string).collect();
        *self.next_save.lock() =
            Instant::now() + Duration::from_secs(record.minions.len() as u64 / MINIONS_SAVED_PER_SECOND);
        self.file.write(&record).inspect_err(|_| self.has_changed.store(true, Relaxed))
    }

    fn update(&self, id: &MinionId, change: impl FnOnce(&mut Seen)) {
        let minions = &mut self.record.lock().minions;
        match minions.get_mut(id.as_str()) {
            Some(seen) => change(seen),
            None => change(minions.entry(id.to_string()).or_default()),
        }
        self.has_changed.store(true, Relaxed);
    }
}

fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
