//! Key rings and child programs.

pub mod gpg_home;
mod init;

pub use init::init;
