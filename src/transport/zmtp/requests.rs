//! The request port: one task for each connection, with one request in flight.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Zmtp;
use super::link::Link;
use crate::dispatch::Requester;
use crate::net::admission::ConnectionPermit;
use crate::net::byte_pool::STEP_BYTES;
use crate::net::error::ConnectionError;
use crate::wire::zmtp::{self, Command, Kind, Role};

/// Room for the delimiter, and for the names that a chain of proxies puts before it.
const MAX_ROUTE_BYTES: usize = 1024;
/// Sign-ins and pings are shorter, and a whole fleet's requests of this size fit in a lane's queue.
const URGENT_BYTES: usize = 4096;

impl Zmtp {
    pub async fn serve_requests(
        self: Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        permit: ConnectionPermit,
    ) -> Result<(), ConnectionError> {
        let (mut link, _) = Box::pin(Link::open(stream, Role::Router, self.frame_timeout)).await?;
        let presence = self.dispatcher.master().presence.clone();
        let mut requester = Requester::new(peer, permit, &presence);
        while !self.dispatcher.drain.has_begun() {
            tokio::select! {
                // What has arrived already is answered.
                biased;
                woken = link.wake() => woken?,
                () = self.dispatcher.drain.begun() => break,
            }
            let _taken = self.dispatcher.drain.take_request();
            // Boxed, so that ten thousand idle connections do not each keep room for a request.
            Box::pin(self.exchange(&mut link, &mut requester)).await?;
        }
        Ok(())
    }

    async fn exchange(&self, link: &mut Link, requester: &mut Requester<'_>) -> Result<(), ConnectionError> {
        let route = timeout(self.frame_timeout, read_route(link)).await.map_err(|_| ConnectionError::Stalled)??;
        let Some(mut route) = route else { return Ok(()) };
        let (header, start) = link.peek().await?;
        if let Some((option, limit)) = self.dispatcher.limit_broken_by(header.length, requester).await {
            return Err(ConnectionError::TooLong { length: header.length, option, limit });
        }
        let length = header.length as usize;
        let is_proven = requester.is_proven();
        let (pool, is_urgent) = match length {
            _ if length > STEP_BYTES => (&self.long_frames, false),
            _ if length > URGENT_BYTES && (is_proven || link.has_at_hand(start + length)) => {
                (&self.middling_frames, false)
            }
            _ => (&self.short_frames, true),
        };
        let mut arriving = if is_proven && !is_urgent { pool.charge_proven() } else { pool.charge() };
        let frame = link.body(start, length, &mut arriving, is_urgent).await?;
        let arriving = (!is_urgent).then_some(arriving);
        let mut leaving = self.replies.charge();
        let answering = self.dispatcher.exchange(frame, requester, arriving, &mut leaving, link.closed());
        let reply = answering.await.ok_or(ConnectionError::Gone)?;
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
