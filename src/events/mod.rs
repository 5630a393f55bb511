//! The event bus. Nothing on the bus is an order to the master.
//!
//! In Salt 3007: `salt.master.AESFuncs._minion_event`.

pub mod audit;
mod backlog;
mod enquiries;
pub mod pace;
pub mod tags;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use tracing::{error, warn};

use self::backlog::Backlog;
pub use self::backlog::{CutOff, Listener};
use self::enquiries::Enquiries;
pub use self::enquiries::{NOTICE, Noticed};
use self::pace::{Pace, TooFast};
use self::tags::speaker;
use crate::config::Config;
use crate::config::python::EventReturn;
use crate::exec::outbox::{Outbox, Room};
use crate::model::pack::Map;
use crate::model::text::shorten;
use crate::model::{Fields, MinionId, Packed};
use crate::store::replication::{Record, Replication};
use crate::util::spill::Spill;
use crate::wire::event::Event;

pub const RELOAD_BEGUN: &str = "saltern/reload/new";
pub const RELOAD_ENDED: &str = "saltern/reload/ret";
/// Fields that a minion's message does not take onto the bus: its credentials, what the master stamps, and
/// those by which Salt's client knows a refusal or widens a job.
pub const WITHHELD: [&str; 7] = ["tok", "nonce", "id", "_stamp", "minions", "missing", "error"];

/// When and how a minion sent an event, by which a cluster tells a copy from a repetition.
#[derive(Clone, Copy)]
pub struct Sending {
    /// Unix seconds, by the minion's clock if it says.
    pub time: i64,
    pub connection: SocketAddr,
}

impl Sending {
    pub fn of(request: &Fields<'_>, connection: SocketAddr) -> Self {
        Sending { time: request.int("ts").unwrap_or_else(|| chrono::Utc::now().timestamp()), connection }
    }
}

/// What the bus needs to know of a minion whose id has been verified.
pub trait ProvenMinion: Sync {
    fn id(&self) -> &MinionId;
    fn pace(&self) -> &Pace;
}

/// The minion that an event comes from.
#[derive(Clone, Copy)]
pub struct Source<'s> {
    pub minion: &'s dyn ProvenMinion,
    /// `None` for an event that the master makes of a return.
    pub sending: Option<Sending>,
}

/// Is handed the events that it wants by whoever fires them, so it cannot fall behind. It must not wait.
pub trait Tap: Send + Sync {
    fn wants(&self, tag: &str) -> bool;
    fn take(&self, event: &Arc<Event>, source: Option<Source<'_>>);
}

/// The bus. An event goes to its listeners, the reactor, `event_return` and other nodes.
pub struct Events {
    backlog: Backlog,
    enquiries: Mutex<Enquiries>,
    replication: Replication,
    tap: OnceLock<Box<dyn Tap>>,
    /// What waits for `event_return`.
    pub outbox: Outbox,
    /// Its options and the outbox's limits, if it is on.
    returned: RwLock<Option<(EventReturn, Room)>>,
    max_event_size: AtomicUsize,
    minion_bytes_per_second: AtomicUsize,
}

impl Events {
    pub fn new(config: &Config, replication: Replication) -> Self {
        let limits = &config.limits;
        let spill = Spill::new("listeners", config.cachedir.join("saltern"));
        Events {
            replication,
            backlog: Backlog::new(spill, limits.listener_backlog_bytes, limits.listener_seconds),
            enquiries: Mutex::default(),
            tap: OnceLock::new(),
            outbox: Outbox::new("event_return", config),
            returned: returned(config).into(),
            max_event_size: config.max_event_size.into(),
            minion_bytes_per_second: config.limits.minion_bytes_per_second.into(),
        }
    }

    pub fn configure(&self, config: &Config) {
        *self.returned.write() = returned(config);
        self.max_event_size.store(config.max_event_size, Relaxed);
        self.minion_bytes_per_second.store(config.limits.minion_bytes_per_second, Relaxed);
    }

    pub fn listen(&self) -> Listener {
        self.backlog.listen()
    }

    pub fn cut_off_stopped_listeners(&self) {
        self.backlog.cut_off_stopped_listeners();
    }

    /// What a listener that is behind gets ahead of its backlog, in case it is Salt's own client.
    pub fn notices_for(&self, listener: &Listener, noticed: &mut Noticed) -> Vec<Event> {
        self.enquiries.lock().notices(listener.place(), noticed)
    }

    /// Keeps whoever waits for a job from giving up on returns that are on their way from another node.
    pub fn announce_delay(&self) {
        // Any return takes a moment.
        let Some(delay) = self.replication.delay_of_returns().filter(|delay| delay.as_secs() > 0) else { return };
        let notices = self.enquiries.lock().notices_of_delay(delay);
        notices.into_iter().for_each(|notice| self.show(&Arc::new(notice)));
    }

    /// There is one for the life of the daemon: the reactor.
    pub fn tap(&self, tap: Box<dyn Tap>) {
        self.tap.get_or_init(|| tap);
    }

    /// `data` is built only if anyone listens.
    pub fn fire(&self, tag: &str, data: impl FnOnce() -> Map) {
        if let Some(event) = self.for_listeners(tag, data) {
            self.relay(event);
        }
    }

    pub fn relay(&self, event: Event) {
        self.relay_from(None, event);
    }

    fn relay_from(&self, source: Option<Source<'_>>, event: Event) {
        if let Some(client) = self.replication.client() {
            client.post(Record::event(&event), None);
        }
        self.relay_here(source, event);
    }

    /// For an event with results that every node has already. The others get it with the `brief` data.
    pub fn fire_briefly_elsewhere(&self, tag: &str, data: impl FnOnce() -> Map, brief: impl FnOnce() -> Map) {
        if let Some(client) = self.replication.client()
            && let Some(event) = stamped(tag, brief(), self.max_event_size.load(Relaxed))
        {
            client.post(Record::event(&event), None);
        }
        if let Some(event) = self.for_listeners(tag, data) {
            self.relay_here(None, event);
        }
    }

    /// For an event that is about this node alone, or that the others learn of in another way.
    pub fn fire_here(&self, tag: &str, data: Map) {
        stamped(tag, data, self.max_event_size.load(Relaxed))
            .into_iter()
            .for_each(|event| self.relay_here(None, event));
    }

    /// Gives listeners an event of another node, which has the reactions and the returners for it.
    pub fn show(&self, event: &Arc<Event>) {
        if let Some(number) = self.backlog.add(event) {
            let oldest = self.backlog.oldest();
            self.enquiries.lock().note(event, number, oldest);
        }
    }

    /// The same, from its parts.
    pub fn show_new(&self, tag: &str, data: impl FnOnce() -> Map) {
        let event =
            self.backlog.has_listeners().then(|| stamped(tag, data(), self.max_event_size.load(Relaxed))).flatten();
        if let Some(event) = event {
            self.show(&Arc::new(event));
        }
    }

    fn relay_here(&self, source: Option<Source<'_>>, event: Event) {
        let event = Arc::new(event);
        self.show(&event);
        let tag = String::from_utf8_lossy(event.tag());
        if let Some(room) = self.room_in_outbox(&tag) {
            self.outbox.post("events", Map::new().with("tag", &*tag).with("data", event.packed_data()).finish(), room);
        }
        if let Some(tap) = self.tap.get().filter(|tap| tap.wants(&tag)) {
            tap.take(&event, source);
        }
    }

    /// Like [`Events::fire`], for an event of which a minion can cause any number.
    pub fn fire_at_pace_of(&self, source: Source<'_>, tag: &str, data: impl FnOnce() -> Map) -> Result<(), TooFast> {
        if let Some(event) = self.for_listeners(tag, data) {
            source.minion.pace().charge_event(event.body().len(), self.minion_bytes_per_second.load(Relaxed))?;
            self.relay_from(Some(source), event);
        }
        Ok(())
    }

    /// Fires `data` under the minion's verified id, unless the tag is not the minion's to use.
    pub fn fire_for(&self, source: Source<'_>, tag: &str, data: impl FnOnce() -> Map) -> Result<(), TooFast> {
        match speaker(source.minion.id(), tag, &|_| false) {
            Some(id) => self.fire_at_pace_of(source, tag, || data().with("id", id)),
            None => Ok(()),
        }
    }

    /// Takes a `_minion_event`: one event, or a batch of them. After an `Err` the rest of the batch is dropped.
    /// `is_sub_proxy` tells the other ids whose tags the minion may use.
    pub fn take_from(
        &self,
        minion: &dyn ProvenMinion,
        sending: Sending,
        load: &Fields<'_>,
        is_sub_proxy: &dyn Fn(&str) -> bool,
    ) -> Result<(), TooFast> {
        let source = Source { minion, sending: Some(sending) };
        let Some(batch) = load.get("events") else {
            let Some(tag) = load.str("tag") else {
                warn!("Dropped an event from {}: no tag", minion.id());
                return Ok(());
            };
            if tag == "_salt_error" {
                let message = load.get("data").and_then(|data| data.get("message")?.str());
                warn!("{} reports an error: {}", minion.id(), shorten(message.unwrap_or_default()));
            }
            if speaker(minion.id(), tag, is_sub_proxy).is_some() {
                self.fire_at_pace_of(source, tag, || Map::copy_of(load, &WITHHELD).with("id", minion.id()))?;
            }
            return Ok(());
        };
        for event in batch.items() {
            let data = Fields::parse(event.get("data").unwrap_or(event).raw());
            let (Some(tag), Ok(data)) = (event.get("tag").and_then(Packed::str), data) else {
                warn!("Dropped an event from {}: it needs a tag, and data that is a map of text keys", minion.id());
                continue;
            };
            let joined = load.str("pretag").filter(|pretag| !pretag.is_empty()).map(|pretag| format!("{pretag}/{tag}"));
            for tag in [Some(tag), joined.as_deref()].into_iter().flatten() {
                let Some(id) = speaker(minion.id(), tag, is_sub_proxy) else { continue };
                let withheld = if tag.starts_with("salt/job") { &WITHHELD[..] } else { &["id", "_stamp"] };
                self.fire_at_pace_of(source, tag, || Map::copy_of(&data, withheld).with("id", id))?;
            }
        }
        Ok(())
    }

    fn room_in_outbox(&self, tag: &str) -> Option<Room> {
        self.returned.read().as_ref().filter(|(options, _)| options.wants(tag)).map(|(_, room)| *room)
    }

    fn for_listeners(&self, tag: &str, data: impl FnOnce() -> Map) -> Option<Event> {
        let is_wanted = self.backlog.has_listeners()
            || self.tap.get().is_some_and(|tap| tap.wants(tag))
            || self.room_in_outbox(tag).is_some()
            || !self.replication.is_local();
        is_wanted.then(|| stamped(tag, data(), self.max_event_size.load(Relaxed)))?
    }
}

fn returned(config: &Config) -> Option<(EventReturn, Room)> {
    Some((config.python.as_ref()?.event_return.clone()?, Room::of(config)))
}

/// An event with the time at which it was fired.
pub fn stamped(tag: &str, data: Map, max_bytes: usize) -> Option<Event> {
    let event = Event::new(tag, data.with("_stamp", stamp()), max_bytes);
    if event.is_none() {
        error!("Dropped the event '{}': its tag holds an empty line", shorten(tag));
    }
    event
}

/// The time now, as `_stamp` has it.
pub fn stamp() -> String {
    chrono::Utc::now().format("%Y-%m-%dT%H:%M:%S%.6f").to_string()
}
