//! The accepted minions, as an index of `pki_dir`, and the keys that the master shares with them.

mod replication;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use openssl::sha::sha256;
use parking_lot::{Condvar, Mutex, RwLock};
use tracing::{info, warn};

use super::ledger::{Ledger, Member, PublishKey};
use super::round::Round;
use super::signing::Endorsement;
use super::{Error, master, unix_time};
use crate::config::Config;
use crate::events::Events;
use crate::model::MinionId;
use crate::model::pack::Map;
use crate::model::text::hex;
use crate::store::Stores;
use crate::store::keys::{Changes, Status, Watch};
use crate::store::operator::Dropfile;
use crate::store::replication::PositionFile;
use crate::store::state::{self, StateFile};
use crate::util::live::Live;
use crate::util::metrics::LIMIT_HITS;
use crate::wire::crypto::{MasterKey, SharedKey, tidy_pem};

/// A dropfile this soon after a removal is taken to ask for that removal's rotation.
const DROPFILE_LAG: Duration = Duration::from_secs(5);

type Enrolment = (Arc<Member>, Arc<PublishKey>);

/// Look-ups never wait for the disk. Whatever changes the fleet does, and holds `ledger` meanwhile.
pub struct Fleet {
    config: Live<Config>,
    pub(super) stores: Stores,
    pub(super) events: Arc<Events>,
    pub(super) public_pem: String,
    pub(super) endorsement: Option<Endorsement>,
    master: MasterKey,
    session_secret: RwLock<SharedKey>,
    members: RwLock<BTreeMap<MinionId, Arc<Member>>>,
    publish_key: RwLock<Arc<PublishKey>>,
    next_serial: AtomicU64,
    watch: Watch,
    dropfile: Dropfile,
    is_refreshing: AtomicBool,
    ledger: Mutex<Ledger>,
    last_removal: Mutex<Option<Instant>>,
    /// Locked after `ledger`, and never while waiting for the disk.
    round: Mutex<Round>,
    round_ended: Condvar,
}

impl Fleet {
    pub fn open(config: Arc<Config>, stores: Stores, events: Arc<Events>) -> Result<Self, Error> {
        stores.keys.make_directories()?;
        let (master, public_pem) = master::load_or_make(&config, &stores.keys)?;
        let (ledger, inherited) = Ledger::open(StateFile::new(&config.cachedir), &master)?;
        // With several nodes, the publish key is the store's to replace.
        let is_own = stores.replication.is_local();
        let is_inherited = is_own && inherited.publish_key.is_some();
        // A former node knows neither who holds the store's publish key, nor the serials used under it.
        let position = PositionFile::new(&config.cachedir);
        let has_left_store = is_own && position.read().is_some();
        let fleet = Fleet {
            publish_key: RwLock::new(Arc::new(inherited.publish_key.map_or_else(|| PublishKey::fresh(&master), Ok)?)),
            watch: stores.keys.watch()?,
            dropfile: Dropfile::new(&config.cachedir),
            endorsement: Endorsement::of(&config, &public_pem)?,
            config: Live::new(config),
            stores,
            events,
            public_pem,
            master,
            session_secret: inherited.session_secret.into(),
            members: RwLock::default(),
            next_serial: AtomicU64::new(inherited.first_serial),
            is_refreshing: AtomicBool::new(false),
            ledger: Mutex::new(ledger),
            last_removal: Mutex::default(),
            round: Mutex::default(),
            round_ended: Condvar::new(),
        };
        for id in fleet.stores.keys.list(Status::Accepted)?.iter() {
            _ = fleet.load(id);
        }
        let holder_has_left = fleet.restore(&inherited.members);
        let is_asked_for = fleet.is_asked_to_rotate();
        if is_inherited && (holder_has_left || has_left_store || is_asked_for || fleet.publish_key_is_old()) {
            fleet.replace_publish_key(&mut fleet.round.lock())?;
        }
        fleet.round.lock().rotation_is_owed = is_asked_for && !is_own;
        if let Err(error) = fleet.save(&mut fleet.ledger.lock())
            && is_own
        {
            warn!("Every minion will sign in again, since the master's state is not saved yet: {error}");
            // The next start would use the same serials under the same key, and minions would drop its jobs.
            fleet.replace_publish_key(&mut fleet.round.lock())?;
        } else if has_left_store {
            _ = position.remove().inspect_err(|error| warn!("The next start rotates the publish key again: {error}"));
        }
        Ok(fleet)
    }

    pub fn configure(&self, config: Arc<Config>) {
        self.config.replace(config);
    }

    /// A state whose folder cannot be listed is left out.
    pub fn key_counts(&self) -> Vec<(&'static str, usize)> {
        let others = [("pending", Status::Pending), ("rejected", Status::Rejected), ("denied", Status::Denied)];
        let others =
            others.into_iter().filter_map(|(name, status)| Some((name, self.stores.keys.list(status).ok()?.len())));
        let accepted = self.members.read().len();
        [("accepted", accepted)].into_iter().chain(others).collect()
    }

    pub fn master(&self) -> &MasterKey {
        &self.master
    }

    /// Sorted.
    pub fn accepted(&self) -> Vec<MinionId> {
        self.members.read().keys().cloned().collect()
    }

    pub fn is_accepted(&self, id: &str) -> bool {
        self.members.read().contains_key(id)
    }

    /// The key for the next publication, and its serial. Callers keep publications in the order of their calls.
    pub fn next_publication(&self) -> (SharedKey, u64) {
        let mut round = self.round.lock();
        round.note_publication();
        (self.publish_key().key.clone(), self.next_serial.fetch_add(1, Relaxed))
    }

    /// Whether every finished change to the accepted keys is in the index. Never waits for the disk.
    pub fn is_current(&self) -> bool {
        self.watch.is_quiet() && !self.is_refreshing.load(SeqCst)
    }

    /// Brings the index up to date, and replaces the publish key if a minion that knew it has gone.
    pub fn refresh(&self) -> Result<(), Error> {
        if self.is_current() {
            return Ok(());
        }
        let mut ledger = self.ledger.lock();
        self.is_refreshing.store(true, SeqCst);
        let outcome = self.changed_ids().and_then(|ids| self.reload(&mut ledger, &ids));
        self.is_refreshing.store(false, SeqCst);
        outcome
    }

    /// Catches keys added or removed without notice, as by another machine on a network file system.
    pub fn compare_with_disk(&self) -> Result<(), Error> {
        let mut ledger = self.ledger.lock();
        self.watch.renew()?;
        let listed = BTreeSet::from_iter(self.stores.keys.list(Status::Accepted)?);
        self.reload(&mut ledger, &(&listed ^ &BTreeSet::from_iter(self.accepted())))
    }

    /// Does any rotation that is due. It comes before each publication, since one just after would lose the job.
    /// Waits, for at most `rotation_hold_seconds`, while minions still sign in after the rotation before.
    pub fn rotate_if_due(&self) -> Result<(), Error> {
        self.refresh()?;
        let mut ledger = self.ledger.lock();
        let is_done = || self.last_removal.lock().take().is_some_and(|time| time.elapsed() < DROPFILE_LAG);
        if self.is_asked_to_rotate() && !is_done() || self.publish_key_is_old() {
            self.round.lock().rotation_is_owed = true;
        }
        if let Some(client) = self.stores.replication.client() {
            drop(ledger);
            return self.settle_publish_key(client).map(drop);
        }
        while self.rotate_if_owed(&mut ledger)? {
            drop(ledger);
            let mut round = self.round.lock();
            if let Some(end) = round.held_until(self.longest_hold()) {
                let has_timed_out = self.round_ended.wait_until(&mut round, end).timed_out();
                LIMIT_HITS.of(&["rotation_hold_seconds"]).inc_by(has_timed_out.into());
            }
            drop(round);
            ledger = self.ledger.lock();
        }
        Ok(())
    }

    /// Makes the state file safe from a power cut, and mends it after a failed write.
    pub fn sync(&self) -> Result<(), Error> {
        let mut ledger = self.ledger.lock();
        if ledger.file.is_whole() { Ok(ledger.file.sync()?) } else { self.save(&mut ledger) }
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.get()
    }

    pub(super) fn member(&self, id: &str) -> Option<Arc<Member>> {
        self.members.read().get(id).cloned()
    }

    /// It changes with each rotation.
    pub fn publish_key_digest(&self) -> [u8; 32] {
        sha256(self.publish_key().key.text().expose())
    }

    pub(super) fn publish_key(&self) -> Arc<PublishKey> {
        self.publish_key.read().clone()
    }

    /// A session key is good for the half of `publish_session` in which it is given out, and for the next.
    /// `age` is 0 or 1. Each minion's halves start at a time of its own, which spreads the sign-ins.
    pub(super) fn session_key(&self, member: &Member, now: u64, age: u64) -> SharedKey {
        let offset = u64::from(u32::from_le_bytes(std::array::from_fn(|index| member.digest[index])));
        let half = self.config().publish_session.as_secs().div_ceil(2);
        let epoch = (now + offset).checked_div(half).map_or(0, |epoch| epoch.wrapping_sub(age));
        self.session_secret
            .read()
            .derive(&[&epoch.to_be_bytes()[..], &member.digest, member.id.as_str().as_bytes()].concat())
    }

    /// Notes that the minion is about to learn the publish key. `None` unless `pem` is still its accepted key.
    pub(super) fn enrol(&self, id: &MinionId, pem: &str) -> Result<Option<Enrolment>, Error> {
        let mut ledger = self.ledger.lock();
        let digest = sha256(pem.as_bytes());
        let known = || self.member(id.as_str()).filter(|member| member.digest == digest);
        if known().is_none() {
            self.reload(&mut ledger, &BTreeSet::from([id.clone()]))?;
        }
        let Some(member) = known() else { return Ok(None) };
        if !member.holds_publish_key.swap(true, Relaxed) {
            append(&mut ledger, &member);
        }
        member.is_starting.store(true, Relaxed);
        self.stop_awaiting(id);
        Ok(Some((member, self.publish_key())))
    }

    pub(super) fn save_version_of(&self, member: &Member) {
        if member.on_version_3.load(Relaxed) && !member.version_is_saved.swap(true, Relaxed) {
            append(&mut self.ledger.lock(), member);
        }
    }

    /// Says whether a minion that holds the publish key has lost its own key since the records were written.
    fn restore(&self, records: &[state::Member]) -> bool {
        let mut holder_has_left = false;
        for record in records {
            match self.member(&record.id).filter(|member| hex(&member.digest) == record.key) {
                Some(member) => member.restore(record),
                None => holder_has_left |= record.holds_publish_key,
            }
        }
        holder_has_left
    }

    fn changed_ids(&self) -> Result<BTreeSet<MinionId>, Error> {
        match self.watch.take_changes() {
            Changes::Only(ids) => Ok(ids),
            Changes::Unknown => {
                self.watch.renew()?;
                Ok(self.stores.keys.list(Status::Accepted)?.into_iter().chain(self.accepted()).collect())
            }
        }
    }

    fn reload(&self, ledger: &mut Ledger, ids: &BTreeSet<MinionId>) -> Result<(), Error> {
        let gone: Vec<_> = ids.iter().filter_map(|id| self.load(id)).collect();
        for member in gone.iter() {
            self.stop_awaiting(&member.id);
        }
        if self.config().rotate_aes_key && !gone.is_empty() {
            *self.last_removal.lock() = Some(Instant::now());
            let has_lost_holder = gone.iter().any(|member| member.holds_publish_key.load(Relaxed));
            self.round.lock().rotation_is_owed |= has_lost_holder && self.stores.replication.is_local();
        }
        // One that still holds the key keeps its record, so that the next start rotates.
        for member in gone.iter().filter(|member| member.on_version_3.swap(false, Relaxed)) {
            append(ledger, member);
        }
        if self.stores.replication.is_local() { self.rotate_if_owed(ledger).map(drop) } else { Ok(()) }
    }

    fn stop_awaiting(&self, id: &MinionId) {
        if self.round.lock().stop_awaiting(id) {
            self.round_ended.notify_all();
        }
    }

    fn longest_hold(&self) -> Duration {
        self.config().limits.rotation_hold_seconds
    }

    /// Reads one minion's key into the index. Gives the member that this removes or replaces.
    fn load(&self, id: &MinionId) -> Option<Arc<Member>> {
        let read = || -> Result<_, Error> {
            let pem = self.stores.keys.read(Status::Accepted, id)?;
            Ok(pem.map(|pem| Member::new(id.clone(), &tidy_pem(&pem))).transpose()?)
        };
        let found = read().inspect_err(|error| warn!("The accepted key of {id} is left out: {error}"));
        let mut members = self.members.write();
        match found.ok().flatten() {
            Some(new) if members.get(id).is_some_and(|old| old.digest == new.digest) => None,
            Some(new) => members.insert(id.clone(), Arc::new(new)),
            None => members.remove(id),
        }
    }

    fn is_asked_to_rotate(&self) -> bool {
        self.dropfile.take().unwrap_or_else(|error| {
            warn!("The request for a new publish key is heeded, but stays: {error}");
            true
        })
    }

    fn publish_key_is_old(&self) -> bool {
        let lifetime = self.config().publish_session.as_secs();
        // One from the future would outlive its time by as much as the clock has stepped back.
        lifetime > 0 && unix_time().as_secs().abs_diff(self.publish_key().made) >= lifetime
    }

    /// Says whether the rotation is still owed, because it is held.
    fn rotate_if_owed(&self, ledger: &mut Ledger) -> Result<bool, Error> {
        let mut round = self.round.lock();
        if !round.rotation_is_owed || round.held_until(self.longest_hold()).is_some() {
            return Ok(round.rotation_is_owed);
        }
        self.replace_publish_key(&mut round)?;
        drop(round);
        self.events.fire("key", || Map::new().with("rotate_aes_key", true));
        // The new key is in force even if it cannot be saved; `sync` tries again.
        _ = self.save(ledger).inspect_err(|error| warn!("The new publish key is not saved yet: {error}"));
        Ok(false)
    }

    fn replace_publish_key(&self, round: &mut Round) -> Result<(), Error> {
        let fresh = Arc::new(PublishKey::fresh(&self.master)?);
        *self.publish_key.write() = fresh;
        let members = self.members.read();
        let holders = members.values().filter(|member| member.holds_publish_key.swap(false, Relaxed));
        round.note_rotation(holders.map(|member| member.id.clone()));
        info!("Rotated the publish key");
        Ok(())
    }

    fn save(&self, ledger: &mut Ledger) -> Result<(), Error> {
        let members: Vec<_> = self.members.read().values().cloned().collect();
        ledger.save(&self.publish_key(), self.next_serial.load(Relaxed), &members)
    }
}

/// A full disk must not keep minions out; `Fleet::sync` writes the whole file once it can.
fn append(ledger: &mut Ledger, member: &Member) {
    if let Err(error) = ledger.file.append(&member.record()) {
        warn!("The sign-in of {} is not saved yet: {error}", member.id);
    }
}
