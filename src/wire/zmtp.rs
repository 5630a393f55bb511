//! ZMTP 3 with the NULL mechanism: greeting, frames and commands.

pub const GREETING_BYTES: usize = 64;
/// The longest command, routing frame or subscription. READY with the longest identity takes 300.
pub const SMALL_FRAME_BYTES: usize = 512;

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

/// How a peer has broken the protocol.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("it does not speak ZeroMQ (ZMTP 3); is its transport set to zeromq?")]
    NotZmtp,
    #[error("it asks for a ZeroMQ security mechanism other than NULL")]
    Mechanism,
    #[error("its kind of socket does not belong on this port; are ret_port and publish_port swapped?")]
    SocketType,
    #[error("it sent a malformed ZeroMQ frame")]
    Malformed,
}

/// The socket that we stand for.
#[derive(Clone, Copy)]
pub enum Role {
    Router,
    Publisher,
}

/// Whether a frame is a command, the last part of a message, or a part before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Command,
    /// A part of a message that has more.
    Leading,
    Last,
}

/// The start of a frame.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub kind: Kind,
    /// As the peer declares it: nothing may be allocated from this.
    pub length: u64,
}

/// A frame that is about the connection itself.
#[derive(Debug, PartialEq)]
pub enum Command<'a> {
    Ready {
        socket_type: &'a [u8],
        identity: &'a [u8],
    },
    Ping {
        context: &'a [u8],
    },
    Subscribe(&'a [u8]),
    Cancel(&'a [u8]),
    /// PONG, and whatever later revisions add.
    Other,
}

/// What a greeting says of the peer.
#[derive(Debug, PartialEq)]
pub struct Greeting {
    /// PING came with ZMTP 3.1; to earlier peers it is an error.
    pub answers_ping: bool,
}

impl Role {
    pub fn opening(self) -> Vec<u8> {
        opening(match self {
            Role::Router => b"ROUTER",
            Role::Publisher => b"PUB",
        })
    }

    /// The identity in the peer's READY.
    pub fn admit(self, ready: &[u8]) -> Result<&[u8], Error> {
        match (self, Command::parse(ready)?) {
            (Role::Router, Command::Ready { socket_type: b"REQ" | b"DEALER", identity })
            | (Role::Publisher, Command::Ready { socket_type: b"SUB" | b"XSUB", identity }) => Ok(identity),
            (_, Command::Ready { .. }) => Err(Error::SocketType),
            _ => Err(Error::Malformed),
        }
    }
}

impl Greeting {
    /// `None` while more bytes are needed. A stranger is known by its first wrong byte.
    pub fn parse(bytes: &[u8]) -> Result<Option<Greeting>, Error> {
        let wrong = |at: usize, is_right: fn(u8) -> bool| bytes.get(at).is_some_and(|&byte| !is_right(byte));
        if wrong(0, |byte| byte == 0xff) || wrong(9, |byte| byte & 1 == 1) || wrong(10, |major| major >= 3) {
            return Err(Error::NotZmtp);
        }
        match bytes.get(..GREETING_BYTES) {
            None => Ok(None),
            Some(whole) if &whole[12..17] != b"NULL\0" => Err(Error::Mechanism),
            Some(whole) => Ok(Some(Greeting { answers_ping: (whole[10], whole[11]) >= (3, 1) })),
        }
    }
}

impl Header {
    /// The header and its own size, or `None` while more bytes are needed.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Header, usize)>, Error> {
        let Some((&flags, rest)) = bytes.split_first() else { return Ok(None) };
        let kind = match flags & !LONG {
            0 => Kind::Last,
            MORE => Kind::Leading,
            COMMAND => Kind::Command,
            _ => return Err(Error::Malformed),
        };
        Ok(if flags & LONG == 0 {
            rest.first().map(|&length| (Header { kind, length: length.into() }, 2))
        } else {
            rest.first_chunk().map(|&length| (Header { kind, length: u64::from_be_bytes(length) }, 9))
        })
    }
}

impl<'a> Command<'a> {
    pub fn parse(mut body: &'a [u8]) -> Result<Self, Error> {
        Ok(match take_sized(&mut body, 1)? {
            b"READY" => {
                let (mut socket_type, mut identity): (&[u8], &[u8]) = (b"", b"");
                while !body.is_empty() {
                    let name = take_sized(&mut body, 1)?;
                    let value = take_sized(&mut body, 4)?;
                    if name.eq_ignore_ascii_case(b"Socket-Type") {
                        socket_type = value;
                    } else if name.eq_ignore_ascii_case(b"Identity") {
                        identity = value;
                    }
                }
                Command::Ready { socket_type, identity }
            }
            b"PING" => Command::Ping { context: body.get(2..body.len().min(18)).ok_or(Error::Malformed)? },
            b"SUBSCRIBE" => Command::Subscribe(body),
            b"CANCEL" => Command::Cancel(body),
            _ => Command::Other,
        })
    }

    /// ZMTP 3.0 sends subscriptions as messages.
    pub fn from_subscriber_message(body: &'a [u8]) -> Self {
        match body {
            [1, topic @ ..] => Command::Subscribe(topic),
            [0, topic @ ..] => Command::Cancel(topic),
            _ => Command::Other,
        }
    }
}

/// The greeting and READY. NULL needs nothing from the peer first.
pub fn opening(socket_type: &[u8]) -> Vec<u8> {
    let mut out = b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\x01NULL".to_vec();
    out.resize(GREETING_BYTES, 0);
    out.extend(command(&[b"\x05READY\x0bSocket-Type", &(socket_type.len() as u32).to_be_bytes(), socket_type]));
    out
}

pub fn subscription_to_all() -> Vec<u8> {
    command(&[b"\x09SUBSCRIBE"])
}

pub fn write_header(out: &mut Vec<u8>, kind: Kind, length: usize) {
    let flags = match kind {
        Kind::Command => COMMAND,
        Kind::Leading => MORE,
        Kind::Last => 0,
    };
    match u8::try_from(length) {
        Ok(short) => out.extend([flags, short]),
        Err(_) => {
            out.push(flags | LONG);
            out.extend((length as u64).to_be_bytes());
        }
    }
}

pub fn write_frame(out: &mut Vec<u8>, kind: Kind, body: &[u8]) {
    write_header(out, kind, body.len());
    out.extend_from_slice(body);
}

/// A PING that sets the peer no time limit of its own.
pub fn ping() -> Vec<u8> {
    command(&[b"\x04PING\0\0"])
}

pub fn pong(context: &[u8]) -> Vec<u8> {
    command(&[b"\x04PONG", context])
}

fn command(parts: &[&[u8]]) -> Vec<u8> {
    let mut out = Vec::new();
    write_frame(&mut out, Kind::Command, &parts.concat());
    out
}

/// Takes a field that follows its length, which is `width` bytes wide.
fn take_sized<'a>(input: &mut &'a [u8], width: usize) -> Result<&'a [u8], Error> {
    let length = input.split_off(..width).ok_or(Error::Malformed)?;
    let length = length.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
    input.split_off(..length).ok_or(Error::Malformed)
}
