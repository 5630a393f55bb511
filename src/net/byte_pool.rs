//! A budget of bytes that connections share. When it runs out they wait, and those that hold bytes without
//! moving them are closed.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout};

use super::error::ConnectionError;

/// Frames are paid for, and timed, in steps of this size.
pub const STEP_BYTES: usize = 64 << 10;
/// A proven connection pays for so much at once. Most of its frames are then never left half read for want of room.
const PROVEN_STEP_BYTES: usize = 16 * STEP_BYTES;
/// How long a step may take while others wait for room.
const CROWDED_TIMEOUT: Duration = Duration::from_secs(2);
/// The same for a proven connection. A whole fleet that sends at once may share a slow link, and a minion waits up to
/// this long for its reply.
const PROVEN_CROWDED_TIMEOUT: Duration = Duration::from_secs(10);

/// The bytes that one limit allows to all connections together.
pub struct BytePool {
    option: &'static str,
    size: usize,
    room: Semaphore,
    /// Room that only proven connections may take, so that they do not queue behind strangers.
    reserve: Semaphore,
    reserve_size: usize,
    /// Those that hold nothing yet wait for room one at a time, so that the frames which have begun get it first.
    /// Strangers have one turnstile, and proven connections the other.
    turnstiles: [Semaphore; 2],
    /// Lets one connection finish past the budget, so that many half-read frames cannot block each other.
    overdraft: Semaphore,
    waiting: AtomicUsize,
    time_limit: Duration,
}

/// One connection's share of a [`BytePool`], given back when it is dropped.
pub struct BytePermit<'p> {
    pool: &'p BytePool,
    held: Option<SemaphorePermit<'p>>,
    /// `None` for a stranger.
    reserved: Option<SemaphorePermit<'p>>,
    overdraft: Option<SemaphorePermit<'p>>,
    is_unpaid: bool,
}

struct Waiter<'p>(&'p AtomicUsize);

impl BytePool {
    pub fn new(option: &'static str, bytes: usize, time_limit: Duration) -> Self {
        let size = bytes.clamp(STEP_BYTES, u32::MAX as usize);
        let [room, reserve, overdraft] = [size, 0, 1].map(Semaphore::new);
        let turnstiles = [1, 1].map(Semaphore::new);
        BytePool { option, size, room, reserve, reserve_size: 0, turnstiles, overdraft, waiting: 0.into(), time_limit }
    }

    pub fn with_reserve(self, bytes: usize) -> Self {
        BytePool { reserve: Semaphore::new(bytes), reserve_size: bytes, ..self }
    }

    /// Such a charge may grow, but is never settled.
    pub fn charge_proven(&self) -> BytePermit<'_> {
        BytePermit { reserved: self.reserve.try_acquire_many(0).ok(), ..self.charge() }
    }

    pub fn charge(&self) -> BytePermit<'_> {
        BytePermit { pool: self, held: None, reserved: None, overdraft: None, is_unpaid: false }
    }
}

impl<'p> BytePermit<'p> {
    /// How much of a frame it pays for at once.
    pub fn step_bytes(&self) -> usize {
        if self.reserved.is_some() { PROVEN_STEP_BYTES } else { STEP_BYTES }
    }

    pub async fn grow(&mut self, bytes: usize) {
        if self.overdraft.is_some() || self.try_grow(bytes) {
            return;
        }
        let pool = self.pool;
        if let Some(reserved) = &mut self.reserved
            && let Ok(permit) = pool.reserve.try_acquire_many(bytes as u32)
        {
            return reserved.merge(permit);
        }
        pool.waiting.fetch_add(1, Relaxed);
        let _waiter = Waiter(&pool.waiting);
        let is_proven = self.reserved.is_some();
        let has_begun = [&self.held, &self.reserved].into_iter().flatten().any(|permit| permit.num_permits() > 0);
        let _turn = if has_begun { None } else { pool.turnstiles[usize::from(is_proven)].acquire().await.ok() };
        tokio::select! {
            biased;
            Ok(permit) = pool.room.acquire_many(bytes.min(pool.size) as u32) => self.add(permit),
            Ok(permit) = pool.reserve.acquire_many(bytes as u32), if is_proven && bytes <= pool.reserve_size => {
                if let Some(reserved) = &mut self.reserved {
                    reserved.merge(permit);
                }
            }
            // One that needs more than all the room at once waits for all of it, so that there are never two such.
            Ok(permit) = pool.overdraft.acquire(), if has_begun || bytes <= pool.size => self.overdraft = Some(permit),
        }
    }

    /// For bytes that exist already, so that waiting would save nothing. If there is no room they must keep moving.
    pub fn settle(&mut self, bytes: usize) {
        let held = self.held.as_ref().map_or(0, SemaphorePermit::num_permits);
        match &mut self.held {
            Some(permit) if held >= bytes => drop(permit.split(held - bytes)),
            _ => self.is_unpaid = !self.try_grow(bytes - held),
        }
    }

    /// Gives back all that it holds.
    pub fn release(&mut self) {
        *self = self.pool.charge();
    }

    /// Runs one step of reading or writing.
    pub async fn step(&self, step: impl Future<Output = Result<(), ConnectionError>>) -> Result<(), ConnectionError> {
        let mut step = std::pin::pin!(step);
        let start = Instant::now();
        let patience = if self.reserved.is_some() { PROVEN_CROWDED_TIMEOUT } else { CROWDED_TIMEOUT };
        loop {
            match timeout(patience.min(self.pool.time_limit), &mut step).await {
                Ok(outcome) => return outcome,
                Err(_) if start.elapsed() >= self.pool.time_limit => return Err(ConnectionError::Stalled),
                Err(_) if self.is_unpaid || self.pool.waiting.load(Relaxed) > 0 => {
                    return Err(ConnectionError::Crowded(self.pool.option));
                }
                Err(_) => {}
            }
        }
    }

    fn try_grow(&mut self, bytes: usize) -> bool {
        let permit = u32::try_from(bytes).ok().and_then(|bytes| self.pool.room.try_acquire_many(bytes).ok());
        permit.map(|permit| self.add(permit)).is_some()
    }

    fn add(&mut self, permit: SemaphorePermit<'p>) {
        match &mut self.held {
            Some(held) => held.merge(permit),
            None => self.held = Some(permit),
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn one_frame_may_pass_the_budget_and_a_stalled_holder_gives_way_to_the_next() {
        let pool = BytePool::new("test_bytes", STEP_BYTES, Duration::from_secs(3600));
        let mut stalled = pool.charge();
        let mut long = pool.charge();
        let mut next = pool.charge();
        stalled.grow(STEP_BYTES).await;
        for _ in 0..10 {
            long.grow(STEP_BYTES).await;
        }
        let stall = async move { stalled.step(std::future::pending()).await };
        let (outcome, ()) = tokio::join!(stall, next.grow(STEP_BYTES));
        assert!(matches!(outcome, Err(ConnectionError::Crowded("test_bytes"))));
        assert_eq!(pool.room.available_permits(), 0);
        next.settle(100);
        assert_eq!(pool.room.available_permits(), STEP_BYTES - 100);
    }

    #[tokio::test]
    async fn a_frame_that_has_begun_does_not_wait_behind_all_that_have_not() {
        use futures_util::FutureExt;

        let pool = BytePool::new("test_bytes", 3 * STEP_BYTES, Duration::from_secs(3600));
        let [mut begun, mut first, mut second, mut overdrawn] = [(); 4].map(|()| pool.charge());
        for charge in [&mut begun, &mut first, &mut second, &mut overdrawn] {
            charge.grow(STEP_BYTES).await;
        }
        let mut crowd: Vec<_> = (0..10).map(|_| pool.charge()).collect();
        let mut crowd: Vec<_> = crowd.iter_mut().map(|charge| Box::pin(charge.grow(STEP_BYTES))).collect();
        assert!(crowd.iter_mut().all(|waiting| waiting.now_or_never().is_none()));
        let mut next_step = Box::pin(begun.grow(STEP_BYTES));
        assert!((&mut next_step).now_or_never().is_none());
        drop((first, second));
        assert!(next_step.now_or_never().is_some());
    }
}
