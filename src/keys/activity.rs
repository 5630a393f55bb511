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
use crate::model::text::shorten;
use crate::model::{Fields, MinionId, Packed};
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

    /// Takes note of a return, if it is that of a highstate that was run, and not as a trial.
    pub fn note_return(&self, id: &MinionId, jid: &str, load: &Fields<'_>) {
        if !is_highstate(load) {
            return;
        }
        let result = load.get("return").unwrap_or(Packed::NIL);
        let mut run = Highstate { jid: jid.into(), time: now(), success: false, states: 0, changed: 0, failed: 0 };
        let mut has_results = false;
        for (_, state) in result.entries() {
            run.states += 1;
            for (name, value) in state.entries() {
                match name.bytes() {
                    Some(b"result") => {
                        has_results = true;
                        run.failed += u64::from(!value.is_truthy());
                    }
                    Some(b"changes") => run.changed += u64::from(value.is_truthy()),
                    _ => {}
                }
            }
        }
        if !has_results && was_not_run(result) {
            return;
        }
        run.success = run.failed == 0 && !load.flag("retcode") && result.is_map();
        self.update(id, |seen| seen.last_highstate = Some(run));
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

fn is_highstate(load: &Fields<'_>) -> bool {
    let arguments = || load.get("fun_args").into_iter().flat_map(Packed::items);
    let is_set = |name: &str| {
        arguments().any(|argument| match argument.str().and_then(|word| word.split_once('=')) {
            Some((keyword, value)) => keyword == name && !value.eq_ignore_ascii_case("false"),
            None => argument.get(name).is_some_and(Packed::is_truthy),
        })
    };
    let is_positional =
        |argument: Packed<'_>| !argument.is_map() && argument.str().is_none_or(|word| !word.contains('='));
    match load.str("fun") {
        _ if is_set("test") || is_set("mock") => false,
        // Its first parameter is `test`.
        Some("state.highstate") => {
            !arguments().find(|argument| is_positional(*argument)).is_some_and(Packed::is_truthy)
        }
        Some("state.apply") => !is_set("mods") && !arguments().any(is_positional),
        _ => false,
    }
}

/// The minion declined: another state run is under way (Salt's `state.running`), highstates are disabled, or the run
/// was queued. Only the first has no mark but its words.
fn was_not_run(result: Packed<'_>) -> bool {
    let is_conflict = |line: Packed<'_>| {
        line.str().is_some_and(|line| line.starts_with("The function \"") && line.contains("\" is running as PID "))
    };
    result.items().next().is_some_and(is_conflict)
        || result.get("comment").and_then(Packed::str) == Some("Disabled")
        || result.get("queued").is_some_and(Packed::is_truthy)
}

fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
