//! The daemon's end, as its ports see it. A request that is dropped costs a minion its return, and can hang one of 3007.

use std::time::Duration;

use tokio::sync::watch;

/// How long the requests that were taken may still run.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Tells connections to stop reading, and waits for the requests that they have taken.
#[derive(Default)]
pub struct Drain {
    has_begun: watch::Sender<bool>,
    /// Has a receiver for each request that is not answered yet.
    requests: watch::Sender<()>,
}

/// Holds up the end until it is dropped.
pub struct TakenRequest {
    _counted: watch::Receiver<()>,
}

impl Drain {
    pub fn take_request(&self) -> TakenRequest {
        TakenRequest { _counted: self.requests.subscribe() }
    }

    pub fn has_begun(&self) -> bool {
        *self.has_begun.borrow()
    }

    pub async fn begun(&self) {
        _ = self.has_begun.subscribe().wait_for(|has_begun| *has_begun).await;
    }

    /// Begins, and gives how many requests are still unanswered when it has waited enough.
    pub async fn finish(&self) -> usize {
        self.has_begun.send_replace(true);
        _ = tokio::time::timeout(TIMEOUT, self.requests.closed()).await;
        self.requests.receiver_count()
    }
}
