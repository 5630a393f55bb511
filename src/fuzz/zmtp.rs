//! A connection gives the same frames however its bytes are split, and a frame that we write reads back.

use std::net::Ipv4Addr;
use std::sync::LazyLock;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};

use super::seed;
use crate::net::byte_pool::BytePool;
use crate::net::error::ConnectionError;
use crate::transport::zmtp::link::Link;
use crate::wire::zmtp::{self, Command, Error, GREETING_BYTES, Greeting, Header, Kind, Role, SMALL_FRAME_BYTES};

const LONGEST_FRAME: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(86_400);

type Frames = Vec<(Kind, Vec<u8>)>;

thread_local! {
    static PORT: LazyLock<(TcpListener, Runtime)> = LazyLock::new(|| {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        (runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).unwrap(), runtime)
    });
}

pub fn check(choice: usize, stream: &[u8]) {
    let role = [Role::Router, Role::Publisher][choice % 2];
    let mut whole = Frames::new();
    let mut in_pieces = Frames::new();
    let fault = read_whole(role, stream, &mut whole).err();
    // Each piece costs system calls, so there are only so many.
    let pieces = stream.chunks((1 + choice / 2).max(stream.len() / 100));
    match PORT.with(|port| port.1.block_on(send(&port.0, role, pieces, &mut in_pieces))) {
        ConnectionError::Zmtp(error) => assert_eq!(Some(error), fault),
        ConnectionError::NotSmall(_) => assert_eq!(Some(Error::Malformed), fault),
        _ => assert_eq!(None, fault),
    }
    assert_eq!(whole, in_pieces);
    for (kind, body) in whole {
        let mut written = Vec::new();
        zmtp::write_frame(&mut written, kind, &body);
        let (header, start) = Header::parse(&written).unwrap().unwrap();
        assert_eq!((header, &written[start..]), (Header { kind, length: body.len() as u64 }, &body[..]));
        Command::from_subscriber_message(&body);
        if let Ok(Command::Ping { context }) = Command::parse(&body) {
            assert!(context.len() <= 16 && zmtp::pong(context).ends_with(context));
        }
    }
}

/// With every byte at hand, and so with no buffer to get wrong.
fn read_whole(role: Role, stream: &[u8], frames: &mut Frames) -> Result<(), Error> {
    if Greeting::parse(stream)?.is_none() {
        return Ok(());
    }
    let mut rest = &stream[GREETING_BYTES..];
    let mut is_admitted = false;
    while let Some((Header { kind, length }, start)) = Header::parse(rest)? {
        if length > SMALL_FRAME_BYTES as u64 && !(is_admitted && kind == Kind::Last) {
            return Err(Error::Malformed);
        }
        let Some((body, after)) = rest[start..].split_at_checked(length as usize) else { break };
        match kind {
            _ if is_admitted => frames.push((kind, body.to_vec())),
            Kind::Command => _ = role.admit(body)?,
            _ => return Err(Error::Malformed),
        }
        (rest, is_admitted) = (after, true);
    }
    Ok(())
}

/// Why the connection ended.
async fn send(
    port: &TcpListener,
    role: Role,
    pieces: impl Iterator<Item = &[u8]>,
    frames: &mut Frames,
) -> ConnectionError {
    let mut peer = TcpStream::connect(port.local_addr().unwrap()).await.unwrap();
    peer.set_nodelay(true).unwrap();
    let stream = port.accept().await.unwrap().0;
    let write = async {
        for piece in pieces {
            _ = peer.write_all(piece).await;
            tokio::task::yield_now().await;
        }
        _ = peer.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        Err(fault) = receive(stream, role, frames) => fault,
        fault = write => fault,
    }
}

async fn receive(stream: TcpStream, role: Role, frames: &mut Frames) -> Result<(), ConnectionError> {
    let pool = BytePool::new("frames", LONGEST_FRAME as usize, TIMEOUT);
    let (mut link, _) = Link::open(stream, role, TIMEOUT).await?;
    loop {
        frames.push(match link.peek().await? {
            (Header { kind: Kind::Last, length: length @ ..=LONGEST_FRAME }, start) => {
                (Kind::Last, link.body(start, length as usize, &mut pool.charge(), true).await?)
            }
            (Header { kind: Kind::Last, length }, _) => {
                return Err(ConnectionError::TooLong { length, option: "frame_bytes", limit: LONGEST_FRAME as usize });
            }
            _ => link.small_frame().await?,
        });
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let request = |length: usize| {
        let mut frames = Vec::new();
        zmtp::write_frame(&mut frames, Kind::Leading, b"");
        zmtp::write_frame(&mut frames, Kind::Last, &Vec::from_iter((0..length).map(|at| at as u8)));
        frames
    };
    let mut named = zmtp::opening(b"")[..GREETING_BYTES].to_vec();
    zmtp::write_frame(&mut named, Kind::Command, b"\x05READY\x0bSocket-Type\0\0\0\x04XSUB\x08Identity\0\0\0\x03web");
    let streams = [
        (0, [zmtp::opening(b"REQ"), request(5), zmtp::ping(), request(300)]),
        (0, [zmtp::opening(b"DEALER"), request(0), request(1500), zmtp::pong(b"context")]),
        (1, [zmtp::opening(b"SUB"), zmtp::subscription_to_all(), zmtp::ping(), b"\x04\x08\x06CANCELa".into()]),
        (1, [named, b"\0\x0a\x01broadcast".into(), b"\0\x01\0".into(), b"\x02\0\0\x01\0\0\0\0\0".into()]),
    ];
    streams.iter().flat_map(|(role, parts)| [0, 12, 254].map(|size| seed(role + size, parts.concat()))).collect()
}
