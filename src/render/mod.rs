//! Text to values: Jinja, gpg and the pipeline. Opens no file; it is handed what it reads.

pub mod gpg;
pub mod jinja;
