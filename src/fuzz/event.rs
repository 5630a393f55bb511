//! An event socket gives the same events however its bytes are split; events read back, and long ones are trimmed.

use super::seed;
use crate::model::pack::{Map, Verbatim};
use crate::model::{Fields, msgpack};
use crate::wire::event::{Error, Event, Framing};

const FRAME_BYTES: usize = 600;
const EVENT_BYTES: usize = 200;

pub fn check(choice: usize, stream: &[u8]) {
    let whole = receive([stream].into_iter());
    assert_eq!(whole, receive(stream.chunks(1 + choice)));
    for event in whole.0 {
        assert!(event.body().len() <= FRAME_BYTES);
        for framing in [Framing::Bare, Framing::Counted] {
            let frame = [&event.frame_start(framing), event.body()].concat();
            let mut rest = frame.as_slice();
            assert_eq!(Event::split_from(&mut rest, 2 * FRAME_BYTES).unwrap().as_ref(), Some(&event));
            assert!(rest.is_empty());
        }
        if let (Ok(tag), Ok(data)) = (str::from_utf8(event.tag()), event.data()) {
            fire(tag, &data);
        }
    }
}

fn receive<'s>(pieces: impl Iterator<Item = &'s [u8]>) -> (Vec<Event>, Option<Error>) {
    let mut events = Vec::new();
    let mut unread = Vec::new();
    for piece in pieces {
        unread.extend_from_slice(piece);
        let mut rest = unread.as_slice();
        while let Some(outcome) = Event::split_from(&mut rest, FRAME_BYTES).transpose() {
            match outcome {
                Ok(event) => events.push(event),
                Err(error) => return (events, Some(error)),
            }
        }
        assert!(rest.len() <= FRAME_BYTES + 4);
        unread = rest.to_vec();
    }
    (events, None)
}

fn fire(tag: &str, data: &Fields<'_>) {
    let event = Event::new(tag, Map::copy_of(data, &[]), EVENT_BYTES).unwrap();
    let sent = event.data().unwrap();
    assert_eq!(event.tag(), tag.as_bytes());
    assert!(sent.iter().map(|(name, _)| name).eq(data.iter().map(|(name, _)| name)));
    assert!(sent.iter().filter_map(|(_, value)| value.bytes()).all(|text| text.len() <= EVENT_BYTES));
}

pub fn seeds() -> Vec<Vec<u8>> {
    let deep = [vec![0x91; msgpack::MAX_DEPTH - 1], vec![1]].concat();
    let all = [
        Map::new(),
        Map::new().with("id", "web").with("return", Map::new().with("long", "x".repeat(210)).with("ok", true)),
        Map::new().with("deep", Verbatim(&deep)),
    ];
    // As Salt frames it, with the shortest kind of bin.
    let mut seeds = vec![seed(0, b"\0\0\0\x12\x82\xa4head\x80\xa4body\xc4\x04t\n\n\x80")];
    for event in all.map(|data| Event::new("salt/job/1/ret/web", data, usize::MAX).unwrap()) {
        let frames =
            [Framing::Bare, Framing::Counted].map(|framing| [&event.frame_start(framing), event.body()].concat());
        seeds.extend([seed(2, &frames[0]), seed(30, &frames[1]), seed(100, frames.concat())]);
    }
    seeds
}
