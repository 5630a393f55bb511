//! What the master does on request beside serving minions. Touches no socket, and its callers have passed `access`.

pub mod batch_driver;
mod failure;
mod first_fetch;
pub mod orchestration;
pub mod reactor;
pub mod returners;
pub mod runners;
pub mod schedule;
pub mod supervisor;
pub mod templates;
pub mod wheel;
pub mod work;
