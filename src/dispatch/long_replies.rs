//! Replies to our own commands that may be of any size, and so go out a piece at a time.
//!
//! A reply that fits one piece is sent as it is. Otherwise each reply has a [`PIECE`] and, unless it is the last, the
//! very request with which to ask for the [`NEXT`]. The rest of the reply belongs to the connection, and goes with it.

use crate::document::{Document, PART_BYTES, Pieces};
use crate::model::pack::{Bin, Map};
use crate::wire::envelope::Envelope;
use crate::wire::reply::{self, NEXT, PIECE};

/// What a connection has yet to fetch of its last reply, if anything.
#[derive(Default)]
pub struct LongReply(Option<Box<Rest>>);

struct Rest {
    pieces: Pieces,
    /// It holds a random number, since a proxy may carry several users' requests on one connection.
    request: Vec<u8>,
}

impl LongReply {
    /// Gives what to send first.
    pub async fn begin(&mut self, whole: Document) -> Vec<u8> {
        if let Some(short) = whole.at_hand(PART_BYTES) {
            return short.raw().to_vec();
        }
        let mut ticket = [0; 16];
        if let Err(error) = openssl::rand::rand_bytes(&mut ticket) {
            return reply::error("SaltRunnerError", &error.to_string());
        }
        let request = Envelope::clear(Map::new().with("cmd", NEXT).with("ticket", Bin(&ticket)));
        self.next_piece(Rest { pieces: whole.pieces(), request }.into()).await
    }

    /// The next piece, if that is what `frame` asks for.
    pub async fn answer(&mut self, frame: &[u8]) -> Option<Vec<u8>> {
        let asks_for =
            |rest: &mut Box<Rest>| rest.request.len() == frame.len() && openssl::memcmp::eq(&rest.request, frame);
        let rest = self.0.take_if(asks_for)?;
        Some(self.next_piece(rest).await)
    }

    /// It takes no place in a lane, whose refusal would lose a result that is finished.
    async fn next_piece(&mut self, mut rest: Box<Rest>) -> Vec<u8> {
        let read = move || Ok((rest.pieces.next().transpose()?.unwrap_or_default(), rest));
        match tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.to_string())) {
            Ok((piece, rest)) => {
                self.0 = Some(rest).filter(|rest| !rest.pieces.is_done());
                let next = self.0.as_ref().map(|rest| Bin(&rest.request));
                Map::new().with(PIECE, Bin(&piece)).with_some(NEXT, next).finish()
            }
            Err(problem) => {
                tracing::warn!("Could not send the whole of a result: {problem}");
                reply::error("SaltRunnerError", &problem)
            }
        }
    }
}
