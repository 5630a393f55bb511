//! On whose behalf work is done.

use std::fmt;
use std::net::IpAddr;

use crate::model::MinionId;

/// Whose turn a piece of work takes in a queue.
#[derive(Clone, Hash, PartialEq, Eq)]
pub enum Owner {
    Minion(MinionId),
    Address(IpAddr),
    /// One who signs in with this minion's accepted key, which anyone may have seen.
    Claimant(MinionId, IpAddr),
    /// A user who has proved their name, or whoever signs in under an accepted id. It counts only in the log.
    Named(String),
    /// The events of all sign-ins, which anyone can cause.
    SignIns,
    /// The events of all webhooks.
    Webhooks,
    Master,
}

tokio::task_local! {
    /// Whose connection or request the running code serves. The log gives each of them an allowance of its own.
    pub static SENDER: Owner;
}

impl fmt::Display for Owner {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Owner::Minion(id) => write!(out, "the minion {id}"),
            Owner::Address(address) => write!(out, "{address}"),
            Owner::Claimant(id, address) => write!(out, "{id} at {address}"),
            Owner::Named(name) => out.write_str(name),
            Owner::SignIns => out.write_str("sign-ins"),
            Owner::Webhooks => out.write_str("webhooks"),
            Owner::Master => out.write_str("the master"),
        }
    }
}
