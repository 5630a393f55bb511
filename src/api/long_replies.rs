//! Replies of any size, which are written as the client reads them.

use std::sync::Arc;

use bytes::Bytes;
use hyper::StatusCode;
use tokio::runtime::Handle;
use tokio::sync::mpsc::Sender;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Slot;
use super::exchange::Exchange;
use super::formats::Output;
use super::reply::{ApiError, Body, CutShort, Outcome, response};
use crate::document::{Document, PART_BYTES};
use crate::model::budget::{self, STACK_BYTES};

const PIECE_BYTES: usize = 128 << 10;
const GONE: &str = "the client has stopped reading";

/// Passes text to the connection. Only so many work at once, and one that waits for its client is not among them.
struct Writer {
    pieces: Sender<Result<Bytes, CutShort>>,
    unsent: String,
    turns: Arc<Semaphore>,
    turn: Option<OwnedSemaphorePermit>,
    runtime: Handle,
}

impl Exchange {
    /// In the format that the client accepts. `place` is held until the last byte is sent.
    pub(super) async fn reply_in_full(&self, status: StatusCode, document: Document, place: Slot) -> Outcome {
        if let Some(short) = document.at_hand(PART_BYTES) {
            return Ok(self.reply(status, short.raw().to_vec()).await?.map(|body| body.keeping(place)));
        }
        let output = self.output().unwrap_or(Output::Json);
        let (pieces, body) = Body::fallible();
        let turns = self.api().long_replies.clone();
        let writer = Writer { pieces, unsent: String::new(), turns, turn: None, runtime: Handle::current() };
        let peer = self.connection.peer;
        let write = move || {
            if let Err(problem) = writer.write(output, &document) {
                tracing::warn!("The API's reply to {peer} was cut short: {problem}");
            }
            drop(place);
        };
        let thread = std::thread::Builder::new().name("api-reply".into()).stack_size(STACK_BYTES).spawn(write);
        thread.map_err(|error| ApiError::unavailable(format!("cannot start a thread: {error}")))?;
        Ok(response(status, output.content_type(), body))
    }
}

impl Writer {
    fn write(mut self, output: Output, document: &Document) -> Result<(), String> {
        self.take_turn();
        let written = budget::catch(|| output.stream(document, &mut |text| self.add(text)));
        let written = written.unwrap_or_else(|abort| Err(abort.to_string())).and_then(|()| self.send());
        if written.is_err() {
            self.turn = None;
            _ = self.pieces.blocking_send(Err(CutShort));
        }
        written
    }

    fn add(&mut self, text: &str) -> Result<(), String> {
        self.unsent += text;
        if self.unsent.len() >= PIECE_BYTES {
            self.send()?;
            self.take_turn();
        }
        Ok(())
    }

    fn send(&mut self) -> Result<(), String> {
        self.turn = None;
        self.pieces.blocking_send(Ok(std::mem::take(&mut self.unsent).into())).map_err(|_| GONE.into())
    }

    fn take_turn(&mut self) {
        self.turn = self.runtime.block_on(self.turns.clone().acquire_owned()).ok();
    }
}
