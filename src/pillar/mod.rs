//! A minion's pillar: top files, includes and `ext_pillar` sources, its request, and healing one that failed.

mod compile;
pub mod gate;
pub mod healing;
pub mod holdings;
mod includes;
pub mod lint;
pub mod records;
pub mod requests;
mod sources;
mod top;
