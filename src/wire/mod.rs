//! Bytes to messages and back. Does no I/O and reads no clock.
