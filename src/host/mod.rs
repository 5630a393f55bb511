//! Key rings, child programs, name look-ups and HTTP.

pub mod child;
pub mod gpg_home;
pub mod heap;
pub mod http;
mod init;
pub mod interrupts;
pub mod python;
pub mod resolver;
pub mod service_manager;
pub mod usage;
pub mod user;

pub use init::init;
