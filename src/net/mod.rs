//! What every listener shares: ports, the limits on connections and buffered bytes, and the daemon's orderly end.

pub mod admission;
pub mod byte_pool;
pub mod drain;
pub mod error;
pub mod port;

use std::time::Duration;

/// After a failed `accept`, which mostly means that descriptors or memory have run out.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
