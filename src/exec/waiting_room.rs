//! How many pieces of a lane's work may wait for the outside world at once.
//!
//! What they wait for may be a server that answers one at a time, or a command that needs the CPU. A crowd would then
//! make each wait so long that it runs out of time. So the room is only as large as the latest wait has shown to be safe.

use std::time::Duration;

/// What a waiting thread costs beside its values: mostly the used part of its stack.
const THREAD_BYTES: usize = 128 << 10;
/// The seats for each slot while nothing is known of how long a wait takes.
const FIRST_SEATS_PER_SLOT: usize = 16;
/// The part of its time limit that a wait should take at most.
const SAFE_SHARE: f64 = 0.25;

/// The limits of a waiting room.
#[derive(Clone, Copy, Default)]
pub struct RoomSize {
    /// So many may always wait, whatever the other two say.
    pub least: usize,
    pub most: usize,
    pub bytes: usize,
}

/// Counts the seats that are taken, and their memory.
#[derive(Default)]
pub(super) struct WaitingRoom {
    size: RoomSize,
    safe_seats: usize,
    seated: usize,
    bytes: usize,
    /// What the latest piece of work held. The next is expected to come to as much.
    usual_bytes: usize,
}

/// One piece of work's place in the room, from its first wait to its end.
pub(super) struct Seat {
    charged_bytes: usize,
    held_bytes: usize,
    /// The seats that were taken once this one was.
    crowd: usize,
    /// The part of their time limit that its waits have taken together.
    used_share: f64,
}

impl WaitingRoom {
    pub fn new(size: RoomSize, slots: usize) -> Self {
        WaitingRoom { size, safe_seats: slots * FIRST_SEATS_PER_SLOT, ..WaitingRoom::default() }
    }

    pub fn seated(&self) -> usize {
        self.seated
    }

    pub fn has_space(&self) -> bool {
        let has_seat = self.seated < self.safe_seats.min(self.size.most);
        let has_memory = self.bytes + self.usual_bytes + THREAD_BYTES <= self.size.bytes;
        self.seated < self.size.least.max(1) || has_seat && has_memory
    }

    /// Call it before [`WaitingRoom::has_space`], for work whose memory is known.
    pub fn expect(&mut self, bytes: usize) {
        self.usual_bytes = self.usual_bytes.max(bytes);
    }

    pub fn enter(&mut self) -> Seat {
        let charged_bytes = self.usual_bytes + THREAD_BYTES;
        self.seated += 1;
        self.bytes += charged_bytes;
        Seat { charged_bytes, held_bytes: 0, crowd: self.seated, used_share: 0.0 }
    }

    /// The work on `seat` now holds so much memory.
    pub fn charge(&mut self, seat: &mut Seat, bytes: usize) {
        self.expect(bytes);
        seat.held_bytes = seat.held_bytes.max(bytes);
        let more = (bytes + THREAD_BYTES).saturating_sub(seat.charged_bytes);
        seat.charged_bytes += more;
        self.bytes += more;
    }

    pub fn leave(&mut self, seat: Seat) {
        self.seated -= 1;
        self.bytes -= seat.charged_bytes;
        if seat.used_share > 0.0 {
            self.usual_bytes = seat.held_bytes;
            // At worst, a wait grows in proportion to the crowd.
            self.safe_seats = (seat.crowd as f64 * SAFE_SHARE / seat.used_share) as usize;
        }
    }
}

impl Seat {
    pub fn note_wait(&mut self, taken: Duration, time_limit: Duration) {
        self.used_share += taken.div_duration_f64(time_limit.max(taken));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZE: RoomSize = RoomSize { least: 3, most: 100, bytes: 32 << 20 };

    fn fill(room: &mut WaitingRoom) -> Vec<Seat> {
        std::iter::from_fn(|| room.has_space().then(|| room.enter())).collect()
    }

    fn empty(room: &mut WaitingRoom, seats: Vec<Seat>, seconds: u64, bytes: usize) {
        for mut seat in seats {
            room.charge(&mut seat, bytes);
            seat.note_wait(Duration::from_secs(seconds), Duration::from_secs(64));
            room.leave(seat);
        }
    }

    #[test]
    fn the_room_follows_the_length_of_waits_and_their_memory() {
        let mut room = WaitingRoom::new(SIZE, 1);
        let mut sizes = Vec::new();
        for (seconds, bytes) in [(1, 0), (32, 0), (1, (4 << 20) - THREAD_BYTES), (1, 100 << 20), (1, 0), (1, 0)] {
            let seats = fill(&mut room);
            sizes.push(seats.len());
            empty(&mut room, seats, seconds, bytes);
        }
        assert_eq!(sizes, [16, 100, 50, 8, 3, 48]);
        assert_eq!((room.seated, room.bytes), (0, 0));
    }
}
