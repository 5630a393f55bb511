//! The reasons for closing a connection.

use std::io::{self, ErrorKind};

use crate::events::CutOff;
use crate::wire::{event, zmtp};

/// Why a connection ends.
#[derive(Debug, thiserror::Error)]
pub enum ConnectionError {
    #[error("the other side has gone")]
    Gone,
    #[error(transparent)]
    Zmtp(#[from] zmtp::Error),
    #[error(transparent)]
    Event(#[from] event::Error),
    #[error("it sends a frame of {length} bytes, and the limit is {limit} (saltern: {option})")]
    TooLong { length: u64, option: &'static str, limit: usize },
    #[error("it stalled in a handshake or a frame (saltern: frame_seconds)")]
    Stalled,
    #[error("it stalled in a frame while others waited for room (saltern: {0})")]
    Crowded(&'static str),
    #[error(transparent)]
    ListenerBehind(#[from] CutOff),
    #[error("it reads too slowly (saltern: subscriber_backlog_bytes)")]
    SubscriberBehind,
    #[error("it has stopped answering pings (saltern: subscriber_ping_seconds)")]
    Silent,
    #[error("it has vanished without closing (saltern: keepalive_seconds)")]
    Vanished,
    #[error("it has proved nothing, and others need the room (saltern: connections, and the limit on open files)")]
    Dismissed,
    #[error("it sends a command, a subscription or a route of over {0} bytes")]
    NotSmall(usize),
}

impl ConnectionError {
    /// Its label in `limit_hits_total`, if a limit is the cause.
    pub fn limit(&self) -> Option<&'static str> {
        match self {
            ConnectionError::TooLong { option, .. } => Some(option),
            ConnectionError::Event(event::Error::TooLong(_)) => Some("frame_bytes"),
            ConnectionError::Stalled => Some("frame_seconds"),
            ConnectionError::Silent => Some("subscriber_ping_seconds"),
            ConnectionError::Vanished => Some("keepalive_seconds"),
            ConnectionError::Dismissed => Some("connections"),
            ConnectionError::NotSmall(_) => Some("small_frame_bytes"),
            ConnectionError::ListenerBehind(cause) => cause.limit(),
            ConnectionError::SubscriberBehind => Some("subscriber_backlog_bytes"),
            ConnectionError::Crowded(limit) => Some(limit),
            ConnectionError::Gone | ConnectionError::Zmtp(_) | ConnectionError::Event(_) => None,
        }
    }
}

impl From<io::Error> for ConnectionError {
    fn from(error: io::Error) -> Self {
        // After a time-out the kernel reports the last trouble that it had with the route.
        match error.kind() {
            ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                ConnectionError::Vanished
            }
            _ => ConnectionError::Gone,
        }
    }
}
