//! One fork of the parent, and its calls. Dropping it ends the process and all that it started.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, recv};

use super::roster::Listed;
use super::{Fork, Parent, PythonError};
use crate::host::usage;
use crate::model::pack::{Map, Verbatim};
use crate::model::{Arena, Fields, Packed};
use crate::util::metrics::LIMIT_HITS;

/// How often a worker that says nothing is looked at.
const TICK: Duration = Duration::from_millis(100);
/// The same, for one whose sleep somebody wants to know of.
const QUICK_TICK: Duration = Duration::from_millis(20);
const LAST_WORDS_TIME: Duration = Duration::from_secs(3);

/// The daemon's end of a worker process.
pub struct Worker {
    talk: UnixStream,
    /// The parent holds its other end. A byte stops the worker, and the parent then says where it was.
    leash: UnixStream,
    listed: Option<Listed>,
    inherited_bytes: u64,
    pub calls: usize,
    /// A call was cut short, so it can take no other.
    pub is_broken: bool,
}

/// Each limit comes with the name of its option.
#[derive(Clone, Copy)]
pub struct Terms<'t> {
    pub time: (Duration, &'static str),
    /// What is left of that time.
    pub time_left: Duration,
    pub memory_bytes: (usize, &'static str),
    pub message_bytes: (usize, &'static str),
    /// Gives the packed answer to what the worker asks of the daemon meanwhile.
    pub answer: &'t dyn Fn(&Fields<'_>) -> Result<Vec<u8>, String>,
    pub is_wanted: &'t dyn Fn() -> bool,
    /// Is called whenever the worker is found waiting for something.
    pub on_sleep: Option<&'t dyn Fn()>,
}

enum Break {
    Ended,
    /// With the reason.
    Stopped(String),
}

impl Worker {
    /// An `Err` means that the parent is no good.
    pub fn new(parent: &Parent, spare: Option<Fork>, name: &str, terms: &Terms<'_>) -> Result<Worker, String> {
        let failed = |error| format!("cannot fork a worker: {error}");
        let spare = spare.filter(|spare| !has_spoken(&spare.leash));
        let Fork { talk, leash } = spare.map_or_else(|| parent.fork(), Ok).map_err(failed)?;
        talk.set_read_timeout(Some(TICK)).and(talk.set_write_timeout(Some(TICK))).map_err(failed)?;
        leash.set_read_timeout(Some(LAST_WORDS_TIME)).map_err(failed)?;
        let inherited_bytes = usage::anonymous_bytes(parent.pid).unwrap_or_default();
        let mut worker = Worker { talk, leash, listed: None, inherited_bytes, calls: 0, is_broken: false };
        let greeting = worker.receive(terms, Instant::now()).map_err(|cause| worker.fault_of(cause).to_string())?;
        let pid = Packed::parse(&greeting).ok().and_then(|greeting| greeting.get("pid")?.int()?.try_into().ok());
        worker.listed = Some(Listed::new(name, pid.ok_or("the worker's greeting is unreadable")?));
        Ok(worker)
    }

    pub fn pid(&self) -> u32 {
        self.listed.as_ref().map_or(0, |listed| listed.pid)
    }

    /// What it has beyond the memory that it shares with its parent.
    pub fn own_bytes(&self) -> usize {
        usage::anonymous_bytes(self.pid()).unwrap_or_default().saturating_sub(self.inherited_bytes) as usize
    }

    pub fn has_ended(&self) -> bool {
        has_spoken(&self.leash)
    }

    /// Gives the packed reply, which has the `result`.
    pub fn call(&mut self, request: &[u8], terms: &Terms<'_>) -> Result<Vec<u8>, PythonError> {
        (self.calls, self.is_broken) = (self.calls + 1, true);
        let reply = self.converse(request, terms).map_err(|cause| self.fault_of(cause))?;
        let fields = Fields::parse(&reply).map_err(|error| format!("Python's reply is unreadable: {error}"))?;
        self.is_broken = false;
        match fields.get("fault") {
            Some(fault) => Err(PythonError {
                is_missing: fields.flag("is_missing"),
                ..PythonError::read(fault.to_value(&Arena::default()))
            }),
            None => Ok(reply),
        }
    }

    fn converse(&self, request: &[u8], terms: &Terms<'_>) -> Result<Vec<u8>, Break> {
        let started = Instant::now();
        if terms.on_sleep.is_some() {
            _ = self.talk.set_read_timeout(Some(QUICK_TICK));
        }
        self.send(request, terms, started)?;
        loop {
            let message = self.receive(terms, started)?;
            let Some(question) = Fields::parse(&message).ok().filter(|message| message.flag("ask")) else {
                return Ok(message);
            };
            let answer = match (terms.answer)(&question) {
                Ok(result) => Map::new().with("result", Verbatim(&result)),
                Err(problem) => Map::new().with("error", problem),
            };
            self.send(&answer.finish(), terms, started)?;
        }
    }

    fn send(&self, message: &[u8], terms: &Terms<'_>, started: Instant) -> Result<(), Break> {
        let length = u32::try_from(message.len()).map_err(|_| Break::Stopped("the message is too long".into()))?;
        let frame = [&length.to_be_bytes(), message].concat();
        self.transfer(frame.len(), terms, started, |done| (&self.talk).write(&frame[done..]))
    }

    fn receive(&self, terms: &Terms<'_>, started: Instant) -> Result<Vec<u8>, Break> {
        let fill = |buffer: &mut [u8]| {
            self.transfer(buffer.len(), terms, started, |done| (&self.talk).read(&mut buffer[done..]))
        };
        let mut head = [0; 4];
        fill(&mut head)?;
        let (length, (limit, option)) = (u32::from_be_bytes(head) as usize, terms.message_bytes);
        if length > limit {
            return Err(over(option, format!("its result is longer than {limit} bytes")));
        }
        let mut message = vec![0; length];
        fill(&mut message).map(|()| message)
    }

    fn transfer(
        &self,
        length: usize,
        terms: &Terms<'_>,
        started: Instant,
        mut step: impl FnMut(usize) -> std::io::Result<usize>,
    ) -> Result<(), Break> {
        let mut done = 0;
        while done < length {
            match step(done) {
                Ok(0) => return Err(Break::Ended),
                Ok(more) => done += more,
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    self.look(terms)?
                }
                Err(_) => return Err(Break::Ended),
            }
            let (time, option) = terms.time;
            if done < length && started.elapsed() > terms.time_left {
                return Err(over(option, format!("Python did not answer within {} s", time.as_secs_f32().round())));
            }
        }
        Ok(())
    }

    fn look(&self, terms: &Terms<'_>) -> Result<(), Break> {
        if let Some(on_sleep) = terms.on_sleep
            && usage::is_asleep(self.pid())
        {
            on_sleep();
        }
        let (limit, option) = terms.memory_bytes;
        match () {
            // Something that it started may hold the socket open.
            () if self.has_ended() => Err(Break::Ended),
            () if !(terms.is_wanted)() => Err(Break::Stopped(String::new())),
            () if self.own_bytes() > limit => {
                Err(over(option, format!("Python took more than {limit} bytes of memory")))
            }
            () => Ok(()),
        }
    }

    fn fault_of(&self, cause: Break) -> PythonError {
        match &cause {
            // Its end will come as SIGTERM, on which it may tidy up.
            Break::Stopped(reason) if reason.is_empty() => return "it is no longer wanted".to_owned().into(),
            Break::Stopped(_) => _ = (&self.leash).write(b"?"),
            Break::Ended => {}
        }
        let mut last_words = Vec::new();
        _ = (&self.leash).take(1 << 16).read_to_end(&mut last_words);
        let fault =
            PythonError::from_json(&last_words).unwrap_or_else(|| "Python ended without a word".to_owned().into());
        match cause {
            Break::Ended => fault,
            Break::Stopped(message) => PythonError { message, ..fault },
        }
    }
}

fn has_spoken(leash: &UnixStream) -> bool {
    recv(leash, &mut [0; 1], RecvFlags::DONTWAIT | RecvFlags::PEEK).is_ok()
}

fn over(option: &'static str, problem: String) -> Break {
    LIMIT_HITS.count(option);
    Break::Stopped(format!("{problem} (saltern: {option})"))
}
