//! Salt's two event sockets: local programs listen on one and fire events into the other.

use std::sync::Arc;

use bytes::Buf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::dispatch::Dispatcher;
use crate::events::audit;
use crate::model::text::shorten;
use crate::net::admission::ConnectionPermit;
use crate::net::error::ConnectionError;
use crate::util::broadcast::Reader;
use crate::wire::event::Event;
use crate::wire::event::Framing;

const READ_BYTES: usize = 16 << 10;

pub async fn serve_listener(
    framing: Framing,
    mut stream: UnixStream,
    mut events: Reader<Event>,
    _permit: ConnectionPermit,
) -> Result<(), ConnectionError> {
    let behind = ConnectionError::ListenerBehind;
    let mut ignored = [0; 64];
    loop {
        let event = tokio::select! {
            event = events.next() => event,
            read = stream.read(&mut ignored) => if read? == 0 { return Ok(()) } else { continue },
        };
        let Some(event) = event else { return Err(behind) };
        let start = event.frame_start(framing);
        let mut frame = Buf::chain(start.as_slice(), event.body());
        tokio::select! {
            biased;
            written = stream.write_all_buf(&mut frame) => written?,
            () = events.cut_off() => return Err(behind),
        }
    }
}

pub async fn serve_sender(
    dispatcher: Arc<Dispatcher>,
    mut stream: UnixStream,
    _permit: ConnectionPermit,
) -> Result<(), ConnectionError> {
    let mut unread = Vec::new();
    let mut operator = operator_behind(&stream);
    loop {
        unread.reserve(READ_BYTES);
        if stream.read_buf(&mut unread).await? == 0 {
            return Ok(());
        }
        let mut rest = unread.as_slice();
        while let Some(event) = Event::split_from(&mut rest, dispatcher.master().config.limits.frame_bytes)? {
            if event.tag() == audit::INTRODUCTION.as_bytes() {
                operator = event.data().ok().and_then(|data| data.str("user").map(shorten)).unwrap_or(operator);
                continue;
            }
            dispatcher.take_local_event(event, &operator).await;
        }
        unread.drain(..unread.len() - rest.len());
        if unread.is_empty() {
            unread.shrink_to(READ_BYTES);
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
