//! What waits in the reactor's queues. Once a queue has filled a part of its memory, the bulk of each further event or
//! reaction waits on disk, and only its place in the queue takes memory.

use std::io;
use std::sync::Arc;

use super::Action;
use crate::exec::lane::Lane;
use crate::master::Master;
use crate::model::pack::{Pack, Verbatim};
use crate::model::{Packed, PackedBuf};
use crate::util::spill::{Parked, Spill};
use crate::wire::event::Event;

/// Less would save next to nothing.
const LEAST_BYTES: usize = 512;
/// A queue uses the disk once it holds this fraction of `reactor_queue_bytes`.
const MEMORY_DIVISOR: usize = 16;

/// The disk's part of all four queues.
pub struct Overflow(Spill);

/// An event in the queue of events.
pub enum WaitingEvent {
    Whole(Arc<Event>),
    Parked(Parked),
}

/// A reaction in one of the other queues.
pub struct WaitingAction {
    action: Action,
    /// The arguments that were taken out of it.
    bulk: Option<Parked>,
}

impl Overflow {
    pub fn new(master: &Master) -> Self {
        Overflow(Spill::new("reactor", master.config.cachedir.join("saltern")))
    }

    /// With the bytes that it takes in memory.
    pub fn hold_event(&self, master: &Master, event: &Arc<Event>) -> (WaitingEvent, usize) {
        let bytes = event.body().len();
        if !is_for_disk(master, &master.lanes.reactor.events, bytes) {
            return (WaitingEvent::Whole(event.clone()), bytes);
        }
        let parked = self.0.park(event.body().into(), master.config.limits.spill_bytes);
        let bytes = parked.bytes_in_memory();
        (WaitingEvent::Parked(parked), bytes)
    }

    /// The same for a reaction that is to wait in `lane`.
    pub fn hold_action(&self, master: &Master, lane: &Lane, mut action: Action) -> (WaitingAction, usize) {
        let bulk = is_for_disk(master, lane, action.bytes())
            .then(|| self.0.park(take_bulk(&mut action), master.config.limits.spill_bytes));
        let bytes = action.bytes() + bulk.as_ref().map_or(0, Parked::bytes_in_memory);
        (WaitingAction { action, bulk }, bytes)
    }
}

impl WaitingEvent {
    pub fn resume(self) -> io::Result<Arc<Event>> {
        match self {
            WaitingEvent::Whole(event) => Ok(event),
            WaitingEvent::Parked(parked) => Event::from_body(&parked.into_bytes()?).map(Arc::new).ok_or_else(damaged),
        }
    }
}

impl WaitingAction {
    pub fn resume(mut self) -> io::Result<Action> {
        let Some(bulk) = self.bulk else { return Ok(self.action) };
        let bulk = bulk.into_bytes()?;
        match &mut self.action {
            Action::Local { load, .. } => *load = bulk,
            Action::Runner(request) | Action::Orchestration(request) | Action::Wheel(request) => {
                let mut rest = bulk.as_slice();
                for arguments in [&mut request.positional, &mut request.named] {
                    *arguments = PackedBuf::of(Verbatim(Packed::split_any_depth(&mut rest).ok_or_else(damaged)?.raw()));
                }
            }
        }
        Ok(self.action)
    }
}

fn is_for_disk(master: &Master, lane: &Lane, bytes: usize) -> bool {
    bytes >= LEAST_BYTES && lane.load().waiting_bytes > master.config.limits.reactor_queue_bytes / MEMORY_DIVISOR
}

fn take_bulk(action: &mut Action) -> Vec<u8> {
    match action {
        Action::Local { load, .. } => std::mem::take(load),
        Action::Runner(request) | Action::Orchestration(request) | Action::Wheel(request) => {
            let mut bulk = Vec::new();
            for arguments in [&mut request.positional, &mut request.named] {
                Verbatim(arguments.get().raw()).pack(&mut bulk);
                *arguments = PackedBuf::of(Packed::NIL);
            }
            bulk
        }
    }
}

fn damaged() -> io::Error {
    io::Error::other("it is damaged")
}
