//! Key rings and child programs.

pub mod gpg_home;
mod init;
pub mod user;

pub use init::init;
