//! Key rings and child programs.

pub mod gpg_home;
