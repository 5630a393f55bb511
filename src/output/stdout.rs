//! Standard output, whose reader may leave early, as `head` does.

use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static IS_CLOSED: AtomicBool = AtomicBool::new(false);

/// Drops what nobody reads any more. As in Salt, a job or a batch then runs to its end and sets the exit status.
pub struct Stdout;

impl Stdout {
    /// Whatever prints without end should stop then.
    pub fn is_closed() -> bool {
        IS_CLOSED.load(Relaxed)
    }
}

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        unless_closed(io::stdout().write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(io::stdout().flush(), ())
    }
}

fn unless_closed<T>(outcome: io::Result<T>, as_if_done: T) -> io::Result<T> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            IS_CLOSED.store(true, Relaxed);
            Ok(as_if_done)
        }
        outcome => outcome,
    }
}
