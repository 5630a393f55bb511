//! The request port: one task for each connection, with one request in flight.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Server;
use super::admission::ConnectionPermit;
use super::dispatch::Admitted;
use super::link::{ConnectionError, Link};
use super::pacing::Turn;
use super::pool::STEP_BYTES;
use super::salt_command::SaltCommand;
use crate::exec::lane::SENDER;
use crate::keys::presence::{ConnectionGuard, Presence};
use crate::util::metrics;
use crate::wire::zmtp::{self, Command, Kind, Role};

/// Room for the delimiter, and for the names that a chain of proxies puts before it.
const MAX_ROUTE_BYTES: usize = 1024;
/// A minion's further connections make room for others as those of strangers do.
const PROVEN_PER_MINION: usize = 8;

impl Server {
    pub(super) async fn serve_requests(
        self: Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        mut permit: ConnectionPermit,
    ) -> Result<(), ConnectionError> {
        let (mut link, _) = Box::pin(Link::open(stream, Role::Router, self.frame_timeout)).await?;
        let presence = self.master().presence.clone();
        let mut line = None;
        while !self.drain.has_begun() {
            tokio::select! {
                // What has arrived already is answered.
                biased;
                woken = link.wake() => woken?,
                () = self.drain.begun() => break,
            }
            let _taken = self.drain.take_request();
            // Boxed, so that ten thousand idle connections do not each keep room for a request.
            Box::pin(self.exchange(&mut link, peer, &presence, &mut line, &mut permit)).await?;
        }
        Ok(())
    }

    async fn exchange<'p>(
        self: &Arc<Self>,
        link: &mut Link,
        peer: SocketAddr,
        presence: &'p Presence,
        line: &mut Option<ConnectionGuard<'p>>,
        permit: &mut ConnectionPermit,
    ) -> Result<(), ConnectionError> {
        let route = timeout(self.frame_timeout, read_route(link)).await.map_err(|_| ConnectionError::Stalled)??;
        let Some(mut route) = route else { return Ok(()) };
        let (header, start) = link.peek().await?;
        let limit = self.master().config.limits.frame_bytes;
        if header.length > limit as u64 {
            return Err(ConnectionError::TooLong(header.length, limit));
        }
        let length = header.length as usize;
        let mut arriving = match length <= STEP_BYTES {
            true => self.short_frames.charge(),
            false if permit.is_proven() => self.long_frames.charge_proven(),
            false => self.long_frames.charge(),
        };
        let frame = link.body(start, length, &mut arriving).await?;
        // A burst of long requests waits in its senders' buffers, not in ours. Short ones are bounded by their lanes.
        let arriving = (length > STEP_BYTES).then_some(arriving);
        let mut leaving = self.replies.charge();
        let arrived = Instant::now();
        let salt_command = SaltCommand::behind(&frame);
        let mut admitted = self.check_sender(frame, peer).await;
        if let Admitted::Sealed(request) = &admitted
            && let Some(minion) = request.minion()
        {
            if presence.hear(minion.id(), peer.ip(), line) <= PROVEN_PER_MINION {
                permit.prove();
            }
            self.master().activity.note_contact(minion.id(), peer.ip());
        }
        let (may_be_dropped, command) = (!admitted.outlives_its_sender(), admitted.label());
        let sender = admitted.sender(peer);
        let turn = SENDER.sync_scope(sender.clone(), || Turn::take(&mut admitted, &self.master().config.limits));
        let reply = tokio::select! {
            biased;
            reply = SENDER.scope(sender, self.answer(admitted, peer, &mut leaving)) => reply,
            () = link.closed(), if may_be_dropped => return Err(ConnectionError::Gone),
        };
        let reply = salt_command.and_then(|command| command.restate(&reply)).unwrap_or(reply);
        drop(arriving);
        metrics::time_request(command, arrived.elapsed());
        leaving.settle(reply.len());
        if let Some(turn) = turn {
            turn.end().await;
        }
        zmtp::write_header(&mut route, Kind::Last, reply.len());
        let mut head = route.as_slice();
        for part in reply.chunks(STEP_BYTES) {
            leaving.step(link.write(std::mem::take(&mut head), part)).await?;
        }
        Ok(())
    }
}

/// The frames before the request, which go back before the reply. `None` if a command came instead.
async fn read_route(link: &mut Link) -> Result<Option<Vec<u8>>, ConnectionError> {
    let mut route = Vec::new();
    while link.peek().await?.0.kind != Kind::Last {
        match link.small_frame().await? {
            (Kind::Leading, _) if route.len() >= MAX_ROUTE_BYTES => {
                return Err(ConnectionError::NotSmall(MAX_ROUTE_BYTES));
            }
            (Kind::Leading, part) => zmtp::write_frame(&mut route, Kind::Leading, &part),
            (Kind::Command, command) if route.is_empty() => {
                if let Command::Ping { context } = Command::parse(&command)? {
                    link.write(&zmtp::pong(context), &[]).await?;
                }
                return Ok(None);
            }
            _ => return Err(zmtp::Error::Malformed.into()),
        }
    }
    Ok(Some(route))
}
