//! The round of sign-ins that follows a rotation. A minion that cannot open a job signs in and tries once more,
//! so another rotation before it has done so would lose the job.
//!
//! A rotation fills the round with the minions that had the old key. The first job under the new key starts its clock.
//! It ends when all of them have signed in or its time is up, and a rotation that was asked for meanwhile is owed until
//! then.

use std::time::{Duration, Instant};

use foldhash::HashSet;

use crate::model::MinionId;

/// The minions that have yet to sign in since the last rotation.
#[derive(Default)]
pub struct Round {
    /// Those that had an earlier publish key, and lack this one.
    awaited: HashSet<MinionId>,
    /// The first publication under this key, which is what makes them sign in.
    started: Option<Instant>,
    /// Minions sign in on other nodes too, so this one cannot tell when all have.
    is_shared: bool,
    pub rotation_is_owed: bool,
}

impl Round {
    pub fn note_rotation(&mut self, former_holders: impl Iterator<Item = MinionId>) {
        self.awaited.extend(former_holders);
        (self.started, self.rotation_is_owed) = (None, false);
    }

    pub fn note_shared_rotation(&mut self) {
        (self.started, self.rotation_is_owed, self.is_shared) = (None, false, true);
    }

    pub fn note_publication(&mut self) {
        self.started.get_or_insert_with(Instant::now);
    }

    /// It has signed in, or left the fleet. Says whether it was the last.
    pub fn stop_awaiting(&mut self, id: &MinionId) -> bool {
        self.awaited.remove(id) && self.awaited.is_empty()
    }

    /// When the key may be replaced at the latest, or `None` if it may be now.
    pub fn held_until(&self, longest: Duration) -> Option<Instant> {
        self.started?
            .checked_add(longest)
            .filter(|end| (self.is_shared || !self.awaited.is_empty()) && Instant::now() < *end)
    }
}
