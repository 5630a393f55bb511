//! A minion's end of one ZeroMQ connection. The `zeromq` crate would hide when it drops and reconnects.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::wire::zmtp::{self, Command, GREETING_BYTES, Header, Kind};

const READ_BYTES: usize = 1024;
const MAX_FRAME_BYTES: u64 = 64 << 20;
const LONG_FRAME_BYTES: usize = 16 << 10;

/// All minions share one process, so only a few at a time read a long frame into memory.
static LONG_READS: Semaphore = Semaphore::const_new(32);

/// A connection to one of the master's ports.
pub struct Line {
    stream: TcpStream,
    unread: Vec<u8>,
}

impl Line {
    pub async fn for_requests(address: SocketAddr) -> io::Result<Line> {
        Line::open(address, b"REQ").await
    }

    /// Subscribing is not acknowledged, but the answer to a ping shows that it has been read.
    pub async fn for_publications(address: SocketAddr) -> io::Result<Line> {
        let mut line = Line::open(address, b"SUB").await?;
        line.stream.write_all(&[zmtp::subscription_to_all(), zmtp::ping()].concat()).await?;
        while line.frame().await?.0 != Kind::Command {}
        Ok(line)
    }

    /// The request is not held while the reply is awaited.
    pub async fn exchange(&mut self, request: Vec<u8>) -> io::Result<Vec<u8>> {
        let mut out = Vec::with_capacity(request.len() + 16);
        zmtp::write_frame(&mut out, Kind::Leading, b"");
        zmtp::write_frame(&mut out, Kind::Last, &request);
        drop(request);
        self.stream.write_all(&out).await?;
        drop(out);
        self.receive().await
    }

    /// The last frame of the next message.
    pub async fn receive(&mut self) -> io::Result<Vec<u8>> {
        loop {
            match self.frame().await? {
                (Kind::Last, body) => return Ok(body),
                (Kind::Leading, _) => {}
                (Kind::Command, body) => {
                    if let Ok(Command::Ping { context }) = Command::parse(&body) {
                        self.stream.write_all(&zmtp::pong(context)).await?;
                    }
                }
            }
        }
    }

    async fn open(address: SocketAddr, socket_type: &[u8]) -> io::Result<Line> {
        let mut stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        stream.write_all(&zmtp::opening(socket_type)).await?;
        let mut greeting = [0; GREETING_BYTES];
        stream.read_exact(&mut greeting).await?;
        zmtp::Greeting::parse(&greeting).map_err(io::Error::other)?;
        let mut line = Line { stream, unread: Vec::new() };
        line.frame().await.map(|_ready| line)
    }

    async fn frame(&mut self) -> io::Result<(Kind, Vec<u8>)> {
        let mut turn = None;
        loop {
            let mut wanted = READ_BYTES;
            if let Some((header, start)) = Header::parse(&self.unread).map_err(io::Error::other)? {
                if header.length > MAX_FRAME_BYTES {
                    return Err(io::Error::other(format!("a frame has {} bytes", header.length)));
                }
                let end = start + header.length as usize;
                if self.unread.len() >= end {
                    let rest = self.unread.split_off(end);
                    return Ok((header.kind, std::mem::replace(&mut self.unread, rest).split_off(start)));
                }
                wanted = end - self.unread.len();
            }
            if wanted > LONG_FRAME_BYTES && turn.is_none() {
                turn = LONG_READS.acquire().await.ok();
            }
            self.unread.reserve(wanted);
            if self.stream.read_buf(&mut self.unread).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
    }
}
