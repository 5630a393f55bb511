//! Reading the history, beside the thread that writes it or without a daemon.

use std::fmt;
use std::path::Path;

use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::database::{Error, VERSION, has_run, part_content, version_of};
use super::encoding::{self, Notable};
use crate::model::Jid;
use crate::model::time::Time;

/// A connection that only reads.
pub struct Reader(Connection);

/// One run, as it is stored.
pub struct Run {
    pub time: Time,
    pub is_highstate: bool,
    /// The ids of its parts.
    pub commits: i64,
    pub layout: i64,
    pub notable: Vec<Notable>,
    durations: Vec<u8>,
}

/// A state, whichever minion runs it. All three are empty for the failure of a run that did not compile.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StateName {
    /// Its ID.
    pub state: Option<String>,
    pub function: Option<String>,
    pub sls: Option<String>,
}

/// What one remote served.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Served {
    /// `gitfs` or `git_pillar`.
    pub role: String,
    pub url: String,
    #[serde(rename = "ref")]
    pub reference: String,
    pub commit: Option<String>,
}

/// The first of the runs in a row in which a state failed on a minion, with the ids of its commits and of those before.
pub struct Onset {
    pub time: Time,
    pub commits: i64,
    pub commits_before: Option<i64>,
}

impl Reader {
    /// `None` if no run has been kept yet.
    pub fn open(cachedir: &Path) -> Result<Option<Reader>, Error> {
        let path = super::file_in(cachedir);
        if !path.try_exists().map_err(crate::store::Error::to("read", &path))? {
            return Ok(None);
        }
        let connection =
            Connection::open_with_flags(&path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
        match version_of(&connection)? {
            0 => Ok(None),
            VERSION => Ok(Some(Reader(connection))),
            other => Err(Error::Version(other)),
        }
    }

    /// From now on it sees the history as it is at its next question.
    pub fn hold_still(&self) -> Result<(), Error> {
        Ok(self.0.execute_batch("begin")?)
    }

    pub fn has(&self, minion: &str, jid: &Jid) -> Result<bool, Error> {
        Ok(has_run(&self.0, minion, jid)?)
    }

    /// Runs before this time were removed to make room.
    pub fn horizon(&self) -> Result<Time, Error> {
        Ok(Time(self.0.query_row("select time from horizon", [], |row| row.get(0))?))
    }

    /// Runs before this time may never have reached it.
    pub fn whole_since(&self) -> Result<Time, Error> {
        Ok(Time(self.0.query_row("select whole_since from horizon", [], |row| row.get(0))?))
    }

    /// The number that stands for each name.
    pub fn minions(&self) -> Result<foldhash::HashMap<String, i64>, Error> {
        Ok(self
            .0
            .prepare("select name, id from minions")?
            .query_map([], |row| row.try_into())?
            .collect::<Result<_, _>>()?)
    }

    /// The latest first.
    pub fn runs(&self, minion: i64, is_test: bool, since: Time, most: usize) -> Result<Vec<Run>, Error> {
        let question = "select time, is_highstate, commits, layout, notable, durations from runs \
            where minion = ? and is_test = ? and time >= ? order by time desc limit ?";
        let mut statement = self.0.prepare_cached(question)?;
        let rows = statement.query_map(params![minion, is_test, since.0, most as i64], |row| {
            let (time, is_highstate, commits, layout, notable, durations): (_, _, _, _, Vec<u8>, _) = row.try_into()?;
            let notable = encoding::notable(&notable).collect();
            Ok(Run { time: Time(time), is_highstate, commits, layout, notable, durations })
        })?;
        Ok(rows.collect::<Result<_, _>>()?)
    }

    /// Shows `visit` the minion, the time and the verdict of each real run.
    pub fn each_verdict(&self, since: Time, mut visit: impl FnMut(i64, Time, usize)) -> Result<(), Error> {
        let mut statement = self.0.prepare(
            "select minion, time, verdict from runs indexed by runs_by_time where time >= ? and is_test = 0",
        )?;
        let mut rows = statement.query([since.0])?;
        while let Some(row) = rows.next()? {
            visit(row.get(0)?, Time(row.get(1)?), row.get::<_, u8>(2)?.into());
        }
        Ok(())
    }

    /// The ids of its states.
    pub fn layout(&self, id: i64) -> Result<Vec<i64>, Error> {
        Ok(encoding::layout(&part_content(&self.0, id)?))
    }

    pub fn comment(&self, id: i64) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(&part_content(&self.0, id)?).into_owned())
    }

    pub fn commits(&self, id: i64) -> Result<Vec<Served>, Error> {
        Ok(rmp_serde::from_slice(&part_content(&self.0, id)?).unwrap_or_default())
    }

    /// Each list of commits, with the time of its first run, oldest first.
    pub fn all_commits(&self) -> Result<Vec<(Time, Vec<Served>)>, Error> {
        // Of the other parts, only a list in msgpack starts with such a byte.
        let question = "select first, content from parts where not is_layout and substr(content, 1, 1) between x'91' and x'dc' order by first";
        let mut statement = self.0.prepare(question)?;
        let rows = statement.query_map([], |row| <(i64, Vec<u8>)>::try_from(row))?.collect::<Result<Vec<_>, _>>()?;
        Ok(rows
            .into_iter()
            .filter_map(|(first, content)| Some((Time(first), rmp_serde::from_slice(&content).ok()?)))
            .collect())
    }

    pub fn state(&self, id: i64) -> Result<StateName, Error> {
        let name: Vec<u8> =
            self.0.prepare_cached("select name from states where id = ?")?.query_row([id], |row| row.get(0))?;
        Ok(StateName::read(&name))
    }

    pub fn onset(&self, minion: i64, state: i64) -> Result<Option<Onset>, Error> {
        let mut statement = self
            .0
            .prepare_cached("select time, commits, commits_before from failing where minion = ? and state = ?")?;
        let row = statement.query_row([minion, state], |row| row.try_into()).optional()?;
        Ok(row.map(|(time, commits, commits_before)| Onset { time: Time(time), commits, commits_before }))
    }
}

impl Run {
    /// In the order of its layout, as codes for [`milliseconds`](super::milliseconds).
    pub fn durations(&self) -> impl Iterator<Item = u16> {
        encoding::durations(&self.durations)
    }
}

impl StateName {
    pub(super) fn read(name: &[u8]) -> StateName {
        let mut parts = name
            .split(|&byte| byte == 0)
            .map(|part| (!part.is_empty()).then(|| String::from_utf8_lossy(part).into_owned()));
        let mut next = || parts.next().flatten();
        StateName { function: next(), state: next(), sls: next() }
    }
}

/// Such as `pkg.installed nginx (web.init)`.
impl fmt::Display for StateName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = [self.function.clone(), self.state.clone(), self.sls.as_ref().map(|sls| format!("({sls})"))];
        out.write_str(&Vec::from_iter(words.into_iter().flatten()).join(" "))
    }
}

/// Such as `states 77b01c5`.
impl fmt::Display for Served {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.role == "gitfs" { "states" } else { "pillar" };
        write!(out, "{kind} {:.7}", self.commit.as_deref().unwrap_or("-"))
    }
}
