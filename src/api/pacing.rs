//! A connection whose peer must keep reading, and which closes without losing its last reply.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};
use tracing::warn;

use crate::util::metrics::LIMIT_HITS;

/// Closing over unread bytes resets a connection, and a client that is still sending would never see its 413.
const LINGER: Duration = Duration::from_secs(5);

/// A stream whose writes fail if the peer takes nothing for too long.
pub struct Paced<S> {
    stream: S,
    peer: std::net::SocketAddr,
    time_limit: Duration,
    stall: Option<Pin<Box<Sleep>>>,
    lingering: Option<Pin<Box<Sleep>>>,
}

impl<S: Unpin> Paced<S> {
    pub fn new(stream: S, peer: std::net::SocketAddr, time_limit: Duration) -> Self {
        Paced { stream, peer, time_limit, stall: None, lingering: None }
    }

    fn pace<T>(
        &mut self,
        context: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if let Poll::Ready(outcome) = write(Pin::new(&mut self.stream), context) {
            self.stall = None;
            return Poll::Ready(outcome);
        }
        let time_limit = self.time_limit;
        ready!(self.stall.get_or_insert_with(|| Box::pin(sleep(time_limit))).as_mut().poll(context));
        LIMIT_HITS.count("api_seconds");
        warn!("Closed the connection of {} to the API: it has stopped reading (saltern: api_seconds)", self.peer);
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Paced<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, into)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Paced<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.pace(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.pace(context, |stream, context| stream.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    /// Neither kind of stream keeps bytes back, so a flush is no sign that the peer reads.
    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.lingering.is_none() {
            ready!(self.pace(context, S::poll_shutdown))?;
        }
        if self.lingering.get_or_insert_with(|| Box::pin(sleep(LINGER))).as_mut().poll(context).is_ready() {
            return Poll::Ready(Ok(()));
        }
        let mut room = [0; 16 << 10];
        loop {
            let mut unwanted = ReadBuf::new(&mut room);
            if ready!(self.as_mut().poll_read(context, &mut unwanted)).is_err() || unwanted.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    }
}
