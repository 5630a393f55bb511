//! Bytes to messages and back. Does no I/O and reads no clock.

pub mod crypto;
pub mod envelope;
pub mod event;
pub mod reply;
mod trim;
pub mod zmtp;

#[cfg(test)]
mod tests;
#[cfg(test)]
mod zmtp_tests;
