//! Caches, queues and counters that know nothing of Salt.

pub mod broadcast;
pub mod cache;
pub mod fair_queue;
pub mod live;
pub mod metrics;
