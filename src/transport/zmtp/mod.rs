//! Salt's ZeroMQ transport: the request port and the publish port.

pub mod link;
mod publisher;
mod requests;

use std::sync::Arc;
use std::time::Duration;

use crate::dispatch::Dispatcher;
use crate::net::byte_pool::BytePool;

/// What all ZeroMQ connections share.
pub struct Zmtp {
    dispatcher: Arc<Dispatcher>,
    frame_timeout: Duration,
    /// Short frames have a share of their own, so that long ones cannot keep sign-ins and pings out.
    short_frames: BytePool,
    /// Short frames that may be returns, once it is sure that they will not stall.
    middling_frames: BytePool,
    long_frames: BytePool,
    replies: BytePool,
}

impl Zmtp {
    pub fn new(dispatcher: Arc<Dispatcher>) -> Self {
        let limits = &dispatcher.master().config.limits;
        let frame_timeout = limits.frame_seconds;
        let quarter = limits.unverified_bytes / 4;
        let long_frames = BytePool::new("unverified_bytes", limits.unverified_bytes - 2 * quarter, frame_timeout);
        Zmtp {
            short_frames: BytePool::new("unverified_bytes", quarter, frame_timeout),
            middling_frames: BytePool::new("unverified_bytes", quarter, frame_timeout),
            long_frames: long_frames.with_reserve(quarter),
            replies: BytePool::new("reply_bytes", limits.reply_bytes, frame_timeout),
            frame_timeout,
            dispatcher,
        }
    }
}
