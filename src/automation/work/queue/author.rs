//! Looks up a queued job's author on a thread of its own, so that a directory that hangs holds up only that job.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant};

use crate::access::{AccessError, Holder};
use crate::master::Master;
use crate::model::budget::STACK_BYTES;

/// An outcome, also a failure, serves for new pings for this long.
const FRESH: Duration = Duration::from_secs(10);
/// Enough where no back end has to be asked.
const PATIENCE: Duration = Duration::from_millis(20);

type Outcome = Result<Holder, AccessError>;

/// With when the lookup ended. Nobody takes it while the job is paused.
type Dated = (Outcome, Instant);

/// The latest outcome, and the lookup that is under way.
#[derive(Default)]
pub struct AuthorLookup {
    latest: Option<Dated>,
    coming: Option<Receiver<Dated>>,
}

impl AuthorLookup {
    /// `None` until there is a fresh outcome.
    pub fn refresh(&mut self, master: &Arc<Master>, author: &[u8]) -> Result<Option<&Outcome>, String> {
        self.poll(|| start(master.clone(), author.to_vec()))
    }

    fn poll(&mut self, start: impl FnOnce() -> Result<Receiver<Dated>, String>) -> Result<Option<&Outcome>, String> {
        if !self.is_fresh() {
            let (coming, patience) = match self.coming.take() {
                Some(coming) => (coming, Duration::ZERO),
                None => (start()?, PATIENCE),
            };
            match coming.recv_timeout(patience) {
                Ok(dated) => self.latest = Some(dated),
                Err(RecvTimeoutError::Timeout) => self.coming = Some(coming),
                Err(RecvTimeoutError::Disconnected) => return Err("the lookup of its user has crashed".into()),
            }
        }
        Ok(self.latest().filter(|_| self.is_fresh()))
    }

    fn is_fresh(&self) -> bool {
        self.latest.as_ref().is_some_and(|(_, time)| time.elapsed() < FRESH)
    }

    pub fn latest(&self) -> Option<&Outcome> {
        self.latest.as_ref().map(|(outcome, _)| outcome)
    }
}

fn start(master: Arc<Master>, author: Vec<u8>) -> Result<Receiver<Dated>, String> {
    let (sender, receiver) = sync_channel(1);
    let thread = std::thread::Builder::new().name("author".into()).stack_size(STACK_BYTES);
    let started = thread.spawn(move || _ = sender.send((master.access.look_up(&author), Instant::now())));
    started.map(|_| receiver).map_err(|error| format!("cannot start a thread: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_is_as_old_as_its_lookup_however_late_it_is_taken() {
        for (age, is_used) in [(Duration::ZERO, true), (FRESH, false)] {
            let (sender, receiver) = sync_channel(1);
            sender.send((Ok(Holder::Root), Instant::now() - age)).unwrap();
            let mut lookup = AuthorLookup { latest: None, coming: Some(receiver) };
            assert_eq!(lookup.poll(|| unreachable!()).unwrap().is_some(), is_used);
        }
    }
}
