//! The limits that an orchestration shares with those within it. They belong to the thread, as a budget does, since
//! an orchestration may reach the next through any runner or template.

use std::cell::RefCell;
use std::sync::Arc;
use std::thread::{Builder, Scope, ScopedJoinHandle};

use tokio::sync::Semaphore;

use crate::automation::work::orchestrations::Tracker;
use crate::config::Limits;
use crate::model::budget::STACK_BYTES;
use crate::util::metrics::LIMIT_HITS;

thread_local! {
    static CURRENT: RefCell<Option<Lineage>> = const { RefCell::new(None) };
}

/// How deeply the current orchestration is nested, and the threads that it and those around it may still start.
#[derive(Clone)]
pub struct Lineage {
    depth: usize,
    threads: Arc<Semaphore>,
    tracker: Option<Arc<Tracker>>,
}

/// Hold it for as long as the orchestration runs.
pub struct Inside(Option<Lineage>);

/// Work that runs on a thread of its own, or that was done at once for want of one.
pub enum Work<'scope, T> {
    Running(ScopedJoinHandle<'scope, T>),
    Done(T),
}

impl Lineage {
    pub fn tracker() -> Option<Arc<Tracker>> {
        CURRENT.with_borrow(|current| current.as_ref()?.tracker.clone())
    }

    pub fn enter(limits: &Limits, tracker: Option<Arc<Tracker>>) -> Result<Inside, String> {
        let outer = CURRENT.with_borrow(Clone::clone);
        let Lineage { depth, threads, .. } = outer.clone().unwrap_or_else(|| Lineage {
            depth: 0,
            tracker: None,
            threads: Arc::new(Semaphore::new(limits.orchestration_parallel_steps)),
        });
        if depth >= limits.orchestration_depth {
            LIMIT_HITS.count("orchestration_depth");
            return Err(format!(
                "Orchestrations are nested more than {depth} deep (saltern: orchestration_depth); does one call itself?"
            ));
        }
        CURRENT.set(Some(Lineage { depth: depth + 1, threads, tracker }));
        Ok(Inside(outer))
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

impl<'scope, T: Send + 'scope> Work<'scope, T> {
    /// With no thread to spare it is done here and now: those that have the threads may be waiting for this one.
    pub fn start(scope: &'scope Scope<'scope, '_>, work: impl FnOnce() -> T + Clone + Send + 'scope) -> Self {
        let lineage = CURRENT.with_borrow(Clone::clone);
        let Some(permit) = lineage.as_ref().and_then(|lineage| lineage.threads.clone().try_acquire_owned().ok()) else {
            LIMIT_HITS.count("orchestration_parallel_steps");
            return Work::Done(work());
        };
        let copy = work.clone();
        let thread = Builder::new().name("orchestration".into()).stack_size(STACK_BYTES).spawn_scoped(scope, || {
            let _permit = permit;
            CURRENT.set(lineage);
            copy()
        });
        thread.map_or_else(|_| Work::Done(work()), Work::Running)
    }

    pub fn is_done(&self) -> bool {
        !matches!(self, Work::Running(thread) if !thread.is_finished())
    }

    pub fn finish(self) -> T {
        match self {
            Work::Running(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Work::Done(result) => result,
        }
    }
}
