//! Starts the interpreter, logs what it and its workers say, and asks it for forks.

use std::io::{self, BufRead, BufReader, IoSlice, PipeReader, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tracing::{debug, error, info, warn};

use super::PythonError;
use super::roster::Listed;
use crate::host::child;
use crate::model::text::{sanitize, shorten};
use crate::model::{Arena, Value, json};

const MODULES: [(&str, &str); 8] = [
    ("saltern_backends", include_str!("child/saltern_backends.py")),
    ("saltern_calls", include_str!("child/saltern_calls.py")),
    ("saltern_faults", include_str!("child/saltern_faults.py")),
    ("saltern_link", include_str!("child/saltern_link.py")),
    ("saltern_parent", include_str!("child/saltern_parent.py")),
    ("saltern_salt", include_str!("child/saltern_salt.py")),
    ("saltern_start", include_str!("child/saltern_start.py")),
    ("saltern_worker", include_str!("child/saltern_worker.py")),
];
/// What process lists show. It runs the first line of its input.
const COMMAND: &str = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))  # saltern";
const START_TIME: Duration = Duration::from_secs(60);
/// Longer than the parent gives its workers to end.
const END_TIME: Duration = Duration::from_secs(3);
const LINE_BYTES: u64 = 8192;

/// The Python process that has imported Salt, and forks workers.
pub struct Parent {
    control: UnixStream,
    process: Option<(Child, Listed)>,
    pub pid: u32,
    /// That of its Salt.
    pub version: String,
}

/// A worker that the parent has been asked for, and that has been told nothing.
pub struct Fork {
    pub(super) talk: UnixStream,
    pub(super) leash: UnixStream,
}

/// Quickly tells whether `interpreter` runs, and gives the version of its Salt.
pub fn probe(interpreter: &Path) -> Result<String, String> {
    let terms = child::Terms { stdin: None, merge_stderr: true, time: START_TIME, output_bytes: 1 << 16 };
    match child::run(command(interpreter, include_str!("child/probe.py")), &terms) {
        Ok(finished) => match String::from_utf8_lossy(&finished.stdout).trim().lines().next_back() {
            Some(said) if said.starts_with("salt ") => Ok(said["salt ".len()..].into()),
            Some("none") => Err("it has no Salt installed".into()),
            said => Err(format!("it is no Python 3: it said '{}'", shorten(said.unwrap_or_default()))),
        },
        Err(child::Error::Io(error)) => Err(format!("cannot run it: {error}")),
        Err(_) => Err("it does not answer as Python 3 does".into()),
    }
}

impl Parent {
    pub const NAME: &str = "parent";

    /// Blocks until Salt is imported. `settings` is a packed map.
    pub fn start(interpreter: &Path, settings: &[u8]) -> Result<Parent, String> {
        let mut parent = Parent::spawn(interpreter).map_err(|error| format!("cannot run it: {error}"))?;
        let arena = Arena::default();
        let as_json = |value| json::dump(value, json::Style::default());
        let modules = arena.dict(MODULES.map(|(name, source)| (name, source.into())));
        let program = [as_json(include_str!("child/boot.py").into())?, as_json(Value::Dict(modules))?].join("\n");
        let mut line = Vec::new();
        let exchanged = (&parent.control)
            .write_all(format!("{program}\n{}\n", settings.len()).as_bytes())
            .and_then(|()| (&parent.control).write_all(settings))
            .and_then(|()| BufReader::new(&parent.control).take(4 * LINE_BYTES).read_until(b'\n', &mut line));
        let answer = str::from_utf8(&line).ok().and_then(|line| json::parse(&arena, line).ok());
        match (answer.and_then(|answer| answer.field("version")), answer.and_then(|answer| answer.field("fault"))) {
            (Some(version), _) => parent.version = version.to_string(),
            (_, Some(fault)) => return Err(format!("Salt did not load: {}", PythonError::read(fault))),
            _ if exchanged.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) => {
                return Err(format!("it did not start within {} s", START_TIME.as_secs()));
            }
            _ => return Err("it ended before it had loaded Salt; what it said is in the log".into()),
        }
        Ok(parent)
    }

    fn spawn(interpreter: &Path) -> io::Result<Parent> {
        let ((control, theirs), (said, saying)) = (UnixStream::pair()?, io::pipe()?);
        control.set_read_timeout(Some(START_TIME))?;
        control.set_write_timeout(Some(START_TIME))?;
        let mut command = command(interpreter, COMMAND);
        command.stdin(OwnedFd::from(theirs)).stdout(saying.try_clone()?).stderr(saying).process_group(0);
        let (sender, spawned) = sync_channel(1);
        // The kernel tells the child when the thread that started it ends, so that thread must outlast it.
        std::thread::Builder::new().name("python".into()).spawn(move || {
            _ = sender.send(command.spawn());
            drop(command);
            log(said);
        })?;
        let child = spawned.recv().map_err(io::Error::other)??;
        let pid = child.id();
        Ok(Parent { control, process: Some((child, Listed::new(Parent::NAME, pid))), pid, version: String::new() })
    }

    /// Does not wait for the process.
    pub fn fork(&self) -> io::Result<Fork> {
        let ((talk, their_talk), (leash, their_leash)) = (UnixStream::pair()?, UnixStream::pair()?);
        let theirs = [their_talk.as_fd(), their_leash.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&theirs));
        sendmsg(&self.control, &[IoSlice::new(b"f")], &mut ancillary, SendFlags::NOSIGNAL)?;
        Ok(Fork { talk, leash })
    }
}

/// The parent ends its workers, and then itself.
impl Drop for Parent {
    fn drop(&mut self) {
        _ = self.control.shutdown(Shutdown::Both);
        let Some((mut child, listed)) = self.process.take() else { return };
        _ = std::thread::Builder::new().spawn(move || {
            let told = Instant::now();
            while child.try_wait().is_ok_and(|status| status.is_none()) && told.elapsed() < END_TIME {
                std::thread::sleep(Duration::from_millis(10));
            }
            _ = child.kill().and_then(|()| child.wait());
            drop(listed);
        });
    }
}

pub(super) fn command(interpreter: &Path, program: &str) -> Command {
    let mut command = Command::new(interpreter);
    command.args(["-c", program]).current_dir("/").env_remove("NOTIFY_SOCKET");
    command
}

/// A record of Python's `logging` starts with its level and a tab.
fn log(said: PipeReader) {
    let mut said = BufReader::new(said);
    let mut line = Vec::new();
    while said.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        let whole = String::from_utf8_lossy(line.trim_ascii_end());
        let record = whole.split_once('\t').and_then(|(level, text)| Some((level.parse::<u8>().ok()?, text)));
        let (level, text) = record.unwrap_or((30, &whole));
        match (level, sanitize(text)) {
            (_, text) if text.is_empty() => {}
            (40.., text) => error!("Python: {text}"),
            (30.., text) => warn!("Python: {text}"),
            (20.., text) => info!("Python: {text}"),
            (_, text) => debug!("Python: {text}"),
        }
        line.clear();
    }
}
