//! What a lane's work does with its slot: it hands it on while it waits, or keeps it until its result has gone.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Shared, WhenFull};
use crate::exec::waiting_room::Seat;
use crate::model::budget::{self, Abort};

thread_local! {
    /// Set while the thread does work of a lane that has a waiting room.
    static STAY: RefCell<Option<Stay>> = const { RefCell::new(None) };
}

/// One piece of work on its thread.
struct Stay {
    lane: Arc<Shared>,
    /// What it holds beside the memory that its budget counts.
    bytes: usize,
    seat: Option<Seat>,
    is_turned_away: bool,
}

/// A wait during which the slot serves other work. Dropping it waits for a slot again, ahead of all that is queued.
pub struct Wait {
    since: Instant,
    time_limit: Duration,
    /// Set it to the size of what the wait has brought, which is held until there is a slot.
    pub answer_bytes: usize,
}

/// A slot that stays taken after its work has ended, until this is dropped.
pub struct KeptSlot(Arc<Shared>);

/// Call it before waiting, for at most `time_limit`, for anything outside the process, and hold no lock meanwhile.
///
/// `None` if the work keeps its slot, or runs in no lane. If the room is full and the lane [stops such
/// work](WhenFull::Stop), the work ends here. That happens only at its first wait, so nothing is ever done twice.
pub fn step_aside(time_limit: Duration) -> Option<Wait> {
    let has_left = STAY.with_borrow_mut(|stay| stay.as_mut().is_some_and(Stay::leave_slot));
    if was_turned_away() {
        budget::abort(Abort::NeedsRoom);
    }
    has_left.then(|| Wait { since: Instant::now(), time_limit, answer_bytes: 0 })
}

/// Whether [`step_aside`] has stopped this thread's work, which [`super::Lane::run_seated`] should then repeat.
pub fn was_turned_away() -> bool {
    STAY.with_borrow(|stay| stay.as_ref().is_some_and(|stay| stay.is_turned_away))
}

/// For work with a large result, so that results are made no faster than they are taken.
pub fn keep_slot() -> Option<KeptSlot> {
    let lane = STAY.with_borrow(|stay| Some(stay.as_ref()?.lane.clone()))?;
    lane.queue.lock().taken_slots += 1;
    Some(KeptSlot(lane))
}

/// Runs `work`, which must not unwind, so that it can step aside. Gives its seat, if it has one by then.
pub(super) fn host(lane: &Arc<Shared>, bytes: usize, seat: Option<Seat>, work: impl FnOnce()) -> Option<Seat> {
    STAY.set(Some(Stay { lane: lane.clone(), bytes, seat, is_turned_away: false }));
    work();
    STAY.take()?.seat
}

impl Stay {
    fn leave_slot(&mut self) -> bool {
        if self.is_turned_away {
            return false;
        }
        let bytes = self.bytes + budget::taken_bytes();
        let mut queue = self.lane.queue.lock();
        queue.room.expect(bytes);
        if self.seat.is_none() && !(queue.unseated.is_empty() && queue.room.has_space()) {
            self.is_turned_away = queue.when_full == Some(WhenFull::Stop);
            return false;
        }
        let seat = self.seat.get_or_insert_with(|| queue.take_seat());
        queue.room.charge(seat, bytes);
        queue.taken_slots -= 1;
        self.lane.hand_out_slots(&mut queue);
        true
    }

    fn return_to_slot(&mut self, wait: &Wait) {
        let ended = Instant::now();
        let mut queue = self.lane.queue.lock();
        if let Some(seat) = &mut self.seat {
            seat.note_wait(ended - wait.since, wait.time_limit);
            queue.room.charge(seat, self.bytes + budget::taken_bytes() + wait.answer_bytes);
        }
        queue.returning += 1;
        self.lane.has_slot.wait_while(&mut queue, |queue| queue.taken_slots >= queue.size.slots);
        queue.returning -= 1;
        queue.take_slot();
        self.lane.hand_out_slots(&mut queue);
        budget::extend_time(ended.elapsed());
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        STAY.with_borrow_mut(|stay| {
            if let Some(stay) = stay {
                stay.return_to_slot(self);
            }
        });
    }
}

impl Drop for KeptSlot {
    fn drop(&mut self) {
        let mut queue = self.0.queue.lock();
        queue.taken_slots -= 1;
        self.0.hand_out_slots(&mut queue);
    }
}
