//! Salt's two event sockets: local programs listen on one and fire events into the other.

use std::sync::Arc;

use bytes::Buf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::Server;
use super::admission::ConnectionPermit;
use super::link::ConnectionError;
use crate::events::audit;
use crate::jobs::batch_runs::Notice;
use crate::model::text::shorten;
use crate::util::broadcast::Reader;
use crate::wire::event::Event;

const READ_BYTES: usize = 16 << 10;

impl Server {
    pub(super) async fn serve_listener(
        self: Arc<Self>,
        mut stream: UnixStream,
        mut events: Reader<Event>,
        _seat: ConnectionPermit,
    ) -> Result<(), ConnectionError> {
        let behind = ConnectionError::Behind("listener_backlog_bytes");
        let mut ignored = [0; 64];
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                read = stream.read(&mut ignored) => if read? == 0 { return Ok(()) } else { continue },
            };
            let Some(event) = event else { return Err(behind) };
            let start = event.frame_start(self.framing);
            let mut frame = Buf::chain(start.as_slice(), event.body());
            tokio::select! {
                biased;
                written = stream.write_all_buf(&mut frame) => written?,
                () = events.cut_off() => return Err(behind),
            }
        }
    }

    pub(super) async fn serve_sender(
        self: Arc<Self>,
        mut stream: UnixStream,
        _seat: ConnectionPermit,
    ) -> Result<(), ConnectionError> {
        let (mut unread, mut operator) = (Vec::new(), operator_behind(&stream));
        loop {
            unread.reserve(READ_BYTES);
            if stream.read_buf(&mut unread).await? == 0 {
                return Ok(());
            }
            let mut rest = unread.as_slice();
            while let Some(event) = Event::split_from(&mut rest, self.master().config.limits.frame_bytes)? {
                if event.tag() == audit::INTRODUCTION.as_bytes() {
                    operator = event.data().ok().and_then(|data| data.str("user").map(shorten)).unwrap_or(operator);
                    continue;
                }
                audit::follow(&event, &operator);
                self.follow_deploy(&event);
                // The next event waits, so that a run's states are kept in their order.
                if let Some(notice) = Notice::in_event(&event) {
                    let runs = self.master().jobs.batch_runs.clone();
                    self.master().events.relay(event);
                    _ = tokio::task::spawn_blocking(move || runs.take_notice(notice)).await;
                    continue;
                }
                self.master().events.relay(event);
            }
            unread.drain(..unread.len() - rest.len());
            if unread.is_empty() {
                unread.shrink_to(READ_BYTES);
            }
        }
    }
}

/// Salt's own tools do not say who runs them. The login uid is the one that outlasts `sudo`.
fn operator_behind(stream: &UnixStream) -> String {
    let Ok(peer) = stream.peer_cred() else { return "an unknown user".into() };
    let login = peer.pid().and_then(|pid| std::fs::read_to_string(format!("/proc/{pid}/loginuid")).ok());
    match login.and_then(|uid| uid.parse().ok()).filter(|uid: &u32| ![u32::MAX, peer.uid()].contains(uid)) {
        Some(login) => format!("uid {} (login uid {login})", peer.uid()),
        None => format!("uid {}", peer.uid()),
    }
}
