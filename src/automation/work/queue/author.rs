//! Looks up a queued job's author on a thread of its own, so that a directory that hangs holds up only that job.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use crate::access::{AccessError, Holder};
use crate::master::Master;
use crate::model::budget::STACK_BYTES;

/// An outcome, also a failure, is used for this long.
const FRESH: Duration = Duration::from_secs(10);
/// Enough where no back end has to be asked.
const PATIENCE: Duration = Duration::from_millis(20);

type Outcome = Result<Holder, AccessError>;

/// The latest outcome, and the lookup that is under way.
#[derive(Default)]
pub struct AuthorLookup {
    latest: Option<(Outcome, Instant)>,
    coming: Option<Receiver<Outcome>>,
}

impl AuthorLookup {
    /// `None` until there is a fresh outcome.
    pub fn refresh(&mut self, master: &Arc<Master>, author: &[u8]) -> Result<Option<&Outcome>, String> {
        if self.latest.as_ref().is_some_and(|(_, time)| time.elapsed() < FRESH) {
            return Ok(self.latest());
        }
        let (coming, patience) = match self.coming.take() {
            Some(coming) => (coming, Duration::ZERO),
            None => (start(master.clone(), author.to_vec())?, PATIENCE),
        };
        match coming.recv_timeout(patience) {
            Ok(outcome) => Ok(Some(&self.latest.insert((outcome, Instant::now())).0)),
            Err(RecvTimeoutError::Timeout) => {
                self.coming = Some(coming);
                Ok(None)
            }
            Err(RecvTimeoutError::Disconnected) => Err("the lookup of its user has crashed".into()),
        }
    }

    pub fn latest(&self) -> Option<&Outcome> {
        self.latest.as_ref().map(|(outcome, _)| outcome)
    }
}

fn start(master: Arc<Master>, author: Vec<u8>) -> Result<Receiver<Outcome>, String> {
    let (sender, receiver) = sync_channel(1);
    let thread = std::thread::Builder::new().name("author".into()).stack_size(STACK_BYTES);
    let started = thread.spawn(move || _ = sender.send(master.access.look_up(&author)));
    started.map(|_| receiver).map_err(|error| format!("cannot start a thread: {error}"))
}
