//! Work that outlasts a request: rollouts, queued jobs and orchestrations, and the view of them beside plain jobs.
//!
//! Requests only change a record in `store::work`. The `supervisor` of the leading node acts on the records, so a
//! restart or another leader goes on from where the last one was.

mod assignment;
pub mod control;
pub mod orchestrations;
pub mod overview;
mod queue;
mod rollout;
mod scan;
pub mod start;
pub mod supervisor;

use std::time::Duration;

/// How long minions get to connect again, after a restart or the loss of a node, before their silence counts.
pub const RECONNECT_TIME: Duration = Duration::from_secs(60);

fn text(error: impl ToString) -> String {
    error.to_string()
}
