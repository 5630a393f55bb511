//! Framing: from the bytes of a connection to requests, and from replies and publications back to bytes. Another of
//! Salt's transports would be a folder beside `zmtp` that hands its requests to the same `Dispatcher`.

pub mod event_sockets;
pub mod zmtp;
