//! Where orchestrations run. One may wait for hours and call runners itself, so each has a thread of its own, which
//! ends with it. They take no slot from other runners, and are never a stuck lane.

use std::sync::Arc;

use tokio::sync::{Semaphore, oneshot};

use crate::config::Limits;
use crate::model::Arena;
use crate::model::budget::{self, STACK_BYTES};
use crate::util::metrics::{LIMIT_HITS, ORCHESTRATIONS};

/// What a waiting orchestration costs beside its own bytes.
const OVERHEAD_BYTES: usize = 1024;

/// Limits how many orchestrations run and wait at once.
pub struct Orchestrations {
    slots: Arc<Semaphore>,
    queue: Semaphore,
}

impl Orchestrations {
    pub fn new(limits: &Limits) -> Self {
        let slots = Arc::new(Semaphore::new(limits.orchestration_slots));
        Orchestrations { slots, queue: Semaphore::new(limits.orchestration_queue_bytes) }
    }

    /// Waits for a slot for as long as that takes, in the order of arrival.
    pub async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce(&Arena) -> T + Send + 'static,
    ) -> Result<T, String> {
        let slot = match self.slots.clone().try_acquire_owned() {
            Ok(slot) => slot,
            Err(_) => {
                LIMIT_HITS.count("orchestration_slots");
                let room = self.queue.try_acquire_many((bytes + OVERHEAD_BYTES).try_into().unwrap_or(u32::MAX));
                let _room = room.map_err(|_| {
                    LIMIT_HITS.count("orchestration_queue_bytes");
                    "too many orchestrations are waiting (saltern: orchestration_queue_bytes, orchestration_slots)"
                })?;
                let _waiting = ORCHESTRATIONS.hold("waiting");
                self.slots.clone().acquire_owned().await.map_err(|error| error.to_string())?
            }
        };
        let (sender, receiver) = oneshot::channel();
        let work = move || {
            let running = ORCHESTRATIONS.hold("running");
            let outcome = budget::catch(|| work(&Arena::default()));
            drop((running, slot));
            _ = sender.send(outcome);
        };
        let thread = std::thread::Builder::new().name("orchestration".into()).stack_size(STACK_BYTES).spawn(work);
        thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        receiver.await.map_err(|error| error.to_string())?.map_err(|abort| abort.to_string())
    }
}
