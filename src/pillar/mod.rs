//! A minion's pillar: top files, includes and `ext_pillar` sources, its request, and healing one that failed.

mod compile;
pub mod healing;
mod includes;
pub mod records;
pub mod requests;
mod sources;
mod top;
