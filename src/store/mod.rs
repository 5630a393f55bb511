//! Records on disk: Salt's own layouts, and our state beside them; and the handle by which a cluster learns of changes.
//! Every call here blocks.

pub mod activity;
pub mod batch_runs;
pub mod cached_pillars;
pub mod disk;
pub mod job_history;
pub mod job_trimming;
pub mod jobs;
pub mod keys;
pub mod leftovers;
pub mod lock;
pub mod minion_data;
pub mod operator;
pub mod pillar_errors;
pub mod replication;
pub mod roots;
pub mod rulings;
pub mod sharing;
pub mod state;
mod stores;
pub mod syndics;
pub mod tokens;
mod versioned;
pub mod work;

pub use self::disk::Error;
pub use self::stores::Stores;
