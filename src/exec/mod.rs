//! Threads that run work, and the queues before them.

pub mod lane;
mod lanes;
pub mod orchestrations;
pub mod outbox;
mod owner;
mod waiting_room;

pub use self::lanes::Lanes;
pub use self::owner::{Owner, SENDER};
