//! One ZeroMQ connection. An idle one holds no buffer.

use std::io::ErrorKind;
use std::time::Duration;

use bytes::Buf;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::net::byte_pool::{BytePermit, STEP_BYTES};
use crate::net::error::ConnectionError;
use crate::wire::zmtp::{self, GREETING_BYTES, Greeting, Header, Kind, Role, SMALL_FRAME_BYTES};

/// The most that is read before its frame's length is known and paid for.
const READ_AHEAD_BYTES: usize = 1024;
/// The pauses between looks at a short frame that waits for room.
const FIRST_LOOK: Duration = Duration::from_millis(10);
const LAST_LOOK: Duration = Duration::from_secs(2);

/// A TCP stream that reads and writes ZMTP frames.
pub struct Link {
    stream: TcpStream,
    unread: Vec<u8>,
}

/// What the other side's greeting says that it can do.
pub struct Peer {
    pub answers_ping: bool,
}

impl Link {
    pub async fn open(stream: TcpStream, role: Role, time_limit: Duration) -> Result<(Link, Peer), ConnectionError> {
        let mut link = Link { stream, unread: Vec::new() };
        let peer = timeout(time_limit, link.shake_hands(role)).await.map_err(|_| ConnectionError::Stalled)??;
        Ok((link, peer))
    }

    async fn shake_hands(&mut self, role: Role) -> Result<Peer, ConnectionError> {
        self.write(&role.opening(), &[]).await?;
        let greeting = loop {
            match Greeting::parse(&self.unread)? {
                Some(greeting) => break greeting,
                None => self.fill().await?,
            }
        };
        self.consume(GREETING_BYTES);
        let (Kind::Command, ready) = self.small_frame().await? else { return Err(zmtp::Error::Malformed.into()) };
        role.admit(&ready)?;
        Ok(Peer { answers_ping: greeting.answers_ping })
    }

    /// Waits, for however long, until the next frame begins.
    pub async fn wake(&mut self) -> Result<(), ConnectionError> {
        if self.unread.is_empty() { self.fill().await } else { Ok(()) }
    }

    /// The next frame's header and its size, which stay unread.
    pub async fn peek(&mut self) -> Result<(Header, usize), ConnectionError> {
        loop {
            match Header::parse(&self.unread)? {
                Some(header) => return Ok(header),
                None => self.fill().await?,
            }
        }
    }

    /// A command, a routing frame or a subscription. Safe to cancel.
    pub async fn small_frame(&mut self) -> Result<(Kind, Vec<u8>), ConnectionError> {
        let (header, start) = self.peek().await?;
        if header.length > SMALL_FRAME_BYTES as u64 {
            return Err(ConnectionError::NotSmall(SMALL_FRAME_BYTES));
        }
        let end = start + header.length as usize;
        while self.unread.len() < end {
            self.fill().await?;
        }
        let body = self.unread[start..end].to_vec();
        self.consume(end);
        Ok((header.kind, body))
    }

    /// Whether so many bytes can be read without waiting.
    pub fn has_at_hand(&self, bytes: usize) -> bool {
        rustix::io::ioctl_fionread(&self.stream).is_ok_and(|waiting| self.unread.len() + waiting as usize >= bytes)
    }

    /// The frame that [`Link::peek`] saw. Memory follows what `charge` has paid for, not the length declared.
    /// If it is `urgent`, a frame that has arrived whole does not wait for room.
    pub async fn body(
        &mut self,
        start: usize,
        length: usize,
        charge: &mut BytePermit<'_>,
        is_urgent: bool,
    ) -> Result<Vec<u8>, ConnectionError> {
        let at_hand = self.unread.len().min(start + length);
        let mut body = self.unread[start..at_hand].to_vec();
        self.consume(at_hand);
        while body.len() < length {
            let paid = charge.step_bytes().min(length - body.len());
            tokio::select! {
                biased;
                () = charge.grow(paid) => {}
                // One that is whole is gone at once, so it need not queue behind thousands that never will be.
                () = self.has_arrived(paid), if is_urgent => {}
            }
            let end = body.len() + paid;
            if body.capacity() < end {
                body.reserve_exact(length.min(end.max(2 * body.len())) - body.len());
            }
            while body.len() < end {
                let goal = end.min(body.len() + STEP_BYTES);
                let mut part = (&mut self.stream).take((end - body.len()) as u64);
                let read = async {
                    while body.len() < goal {
                        if part.read_buf(&mut body).await? == 0 {
                            return Err(ConnectionError::Gone);
                        }
                    }
                    Ok(())
                };
                charge.step(read).await?;
            }
        }
        Ok(body)
    }

    pub async fn write(&mut self, head: &[u8], body: &[u8]) -> Result<(), ConnectionError> {
        Ok(self.stream.write_all_buf(&mut Buf::chain(head, body)).await?)
    }

    /// Ends only if the other side closes.
    pub async fn closed(&mut self) {
        while self.unread.len() < READ_AHEAD_BYTES {
            if self.fill().await.is_err() {
                return;
            }
        }
        std::future::pending().await
    }

    /// Ends once so many bytes wait in the kernel, which has no notice for that.
    async fn has_arrived(&self, bytes: usize) {
        let mut pause = FIRST_LOOK;
        while rustix::io::ioctl_fionread(&self.stream).is_ok_and(|waiting| waiting < bytes as u64) {
            tokio::time::sleep(pause).await;
            pause = LAST_LOOK.min(2 * pause);
        }
    }

    async fn fill(&mut self) -> Result<(), ConnectionError> {
        // `try_read` never yields, so a peer that keeps sending would keep the worker to itself.
        tokio::task::coop::consume_budget().await;
        loop {
            self.stream.readable().await?;
            let mut chunk = [0; READ_AHEAD_BYTES];
            match self.stream.try_read(&mut chunk) {
                Ok(0) => return Err(ConnectionError::Gone),
                Ok(length) => {
                    self.unread.extend_from_slice(&chunk[..length]);
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    fn consume(&mut self, bytes: usize) {
        self.unread.drain(..bytes);
        if self.unread.is_empty() {
            self.unread = Vec::new();
        }
    }
}
