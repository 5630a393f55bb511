//! What one piece of work may spend: steps, memory, nesting and time.
//!
//! Comparing, printing and copying can each run away on a hostile value, far from any caller that
//! returns a `Result`. So the budget belongs to the thread, running out unwinds, and [`catch`]
//! turns that into an error. The same boundary contains panics.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::time::{Duration, Instant};

use crate::util::metrics::LIMIT_HITS;

/// Threads that evaluate templates need this much stack for [`MAX_DEPTH`] levels.
pub const STACK_BYTES: usize = 64 << 20;
const MAX_DEPTH: u32 = 1500;
const STEPS_BETWEEN_CLOCK_READS: u64 = 4096;

/// The limits for one piece of work.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub steps: u64,
    pub memory_bytes: usize,
    /// The longest single text, a file's whole output included.
    pub output_bytes: usize,
    pub time: Duration,
}

/// Why a piece of work was stopped.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Abort {
    #[error("the render took more than {0} steps (saltern: render_steps); is there an endless loop?")]
    Steps(u64),
    #[error("the render needs more than {0} bytes of memory (saltern: render_memory_bytes)")]
    Memory(usize),
    #[error("the output is longer than {0} bytes (saltern: render_output_bytes)")]
    Output(usize),
    #[error("the render took more than {0} s (saltern: render_seconds)")]
    Time(u64),
    #[error("nested deeper than the limit of {MAX_DEPTH} levels; is there an endless recursion?")]
    Depth,
    #[error("the render has to wait for Python")]
    NeedsPython,
    #[error("the render has to wait for a seat among those that wait")]
    NeedsRoom,
    /// A value that cannot be used was met deep inside another.
    #[error("{0}")]
    Unusable(String),
    #[error("internal error, please report it: {0}")]
    Panic(String),
}

struct Account {
    budget: Cell<Budget>,
    deadline: Cell<Option<Instant>>,
    steps: Cell<u64>,
    bytes: Cell<usize>,
    depth: Cell<u32>,
}

thread_local! {
    static ACCOUNT: Account = const { Account {
        budget: Cell::new(Budget::UNLIMITED),
        deadline: Cell::new(None),
        steps: Cell::new(0),
        bytes: Cell::new(0),
        depth: Cell::new(0),
    } };
}

impl Budget {
    pub const UNLIMITED: Budget =
        Budget { steps: u64::MAX, memory_bytes: usize::MAX, output_bytes: usize::MAX, time: Duration::MAX };

    /// Runs `work` with this budget. The budget of the work around it, if any, is set aside meanwhile, but its time runs on.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> Result<T, Abort> {
        ACCOUNT.with(|account| {
            let budget = account.budget.replace(self);
            let deadline = Instant::now().checked_add(self.time);
            let deadline = account.deadline.replace(deadline);
            let steps = account.steps.take();
            let bytes = account.bytes.take();
            let outcome = catch(work);
            account.budget.set(budget);
            account.deadline.set(deadline);
            account.steps.set(steps);
            account.bytes.set(bytes);
            outcome
        })
    }
}

impl Abort {
    /// The message for work that is not a render, and whose memory has the limit `option`.
    pub fn for_option(&self, option: &str) -> String {
        match self {
            Abort::Memory(bytes) | Abort::Output(bytes) => {
                format!("it needs more than {bytes} bytes (saltern: {option})")
            }
            other => other.to_string(),
        }
    }

    /// Whether nothing more can be done within the same budget.
    pub fn is_final(&self) -> bool {
        matches!(self, Abort::Steps(_) | Abort::Memory(_) | Abort::Time(_) | Abort::NeedsPython | Abort::NeedsRoom)
    }
}

pub fn catch<T>(work: impl FnOnce() -> T) -> Result<T, Abort> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(|payload| match payload.downcast::<Abort>() {
        Ok(abort) => *abort,
        Err(payload) => {
            let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
            Abort::Panic(text.or_else(|| payload.downcast_ref::<String>().cloned()).unwrap_or_default())
        }
    })
}

#[cold]
pub fn abort(reason: Abort) -> ! {
    match reason {
        Abort::Steps(_) => LIMIT_HITS.count("render_steps"),
        Abort::Memory(_) => LIMIT_HITS.count("render_memory_bytes"),
        Abort::Output(_) => LIMIT_HITS.count("render_output_bytes"),
        Abort::Time(_) => LIMIT_HITS.count("render_seconds"),
        Abort::Depth | Abort::NeedsPython | Abort::NeedsRoom | Abort::Unusable(_) | Abort::Panic(_) => {}
    }
    panic::resume_unwind(Box::new(reason))
}

#[inline]
pub fn spend(steps: usize) {
    ACCOUNT.with(|account| {
        let before = account.steps.get();
        let after = before.saturating_add(steps as u64);
        account.steps.set(after);
        if before / STEPS_BETWEEN_CLOCK_READS != after / STEPS_BETWEEN_CLOCK_READS {
            account.audit();
        }
    });
}

/// Accounts for one pass over a text.
#[inline]
pub fn scan(bytes: usize) {
    spend(1 + bytes / 64);
}

/// Accounts for memory that stays taken until the work ends.
#[inline]
pub fn take(bytes: usize) {
    ACCOUNT.with(|account| {
        let total = account.bytes.get().saturating_add(bytes);
        let limit = account.budget.get().memory_bytes;
        if total > limit {
            abort(Abort::Memory(limit));
        }
        account.bytes.set(total);
    });
    if bytes > 1024 {
        scan(bytes);
    }
}

/// For work whose memory is freed when it ends, such as that in an arena of its own.
pub fn lend<T>(work: impl FnOnce() -> T) -> T {
    let before = ACCOUNT.with(|account| account.bytes.get());
    let outcome = work();
    ACCOUNT.with(|account| account.bytes.set(before));
    outcome
}

/// For work that the asker cannot make larger, such as reading a minion's cached data. It costs no steps, memory or time.
pub fn aside<T>(work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = Budget::UNLIMITED.run(work);
    ACCOUNT.with(|account| account.deadline.set(account.deadline.get().map(|deadline| deadline + start.elapsed())));
    outcome.unwrap_or_else(|reason| abort(reason))
}

/// Call before or while building a text or buffer of this length.
#[inline]
pub fn allow_output(bytes: usize) {
    let limit = ACCOUNT.with(|account| account.budget.get().output_bytes);
    if bytes > limit {
        abort(Abort::Output(limit));
    }
}

/// The time left, for waiting on something outside.
pub fn time_left() -> Duration {
    let deadline = ACCOUNT.with(|account| account.deadline.get());
    deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()))
}

/// For time that the work has lost through no fault of its own.
pub fn extend_time(lost: Duration) {
    ACCOUNT
        .with(|account| account.deadline.set(account.deadline.get().and_then(|deadline| deadline.checked_add(lost))));
}

/// The memory that the work has taken so far.
pub fn taken_bytes() -> usize {
    ACCOUNT.with(|account| account.bytes.get())
}

/// One level of recursion, and one step; hold it for as long as the level lasts.
pub struct Level(());

#[inline]
pub fn descend() -> Level {
    spend(1);
    ACCOUNT.with(|account| {
        if account.depth.get() >= MAX_DEPTH {
            abort(Abort::Depth);
        }
        account.depth.set(account.depth.get() + 1);
    });
    Level(())
}

impl Drop for Level {
    #[inline]
    fn drop(&mut self) {
        ACCOUNT.with(|account| account.depth.set(account.depth.get() - 1));
    }
}

impl Account {
    #[cold]
    fn audit(&self) {
        let budget = self.budget.get();
        if self.steps.get() > budget.steps {
            abort(Abort::Steps(budget.steps));
        }
        if self.deadline.get().is_some_and(|deadline| Instant::now() > deadline) {
            abort(Abort::Time(budget.time.as_secs()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_ends_the_work_and_the_next_work_starts_afresh() {
        let budget = Budget { steps: 10_000, memory_bytes: 100, output_bytes: 10, ..Budget::UNLIMITED };
        assert_eq!(budget.run(|| (0..20_000).for_each(|_| spend(1))), Err(Abort::Steps(10_000)));
        assert_eq!(budget.run(|| take(101)), Err(Abort::Memory(100)));
        assert_eq!(budget.run(|| allow_output(11)), Err(Abort::Output(10)));
        assert_eq!(budget.run(|| take(100)), Ok(()));
        let hurried = Budget { time: Duration::ZERO, ..Budget::UNLIMITED };
        assert_eq!(hurried.run(|| (0..1_000_000).for_each(|_| spend(1))), Err(Abort::Time(0)));
    }

    #[test]
    fn a_budget_within_another_leaves_that_one_as_it_was() {
        let budget = Budget { memory_bytes: 100, ..Budget::UNLIMITED };
        let nested = || (take(60), Budget::UNLIMITED.run(|| take(1000)).unwrap(), take(40));
        assert!(budget.run(nested).is_ok());
        assert_eq!(budget.run(|| (nested(), take(1))), Err(Abort::Memory(100)));
    }

    #[test]
    fn a_panic_becomes_an_error() {
        assert_eq!(catch(|| panic!("boom {}", 1)), Err::<(), _>(Abort::Panic("boom 1".into())));
    }
}
