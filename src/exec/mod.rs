//! Threads that run work, and the queues before them.

pub mod lane;
pub mod outbox;
