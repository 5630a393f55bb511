//! What a runner or a wheel function is asked to do.

use std::time::Duration;

use crate::model::PackedBuf;
use crate::model::pack::Pack;

/// A call of a function on the master, by someone who has the right to. It can wait in a queue.
pub struct RunRequest {
    /// Such as `jobs.active`.
    pub function: String,
    pub user: String,
    /// A list.
    pub positional: PackedBuf,
    /// A map.
    pub named: PackedBuf,
    /// How long a runner waits for minions; `None` is the configured time.
    pub timeout: Option<Duration>,
    /// Packed, for the runners that check the sender's rights themselves. Empty for a sender with every right.
    pub author: Vec<u8>,
    /// A lookup by a command, which may ask again and again. It gets no events and no record.
    pub is_quiet: bool,
}

impl RunRequest {
    pub fn new(function: &str, user: &str, positional: impl Pack, named: impl Pack) -> Self {
        RunRequest {
            function: function.into(),
            user: user.into(),
            positional: PackedBuf::of(positional),
            named: PackedBuf::of(named),
            timeout: None,
            author: Vec::new(),
            is_quiet: false,
        }
    }

    /// What it counts for in a queue.
    pub fn bytes(&self) -> usize {
        self.function.len() + self.user.len() + self.positional.get().raw().len() + self.named.get().raw().len()
    }
}
