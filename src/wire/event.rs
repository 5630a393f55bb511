//! Events, and the frames that carry them over Salt's two event sockets.

use super::trim::trim;
use crate::model::pack::{Map, Pack};
use crate::model::{Fields, Packed, msgpack};

/// Their names in `sock_dir`.
pub const LISTEN_SOCKET: &str = "master_event_pub.ipc";
pub const SEND_SOCKET: &str = "master_event_pull.ipc";

const TAG_END: &[u8] = b"\n\n";
/// `{head: {}, body: ` and the marker of a bin with a four-byte length. Salt 3006 needs bin.
const FRAME_START: &[u8] = b"\x82\xa4head\x80\xa4body\xc6";
/// Salt's stand-in for a value that `max_event_size` has no room for.
pub const TRIMMED: &str = "VALUE_TRIMMED";

/// Why an event socket's bytes cannot be read.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("it sent something that is not an event")]
    Malformed,
    #[error("it sent an event of more than {0} bytes (saltern: frame_bytes)")]
    TooLong(usize),
}

/// A tag, two line ends, and a packed map.
#[derive(Debug, PartialEq)]
pub struct Event {
    body: Box<[u8]>,
    tag_bytes: usize,
}

/// Whether each event on a socket has its length before it, which depends on the release of Salt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    Bare,
    /// The length of each frame comes first, as the tools of late 3006 releases expect.
    Counted,
}

impl Event {
    /// Long values are replaced if the data has over `max_bytes`. `None` if the tag would end early,
    /// and so could pass its own text off as the data.
    pub fn new(tag: &str, data: Map, max_bytes: usize) -> Option<Event> {
        if tag.contains("\n\n") || tag.ends_with('\n') {
            return None;
        }
        let mut body = [tag.as_bytes(), TAG_END].concat();
        let start = body.len();
        data.pack(&mut body);
        if let Some(trimmed) = trim(&body[start..], max_bytes) {
            body = [&body[..start], &trimmed].concat();
        }
        Some(Event { body: body.into(), tag_bytes: tag.len() })
    }

    /// Takes one frame of either framing off `input`, or nothing while more bytes are needed.
    pub fn split_from(input: &mut &[u8], max_bytes: usize) -> Result<Option<Event>, Error> {
        // Nothing past the frame's count or the limit is looked at, so the outcome is the same however it arrives.
        let (frame, rest) = if input.first() == FRAME_START.first() {
            match Packed::split_from(&mut &input[..input.len().min(max_bytes)]) {
                Ok(frame) => (frame, &input[frame.raw().len()..]),
                Err(msgpack::Error::Incomplete) if input.len() < max_bytes => return Ok(None),
                Err(msgpack::Error::Incomplete) => return Err(Error::TooLong(max_bytes)),
                Err(_) => return Err(Error::Malformed),
            }
        } else {
            let Some((&length, rest)) = input.split_first_chunk() else { return Ok(None) };
            let length = u32::from_be_bytes(length) as usize;
            if length > max_bytes {
                return Err(Error::TooLong(max_bytes));
            }
            let Some((frame, rest)) = rest.split_at_checked(length) else { return Ok(None) };
            (Packed::parse(frame).map_err(|_| Error::Malformed)?, rest)
        };
        let body = frame.get("body").and_then(Packed::bytes).ok_or(Error::Malformed)?;
        let event = Event::from_body(body).ok_or(Error::Malformed)?;
        *input = rest;
        Ok(Some(event))
    }

    pub fn from_body(body: &[u8]) -> Option<Event> {
        Some(Event { body: body.into(), tag_bytes: body.windows(TAG_END.len()).position(|pair| pair == TAG_END)? })
    }

    pub fn tag(&self) -> &[u8] {
        &self.body[..self.tag_bytes]
    }

    pub fn data(&self) -> Result<Fields<'_>, msgpack::Error> {
        Fields::parse(&self.body[self.tag_bytes + TAG_END.len()..])
    }

    pub fn packed_data(&self) -> Option<Packed<'_>> {
        Packed::parse(&self.body[self.tag_bytes + TAG_END.len()..]).ok()
    }

    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// What goes before [`Event::body`] on a socket.
    pub fn frame_start(&self, framing: Framing) -> Vec<u8> {
        let start = [FRAME_START, &(self.body.len() as u32).to_be_bytes()].concat();
        match framing {
            Framing::Bare => start,
            Framing::Counted => [&((start.len() + self.body.len()) as u32).to_be_bytes(), start.as_slice()].concat(),
        }
    }
}
