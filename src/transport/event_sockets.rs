//! Salt's two event sockets: local programs listen on one and fire events into the other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Buf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::dispatch::Dispatcher;
use crate::events::{Events, Listener, Noticed, audit};
use crate::model::text::shorten;
use crate::net::admission::ConnectionPermit;
use crate::net::error::ConnectionError;
use crate::wire::event::Event;
use crate::wire::event::Framing;

const READ_BYTES: usize = 16 << 10;
/// How often a listener that stays behind is looked at, for notices that are due to it.
const NOTICE_PERIOD: Duration = Duration::from_millis(250);

pub async fn serve_listener(
    framing: Framing,
    mut stream: UnixStream,
    events: Arc<Events>,
    mut listener: Listener,
    _permit: ConnectionPermit,
) -> Result<(), ConnectionError> {
    let mut ignored = [0; 64];
    let mut noticed = Noticed::default();
    let mut behind_since = None;
    loop {
        let event = tokio::select! {
            event = listener.next() => event,
            read = stream.read(&mut ignored) => if read? == 0 { return Ok(()) } else { continue },
        };
        let event = event.ok_or_else(|| listener.cause())?;
        let began = Instant::now();
        write_event(&mut stream, framing, &event, &listener).await?;
        if listener.is_up_to_date() {
            behind_since = None;
        } else if behind_since.get_or_insert(began).elapsed() >= NOTICE_PERIOD {
            behind_since = Some(Instant::now());
            for notice in events.notices_for(&listener, &mut noticed) {
                write_event(&mut stream, framing, &notice, &listener).await?;
            }
        }
    }
}

async fn write_event(
    stream: &mut UnixStream,
    framing: Framing,
    event: &Event,
    listener: &Listener,
) -> Result<(), ConnectionError> {
    let start = event.frame_start(framing);
    let mut frame = Buf::chain(start.as_slice(), event.body());
    tokio::select! {
        biased;
        written = stream.write_all_buf(&mut frame) => Ok(written?),
        cause = listener.cut_off() => Err(cause.into()),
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
