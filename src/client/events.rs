//! The connecting side of the two event sockets.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use chrono::{NaiveDateTime, Utc};
use rustix::process::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::time::timeout_at;

use crate::config::Config;
use crate::events::{NOTICE, stamped};
use crate::model::pack::Map;
use crate::wire::event::{self, Event, Framing, LISTEN_SOCKET, SEND_SOCKET};

const READ_BYTES: usize = 64 << 10;
/// How long a listener that is past its deadline waits for more, if what it has read so far is older than that.
const CATCHING_UP: Duration = Duration::from_secs(1);
/// The same, if it has read nothing since the deadline.
const LAST_LOOK: Duration = Duration::from_millis(10);
const SEND_PATIENCE: Duration = Duration::from_secs(5);

/// A connection that reads events from the bus.
pub struct Listener {
    stream: UnixStream,
    buffer: Vec<u8>,
    taken: usize,
    place: Place,
}

/// Where the last event stands, if it was read after the deadline.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    InTime,
    /// It was fired before the deadline, and more such may follow.
    Behind,
    /// It was fired after the deadline, so all before that have been read.
    Past,
}

/// Why there are no more events.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the master closed the event socket: it has stopped, or this command fell too far behind")]
    Closed,
    #[error("the event socket: {0}")]
    Malformed(#[from] event::Error),
}

impl From<Error> for String {
    fn from(error: Error) -> String {
        error.to_string()
    }
}

/// A connection that fires events into the bus.
pub struct Sender(std::os::unix::net::UnixStream);

impl Listener {
    pub async fn connect(config: &Config) -> Result<Self, String> {
        let path = config.sock_dir.join(LISTEN_SOCKET);
        match UnixStream::connect(&path).await {
            Ok(stream) => Ok(Listener { stream, buffer: Vec::new(), taken: 0, place: Place::InTime }),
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

    /// `None` once the deadline has passed, and the events before it have been read.
    pub async fn next(&mut self, deadline: Instant) -> Result<Option<Event>, Error> {
        let place = std::mem::replace(&mut self.place, Place::InTime);
        if place == Place::Past && deadline <= Instant::now() {
            return Ok(None);
        }
        loop {
            let mut rest = &self.buffer[self.taken..];
            let event = Event::split_from(&mut rest, usize::MAX)?;
            self.taken = self.buffer.len() - rest.len();
            if let Some(event) = event {
                self.place = Place::of(&event, deadline);
                return Ok(Some(event));
            }
            self.buffer.drain(..std::mem::take(&mut self.taken));
            self.buffer.reserve(READ_BYTES);
            let patience = if place == Place::Behind || !self.buffer.is_empty() { CATCHING_UP } else { LAST_LOOK };
            let end = deadline.max(Instant::now() + patience);
            match timeout_at(end.into(), self.stream.read_buf(&mut self.buffer)).await {
                Ok(Ok(1..)) => {}
                Ok(_) => return Err(Error::Closed),
                Err(_) => return Ok(None),
            }
        }
    }
}

impl Place {
    fn of(event: &Event, deadline: Instant) -> Place {
        let Some(lateness) = Instant::now().checked_duration_since(deadline) else { return Place::InTime };
        if event.tag().ends_with(NOTICE.as_bytes()) {
            return Place::Behind;
        }
        let fired = event.data().ok().and_then(|data| data.str("_stamp")?.parse::<NaiveDateTime>().ok());
        let age = fired.and_then(|fired| (Utc::now().naive_utc() - fired).to_std().ok());
        if age.is_some_and(|age| age > lateness) { Place::Behind } else { Place::Past }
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
