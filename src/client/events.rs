//! The connecting side of the two event sockets.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::process::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::timeout_at;

use crate::config::Config;
use crate::events::stamped;
use crate::model::pack::Map;
use crate::wire::event::{Event, Framing, LISTEN_SOCKET, SEND_SOCKET};

const READ_BYTES: usize = 64 << 10;
/// How long a listener that is past its deadline goes on reading what had arrived, on a bus that never pauses.
const CATCHING_UP: Duration = Duration::from_secs(1);
const SEND_PATIENCE: Duration = Duration::from_secs(5);

/// A connection that reads events from the bus.
pub struct Listener {
    stream: UnixStream,
    buffer: Vec<u8>,
    taken: usize,
    /// Time spent reading past a deadline since the last one was reported.
    overtime: Duration,
}

/// A connection that fires events into the bus.
pub struct Sender(std::os::unix::net::UnixStream);

impl Listener {
    pub async fn connect(config: &Config) -> Result<Self, String> {
        let path = config.sock_dir.join(LISTEN_SOCKET);
        match UnixStream::connect(&path).await {
            Ok(stream) => Ok(Listener { stream, buffer: Vec::new(), taken: 0, overtime: Duration::ZERO }),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                Err(format!("cannot open {}: {error}; run this as {}", path.display(), config.user))
            }
            Err(error) => Err(format!("cannot reach the master at {}: {error}; is it running?", path.display())),
        }
    }

    /// Returns once the daemon sends this listener what is fired, which it shows with an event of its own.
    pub async fn await_admission(&mut self, config: &Config) -> Result<(), String> {
        const TAG: &str = "saltern/reload/asked";
        let mut sender = Sender::connect(config).ok_or_else(|| format!("run this as root or {}", config.user))?;
        sender.fire(TAG, Map::new()).map_err(|error| format!("cannot reach the master: {error}"))?;
        let deadline = Instant::now() + 6 * SEND_PATIENCE;
        while self.next(deadline).await?.ok_or("the master does not answer")?.tag() != TAG.as_bytes() {}
        Ok(())
    }

    pub fn daemon(&self) -> Result<Pid, String> {
        let pid = self.stream.peer_cred().ok().and_then(|peer| Pid::from_raw(peer.pid()?));
        pid.ok_or_else(|| "the daemon runs in another process namespace; send it SIGHUP from there".into())
    }

    /// `None` once the deadline has passed and nothing more is at hand.
    pub async fn next(&mut self, deadline: Instant) -> Result<Option<Event>, String> {
        loop {
            let mut rest = &self.buffer[self.taken..];
            let event =
                Event::split_from(&mut rest, usize::MAX).map_err(|error| format!("the event socket: {error}"))?;
            self.taken = self.buffer.len() - rest.len();
            if event.is_some() {
                return Ok(event);
            }
            self.buffer.drain(..std::mem::take(&mut self.taken));
            self.buffer.reserve(READ_BYTES);
            let start = Instant::now();
            let read =
                timeout_at(deadline.max(start + CATCHING_UP / 100).into(), self.stream.read_buf(&mut self.buffer))
                    .await;
            if start >= deadline {
                self.overtime += start.elapsed();
            }
            match read {
                Ok(Ok(1..)) if self.overtime < CATCHING_UP => {}
                Ok(Ok(1..)) | Err(_) => {
                    self.overtime = Duration::ZERO;
                    return Ok(None);
                }
                Ok(_) => {
                    return Err("the master closed the event socket: it has stopped, or this command read too slowly \
                        (saltern: listener_backlog_bytes)"
                        .into());
                }
            }
        }
    }
}

impl Sender {
    /// `None` if no master is running, in which case nobody listens either.
    pub fn connect(config: &Config) -> Option<Self> {
        let stream = std::os::unix::net::UnixStream::connect(config.sock_dir.join(SEND_SOCKET)).ok()?;
        stream.set_write_timeout(Some(SEND_PATIENCE)).ok().map(|()| Sender(stream))
    }

    pub fn fire(&mut self, tag: &str, data: Map) -> io::Result<()> {
        let Some(event) = stamped(tag, data, usize::MAX) else { return Ok(()) };
        self.0.write_all(&[&event.frame_start(Framing::Counted), event.body()].concat())
    }
}
