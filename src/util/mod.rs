//! Caches, queues and counters that know nothing of Salt.

pub mod broadcast;
pub mod cache;
pub mod disk_space;
pub mod fair_queue;
pub mod live;
pub mod metrics;
pub mod spill;
