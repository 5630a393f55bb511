//! Keys: who belongs to the fleet, how a minion signs in and proves itself, and what operators do to keys.

pub mod activity;
pub mod admin;
mod autosign;
mod fleet;
mod ledger;
mod master;
pub mod presence;
mod round;
mod sign_in;
pub mod signing;
mod verify;

pub use self::fleet::Fleet;
pub use self::master::existing_master_key;
pub use self::sign_in::SignIns;
pub use self::verify::{Sender, Verified, VerifiedMinion, VerifyError};

use crate::store;
use crate::store::replication::ClusterError;
use crate::wire::crypto;

/// A fault of the master's own in working with keys.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Crypto(#[from] crypto::Error),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
}

fn unix_time() -> std::time::Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests;
