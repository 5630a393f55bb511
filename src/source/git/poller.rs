//! When each remote is fetched. A few run at a time, but none can keep the others waiting.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, oneshot};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::fetch::Progress;
use super::mirror::{Mirror, in_background};

/// A remote with no sound mirror is tried again after this, doubling up to its interval.
const FIRST_RETRY: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_secs(1);
const MAX_TICKS: usize = 10;

/// Limits how many fetches run at once.
pub struct Poller {
    prompt: Semaphore,
    /// For remotes whose last fetch outstayed its turn.
    slow: Semaphore,
}

impl Poller {
    pub fn new(fetches: usize) -> Self {
        Poller { prompt: Semaphore::new(fetches), slow: Semaphore::new(fetches) }
    }

    pub async fn keep_fresh(self: Arc<Self>, mirror: Arc<Mirror>, every: Duration) {
        verify(&mirror).await;
        let mut retry = FIRST_RETRY;
        let mut is_slow = false;
        loop {
            let started = Instant::now();
            is_slow = self.refresh(&mirror, is_slow).await;
            let damaged = async {
                while mirror.is_sound() {
                    mirror.alarm.notified().await;
                }
                // Damage that mending does not cure must not cause one full fetch after another.
                sleep_until(started + retry).await;
            };
            retry = match timeout_at(started + every, damaged).await {
                Ok(()) => (retry * 2).min(every),
                Err(_) if mirror.is_sound() => FIRST_RETRY,
                Err(_) => retry,
            };
        }
    }

    /// Says whether the fetch outstayed its turn.
    async fn refresh(&self, mirror: &Arc<Mirror>, is_slow: bool) -> bool {
        let turn = if is_slow { &self.slow } else { &self.prompt }.acquire().await;
        let progress = mirror.begin();
        let ((answer, answered), (running, mut ended)) = (oneshot::channel(), oneshot::channel::<()>());
        let own = progress.clone();
        let work = move |mirror: &Mirror| {
            mirror.update(&own, |_| _ = answer.send(()));
            drop(running);
        };
        if let Err(failure) = in_background(mirror, work) {
            mirror.record_failure(failure);
        }
        let deadline = Instant::from_std(progress.deadline);
        let wait = async {
            tokio::select! {
                _ = &mut ended => return false,
                () = end_of_turn(&progress, mirror.remote.is_local()) => drop(turn),
            }
            // libgit2 cannot be stopped in every phase. No second thread is started for this remote meanwhile.
            _ = ended.await;
            true
        };
        let watch_deadline = async {
            if timeout_at(deadline, answered).await.is_err() {
                mirror.record_failure(mirror.overdue());
            }
        };
        tokio::join!(wait, watch_deadline).0
    }
}

/// Turns bound the CPU and memory of fetches, and one that mostly waits takes neither.
async fn end_of_turn(progress: &Progress, is_local: bool) {
    for _ in 0..MAX_TICKS {
        let before = progress.work();
        sleep(TICK).await;
        if !is_local && !progress.is_busy_since(before) {
            return;
        }
    }
}

/// Takes no turn, since it must not wait for anybody's network.
async fn verify(mirror: &Arc<Mirror>) {
    let (running, ended) = oneshot::channel::<()>();
    _ = in_background(mirror, move |mirror| {
        mirror.verify();
        drop(running);
    });
    _ = ended.await;
}
