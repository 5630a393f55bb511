//! The SQLite file: opening it, adding runs, and removing old ones.

use std::collections::BTreeSet;
use std::fs::OpenOptions;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use openssl::sha::Sha256;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Params, params};

use super::encoding::{self, Notable};
use super::summary::Summary;
use crate::model::time::Time;
use crate::store::disk;

pub const VERSION: i64 = 1;
const DAY: Duration = Duration::from_secs(86_400);
/// Pages this large hold several runs with little left over. The cache is in KiB.
const SETTINGS: &str = "pragma page_size = 8192; pragma auto_vacuum = incremental; pragma journal_mode = wal; \
    pragma synchronous = normal; pragma cache_size = -512; pragma journal_size_limit = 16777216";
/// So many runs are removed at once.
const STEP: i64 = 1000;

/// Why the history cannot be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
    #[error(transparent)]
    Disk(#[from] disk::Error),
    #[error("it has version {0}, and this release knows only version {VERSION}")]
    Version(i64),
}

/// The one connection that writes.
pub struct Database {
    connection: Connection,
    path: PathBuf,
    inode: u64,
}

/// What decides a minion's rows in `failing`.
struct Run {
    time: i64,
    commits: i64,
    layout: i64,
    is_highstate: bool,
    notable: Vec<u8>,
}

impl Error {
    /// Trying again would not help, but starting anew would.
    pub fn is_damage(&self) -> bool {
        use rusqlite::Error::{InvalidColumnType, QueryReturnedNoRows, SqlInputError, SqliteFailure};
        match self {
            // The last is how SQLite reports a table that is not there.
            Error::Sqlite(SqliteFailure(cause, _)) => {
                matches!(cause.code, ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown)
            }
            Error::Sqlite(InvalidColumnType(..) | QueryReturnedNoRows | SqlInputError { .. }) => true,
            _ => false,
        }
    }
}

impl Database {
    pub fn open(path: &Path) -> Result<Database, Error> {
        path.parent().map(disk::make_private_dir).transpose()?;
        // SQLite gives its other files the mode of this one. Closing a file would end the locks of its readers.
        _ = OpenOptions::new().write(true).create_new(true).mode(disk::PRIVATE).open(path);
        let inode = path.metadata().map_err(disk::Error::to("create", path))?.ino();
        let connection = Connection::open(path)?;
        connection.set_prepared_statement_cache_capacity(32);
        connection.execute_batch(SETTINGS)?;
        match version_of(&connection)? {
            0 => connection.execute_batch(&format!(
                "begin; {} pragma user_version = {VERSION}; commit",
                include_str!("schema.sql")
            ))?,
            VERSION => {}
            other => return Err(Error::Version(other)),
        }
        Ok(Database { connection, path: path.into(), inode })
    }

    /// False once the file has been deleted or replaced.
    pub fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|file| file.ino() == self.inode)
    }

    /// For catching up with a job cache that reaches back to `reach`. If the latest run here is older, there may be a gap.
    pub fn resume_from(&self, reach: Time) -> Result<(), Error> {
        let note = "update horizon set whole_since = ?1 where not exists (select 1 from runs where time >= ?1)";
        Ok(self.execute(note, [reach.0])?)
    }

    /// Leaves out those that it has already.
    pub fn add(&self, summaries: &[Summary]) -> Result<(), Error> {
        let transaction = self.connection.unchecked_transaction()?;
        summaries.iter().try_for_each(|summary| self.add_one(summary))?;
        Ok(transaction.commit()?)
    }

    fn add_one(&self, summary: &Summary) -> rusqlite::Result<()> {
        let Summary { minion, jid, time: Time(time), is_test, is_highstate, .. } = summary;
        if has_run(&self.connection, minion.as_str(), jid)? {
            return Ok(());
        }
        let minion = self.id_in("minions", minion.as_str())?;
        let commits = self.part(&summary.commits, false, *time)?;
        let layout = self.part(&summary.names, true, *time)?;
        let mut notable = Vec::new();
        for (place, outcome, comment) in &summary.notable {
            let comment = if outcome.is_failure() { self.part(comment.as_bytes(), false, *time)? } else { 0 };
            notable.push(Notable { place: *place, outcome: *outcome, comment });
        }
        let verdict = if summary.failures() > 0 { 2 } else { i64::from(!notable.is_empty()) };
        let run = Run {
            time: *time,
            commits,
            layout,
            is_highstate: *is_highstate,
            notable: encoding::pack_notable(&notable),
        };
        if !is_test {
            let latest = self.number("select max(time) from runs where minion = ? and is_test = 0", [minion])?;
            match latest > Some(*time) {
                true => self.execute("update minions set is_unsettled = 1 where id = ?", [minion])?,
                false => self.follow_failures(minion, &run)?,
            }
        }
        let row = params![
            minion,
            jid.as_str(),
            time,
            is_test,
            is_highstate,
            verdict,
            commits,
            layout,
            run.notable,
            summary.durations
        ];
        self.execute("insert into runs values (null, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
    }

    /// Brings `failing` up to date with a minion's next real run.
    fn follow_failures(&self, minion: i64, run: &Run) -> rusqlite::Result<()> {
        let known = self.numbers("select state from failing where minion = ?", [minion])?;
        let failures = Vec::from_iter(encoding::notable(&run.notable).filter(|it| it.outcome.is_failure()));
        if known.is_empty() && failures.is_empty() {
            return Ok(());
        }
        let states = encoding::layout(&part_content(&self.connection, run.layout)?);
        let failed = BTreeSet::from_iter(failures.iter().filter_map(|it| states.get(it.place as usize).copied()));
        let nameless = self.number("select id from states where name = x'0000'", [])?;
        let has_compiled = nameless.is_none_or(|nameless| !failed.contains(&nameless));
        let new = Vec::from_iter(failed.iter().filter(|state| known.binary_search(state).is_err()));
        if !new.is_empty() {
            let commits_before = self.commits_before(minion, run, has_compiled.then_some(&states))?;
            for state in new {
                let row = params![minion, state, run.time, run.commits, commits_before];
                self.execute("insert into failing values (?, ?, ?, ?, ?)", row)?;
            }
        }
        // A run that did not compile tells nothing of any state.
        let is_whole = run.is_highstate && has_compiled;
        let was_tried = |state: &i64| is_whole || Some(*state) == nameless || states.contains(state);
        let mut mended = known.iter().filter(|state| !failed.contains(state) && was_tried(state));
        mended
            .try_for_each(|state| self.execute("delete from failing where minion = ? and state = ?", [minion, *state]))
    }

    /// Those of the last run like this one, since a run of some other SLS says nothing of what these states last worked with.
    /// `states` is `None` if it did not compile.
    fn commits_before(&self, minion: i64, run: &Run, states: Option<&[i64]>) -> rusqlite::Result<Option<i64>> {
        let question = "select commits, layout, is_highstate from runs \
            where minion = ? and is_test = 0 and time < ? order by time desc";
        let states = states.map(BTreeSet::from_iter);
        let mut seen = BTreeSet::new();
        let mut statement = self.connection.prepare_cached(question)?;
        for row in statement.query_map([minion, run.time], |row| <(i64, i64, bool)>::try_from(row))? {
            let (commits, layout, is_highstate) = row?;
            let shares_a_state = || match &states {
                Some(own) => part_content(&self.connection, layout)
                    .map(|earlier| encoding::layout(&earlier).iter().any(|state| own.contains(state))),
                None => Ok(true),
            };
            if is_highstate || !run.is_highstate && seen.insert(layout) && shares_a_state()? {
                return Ok(Some(commits));
            }
        }
        Ok(None)
    }

    /// Goes through all the runs of each minion that has had one out of order.
    pub fn settle(&self) -> Result<(), Error> {
        let transaction = self.connection.unchecked_transaction()?;
        for minion in self.numbers("select id from minions where is_unsettled", [])? {
            self.execute("delete from failing where minion = ?", [minion])?;
            let all = "select time, commits, layout, is_highstate, notable from runs where minion = ? and is_test = 0 order by time";
            let mut statement = self.connection.prepare_cached(all)?;
            for row in statement.query_map([minion], |row| row.try_into())? {
                let (time, commits, layout, is_highstate, notable) = row?;
                self.follow_failures(minion, &Run { time, commits, layout, is_highstate, notable })?;
            }
            self.execute("update minions set is_unsettled = 0 where id = ?", [minion])?;
        }
        Ok(transaction.commit()?)
    }

    /// Removes some of the runs from before `oldest`, or else some of the oldest if it takes over `max_bytes`. Gives
    /// whether there were any, and whether that was for lack of room.
    pub fn shrink(&self, oldest: Time, max_bytes: u64) -> Result<Option<bool>, Error> {
        let remove = |before: i64| {
            let some = "delete from runs where id in (select id from runs where time < ? order by time limit ?)";
            self.connection.execute(some, [before, STEP])
        };
        if remove(oldest.0)? > 0 {
            return Ok(Some(false));
        }
        let used = "select (page_count - freelist_count) * page_size from pragma_page_count, pragma_freelist_count, pragma_page_size";
        if self.number(used, [])?.unwrap_or_default().cast_unsigned() <= max_bytes {
            return Ok(None);
        }
        // A hundredth of what fits, so that a small limit does not take all.
        let count = (max_bytes / 100_000).clamp(1, STEP as u64) as i64;
        let last = "select max(time) from (select time from runs order by time limit ?)";
        let Some(last) = self.number(last, [count])? else { return Ok(None) };
        self.execute("update horizon set time = max(time, ?)", [last + 1])?;
        remove(last + 1)?;
        self.remove_unused_parts()?;
        Ok(Some(true))
    }

    fn remove_unused_parts(&self) -> rusqlite::Result<bool> {
        let oldest = self.number("select min(time) from runs", [])?.map_or(i64::MAX, |time| Time(time).before(DAY).0);
        let unused = "delete from parts where used < ? and id not in \
            (select commits from failing union select commits_before from failing where commits_before is not null)";
        Ok(self.connection.execute(unused, [oldest])? > 0)
    }

    /// Removes what no run needs any more, and gives free pages back to the disk.
    pub fn sweep(&self) -> Result<(), Error> {
        let transaction = self.connection.unchecked_transaction()?;
        self.execute("delete from failing where minion not in (select id from minions where exists (select 1 from runs where minion = minions.id))", [])?;
        self.remove_unused_parts()?;
        let mut needed = foldhash::HashSet::default();
        for content in self
            .connection
            .prepare("select content from parts where is_layout")?
            .query_map([], |row| row.get::<_, Vec<u8>>(0))?
        {
            needed.extend(encoding::layout(&content?));
        }
        for state in self.numbers("select id from states", [])?.into_iter().filter(|state| !needed.contains(state)) {
            self.execute("delete from states where id = ?", [state])?;
        }
        transaction.commit()?;
        let mut vacuum = self.connection.prepare("pragma incremental_vacuum")?;
        Ok(vacuum.query_map([], |_| Ok(()))?.try_for_each(|step| step)?)
    }

    /// A layout is given as the names of its states.
    fn part(&self, content: &[u8], is_layout: bool, time: i64) -> rusqlite::Result<i64> {
        let mut hash = Sha256::new();
        hash.update(&[is_layout.into()]);
        hash.update(content);
        let digest = &hash.finish()[..16];
        let mut known = self.connection.prepare_cached("select id, first, used from parts where digest = ?")?;
        if let Some((id, first, used)) = known.query_row([digest], |row| <(i64, i64, i64)>::try_from(row)).optional()? {
            if time < first || Time(used).after(DAY).0 < time {
                self.execute(
                    "update parts set first = min(first, ?1), used = max(used, ?1) where id = ?2",
                    [time, id],
                )?;
            }
            return Ok(id);
        }
        let layout = is_layout.then(|| {
            let names = content.split(|&byte| byte == b'\n').filter(|name| !name.is_empty());
            names
                .map(|name| self.id_in("states", name))
                .collect::<Result<Vec<_>, _>>()
                .map(|ids| encoding::pack_layout(&ids))
        });
        let content = layout.transpose()?.unwrap_or_else(|| content.to_vec());
        self.execute("insert into parts values (null, ?1, ?2, ?3, ?3, ?4)", params![digest, is_layout, time, content])?;
        Ok(self.connection.last_insert_rowid())
    }

    fn id_in(&self, table: &'static str, name: &(impl rusqlite::ToSql + ?Sized)) -> rusqlite::Result<i64> {
        if let Some(id) = self.number(&format!("select id from {table} where name = ?"), [name])? {
            return Ok(id);
        }
        self.execute(&format!("insert into {table} (name) values (?)"), [name])?;
        Ok(self.connection.last_insert_rowid())
    }

    fn execute(&self, statement: &str, parameters: impl Params) -> rusqlite::Result<()> {
        self.connection.prepare_cached(statement)?.execute(parameters).map(drop)
    }

    fn number(&self, question: &str, parameters: impl Params) -> rusqlite::Result<Option<i64>> {
        Ok(self.connection.prepare_cached(question)?.query_row(parameters, |row| row.get(0)).optional()?.flatten())
    }

    fn numbers(&self, question: &str, parameters: impl Params) -> rusqlite::Result<Vec<i64>> {
        self.connection.prepare_cached(question)?.query_map(parameters, |row| row.get(0))?.collect()
    }
}

pub(super) fn version_of(connection: &Connection) -> rusqlite::Result<i64> {
    connection.query_row("pragma user_version", [], |row| row.get(0))
}

/// A run is no older than its job, unless the job's id is no date or lies in the future.
pub(super) fn has_run(connection: &Connection, minion: &str, jid: &crate::model::Jid) -> rusqlite::Result<bool> {
    let earliest = Time::of_job(jid).map_or(0, |time| time.min(Time::now()).before(DAY).0);
    let question = "select 1 from runs where minion = (select id from minions where name = ?) \
        and is_test in (0, 1) and time >= ? and jid = ?";
    connection.prepare_cached(question)?.exists(params![minion, earliest, jid.as_str()])
}

pub(super) fn part_content(connection: &Connection, id: i64) -> rusqlite::Result<Vec<u8>> {
    connection.prepare_cached("select content from parts where id = ?")?.query_row([id], |row| row.get(0))
}
