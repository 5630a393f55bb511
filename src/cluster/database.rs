//! One connection, and every statement that runs on it. Values are always parameters.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::Notify;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Client, Row, Statement};

use super::connect;
use crate::config::store::StoreOptions;
use crate::model::text::sanitize;
use crate::store::keys::Status;
use crate::store::replication::Position;
use crate::store::replication::{Claim, Condition, NODE_SLOTS, Node, Stored};
use crate::store::replication::{Kind, Record};
use crate::wire::crypto::SharedKey;

/// Each brings the schema from the version before it to its own, counted from 1.
const MIGRATIONS: [&str; 1] = [include_str!("schema-1.sql")];
const OLDEST_SERVER: i32 = 140_000;
/// Advisory locks.
const MIGRATING: i64 = 0x7361_6c74_6572_6e00;
const LEADING: i64 = MIGRATING + 1;
const FIRST_SLOT: i64 = MIGRATING + 100;
pub const PAGE_RECORDS: usize = 5000;
/// Of a row of `saltern_nodes`: it has its connection, and has been heard lately.
const IS_UP: &str = "(seen > now() - interval '6 seconds' and backend in (select pid from pg_stat_activity))";
/// Time enough for a minion that lists every master to tell each of its start.
const CLAIM_SECONDS: f64 = 15.0;

const COLUMNS: &str = "seq, kind, key, part, body, extract(epoch from clock_timestamp() - written)::float8 as age";

/// One connection to the cluster's database.
pub struct Database {
    client: Client,
    connection: tokio::task::JoinHandle<()>,
    identity: Identity,
    time_limit: Duration,
    append: Statement,
    follow: Statement,
}

/// Why the database cannot be used.
#[derive(Clone, Debug)]
pub enum DatabaseError {
    /// A fault that may pass by itself.
    Unavailable(String),
    /// This node must not use this database.
    Incompatible(String),
}

/// The end of the log.
#[derive(Clone, Copy)]
pub struct Head {
    /// Changes when the database is found to have lost records.
    pub epoch: i64,
    pub seq: i64,
    /// See `ClusterStatus::key_epoch`. The schema calls it `key_epoch`.
    pub key_epoch: i64,
}

/// Who a process is to the database.
#[derive(Clone)]
pub struct Identity {
    /// Tells this process from every other.
    pub instance: i64,
    /// A digest of the master's public key, which all nodes share.
    pub master: [u8; 32],
    /// Seals records.
    pub key: SharedKey,
}

impl From<crate::store::Error> for DatabaseError {
    fn from(error: crate::store::Error) -> Self {
        DatabaseError::Unavailable(error.to_string())
    }
}

impl std::fmt::Display for DatabaseError {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (DatabaseError::Unavailable(cause) | DatabaseError::Incompatible(cause)) = self;
        out.write_str(&sanitize(cause))
    }
}

impl From<tokio_postgres::Error> for DatabaseError {
    fn from(error: tokio_postgres::Error) -> Self {
        let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}")).unwrap_or_default();
        DatabaseError::Unavailable(
            error.as_db_error().map_or_else(|| format!("{error}{cause}"), |error| error.message().into()),
        )
    }
}

async fn within<T>(
    time_limit: Duration,
    work: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T, DatabaseError> {
    let late = |_| {
        DatabaseError::Unavailable(format!(
            "it did not answer within {} s (saltern: store_seconds)",
            time_limit.as_secs()
        ))
    };
    Ok(tokio::time::timeout(time_limit, work).await.map_err(late)??)
}

/// `wake` is woken when another node has written, and when the connection ends.
async fn open(
    options: &StoreOptions,
    time_limit: Duration,
    instance: i64,
    wake: Arc<Notify>,
) -> Result<(Client, tokio::task::JoinHandle<()>), DatabaseError> {
    let (driver, tls) = connect::settings(options, time_limit).map_err(DatabaseError::Unavailable)?;
    let (client, mut connection) =
        within(time_limit * driver.get_hosts().len().max(1) as u32, driver.connect(tls)).await?;
    let own = instance.to_string();
    let driving = tokio::spawn(async move {
        let mut messages = futures_util::stream::poll_fn(|context| connection.poll_message(context));
        while let Some(Ok(message)) = messages.next().await {
            if matches!(message, AsyncMessage::Notification(notice) if notice.payload() != own) {
                wake.notify_one();
            }
        }
        wake.notify_one();
    });
    Ok((client, driving))
}

/// The schema's version, which is 0 before there is one.
async fn check_schema(
    client: &Client,
    master: Option<&[u8; 32]>,
    time_limit: Duration,
) -> Result<usize, DatabaseError> {
    let question = "select current_setting('server_version_num')::int, to_regclass('saltern_cluster') is not null, \
        current_setting('server_encoding')";
    let server = within(time_limit, client.query_one(question, &[])).await?;
    if server.try_get::<_, i32>(0)? < OLDEST_SERVER {
        return Err(DatabaseError::Incompatible("it is older than PostgreSQL 14".into()));
    }
    // Any other would refuse some returns for ever.
    let encoding: &str = server.try_get(2)?;
    if !["UTF8", "SQL_ASCII"].contains(&encoding) {
        return Err(DatabaseError::Incompatible(format!("its encoding is {encoding}; create it with UTF8")));
    }
    if !server.try_get::<_, bool>(1)? {
        return Ok(0);
    }
    let cluster = within(time_limit, client.query_one("select version, master from saltern_cluster", &[])).await?;
    let version = cluster.try_get::<_, i32>(0)? as usize;
    if version > MIGRATIONS.len() {
        return Err(DatabaseError::Incompatible(format!(
            "its schema has version {version}, which takes a later saltern"
        )));
    }
    match master.is_none_or(|master| cluster.try_get::<_, &[u8]>(1).is_ok_and(|known| known == master)) {
        true => Ok(version),
        false => Err(DatabaseError::Incompatible(
            "it belongs to another master key; copy master.pem and master.pub from one of its nodes".into(),
        )),
    }
}

/// For `status` and `check`. It changes nothing.
pub async fn list_nodes(
    options: &StoreOptions,
    master: Option<&[u8; 32]>,
    time_limit: Duration,
) -> Result<Vec<Node>, DatabaseError> {
    let (client, _connection) = open(options, time_limit, 0, Arc::default()).await?;
    match check_schema(&client, master, time_limit).await? {
        0 => Ok(Vec::new()),
        _ => nodes(&client, time_limit).await,
    }
}

async fn nodes(client: &Client, time_limit: Duration) -> Result<Vec<Node>, DatabaseError> {
    let question = format!(
        "select name, node, is_leader, facts, extract(epoch from now() - seen)::float8, {IS_UP} \
         from saltern_nodes order by name, node"
    );
    let read = |row: Row| {
        let silence: f64 = row.try_get(4)?;
        let is_up = row.try_get(5)?;
        let silence = Duration::try_from_secs_f64(silence).unwrap_or_default();
        let is_leader = is_up && row.try_get(2)?;
        Ok(Node { name: row.try_get(0)?, instance: row.try_get(1)?, is_leader, is_up, silence, facts: row.try_get(3)? })
    };
    within(time_limit, client.query_typed(&question, &[])).await?.into_iter().map(read).collect()
}

impl Database {
    /// Creates or migrates the schema.
    pub async fn connect(
        options: &StoreOptions,
        identity: &Identity,
        time_limit: Duration,
        wake: Arc<Notify>,
    ) -> Result<Self, DatabaseError> {
        let (client, connection) = open(options, time_limit, identity.instance, wake).await?;
        let run = async |statements: &str| within(time_limit, client.batch_execute(statements)).await;
        // A node that hangs, or is cut off, must lose its locks. Acknowledged returns must outlive a crash.
        run("set idle_session_timeout = '20s'; set idle_in_transaction_session_timeout = '20s'; set jit = off; \
             select set_config('synchronous_commit', 'on', false) where current_setting('synchronous_commit') = 'off'")
        .await?;
        // A statement that this node has given up on must not keep its place in line, and take effect much later.
        let milliseconds = time_limit.as_millis().min(i32::MAX as u128);
        run(&format!("set lock_timeout = {milliseconds}; set default_transaction_isolation = 'read committed'"))
            .await?;
        if check_schema(&client, Some(&identity.master), time_limit).await? < MIGRATIONS.len() {
            run(&format!("select pg_advisory_lock({MIGRATING})")).await?;
            let version = check_schema(&client, Some(&identity.master), time_limit).await?;
            run("begin").await?;
            for migration in &MIGRATIONS[version..] {
                within(Duration::from_secs(3600), client.batch_execute(migration)).await?;
            }
            // Numbers start at the time, since they are the serials of publications too.
            let found = "insert into saltern_cluster select 0, $1, now, now, 0 \
                from (select (extract(epoch from now()) * 1e6)::bigint as now) as clock \
                where not exists (select from saltern_cluster)";
            within(time_limit, client.execute(found, &[&&identity.master[..]])).await?;
            run(&format!(
                "update saltern_cluster set version = {}; commit; select pg_advisory_unlock({MIGRATING})",
                MIGRATIONS.len()
            ))
            .await?;
        }
        run("listen saltern").await?;
        let append = "select saltern_append($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)";
        // A node skips its own records, which it has applied already. Keys, secrets and publications are the exception: they
        // take effect only from the log, so that all nodes have them in one order.
        let follow = format!(
            "select new.*, epoch, cluster.seq, guard from saltern_cluster as cluster left join lateral (\
                select {COLUMNS} from saltern_records where seq > $1 \
                and (node <> $2 or kind not in ('data', 'mine', 'pillar_errors', 'token', 'job', 'return', 'event')) \
                order by seq limit {PAGE_RECORDS}) as new on true"
        );
        let append = within(time_limit, client.prepare(append)).await?;
        let follow = within(time_limit, client.prepare(&follow)).await?;
        Ok(Database { client, connection, identity: identity.clone(), time_limit, append, follow })
    }

    /// Says whether the condition held.
    pub async fn append(&self, records: &[Record], condition: &Condition) -> Result<bool, DatabaseError> {
        fn column<'r, T>(records: &'r [Record], field: impl Fn(&'r Record) -> T) -> Vec<T> {
            records.iter().map(field).collect()
        }
        let bodies = records.iter().map(|record| record.sealed(&self.identity.key)).collect::<Result<Vec<_>, _>>();
        let parameters: [&(dyn ToSql + Sync); 11] = [
            &self.identity.instance,
            &condition.key_epoch,
            &condition.subject.as_ref().map(String::as_bytes),
            &Vec::from_iter(condition.absent.iter().map(|status| status.directory())),
            &condition.present.map(Status::directory),
            &column(records, |record| record.kind.name()),
            &column(records, |record| record.key.as_ref().map(String::as_bytes)),
            &column(records, |record| record.part.as_bytes()),
            &bodies.map_err(|error| DatabaseError::Unavailable(error.to_string()))?,
            &column(records, Record::report),
            &column(records, |record| record.replaces),
        ];
        let megabytes = records.iter().map(Record::bytes).sum::<usize>() >> 20;
        let time_limit = self.time_limit + Duration::from_secs(megabytes as u64);
        Ok(within(time_limit, self.client.query_one(&self.append, &parameters)).await?.try_get(0)?)
    }

    /// Hands over up to [`PAGE_RECORDS`] of those after `position`, one at a time. Gives the head, and the number of the last
    /// record read unless that reaches the head.
    pub async fn follow(
        &self,
        position: Position,
        mut take: impl FnMut(Stored) -> Result<(), DatabaseError>,
    ) -> Result<(Head, Option<i64>), DatabaseError> {
        let asked = Instant::now();
        let parameters = [position.seq, self.identity.instance];
        let mut rows = pin!(within(self.time_limit, self.client.query_raw(&self.follow, parameters)).await?);
        let mut head = None;
        let mut last = None;
        let mut count = 0;
        while let Some(row) = within(self.time_limit * 2, rows.try_next()).await? {
            if row.try_get::<_, i64>(6)? != position.epoch {
                return Err(DatabaseError::Unavailable("its history has changed".into()));
            }
            head = Some(Head { epoch: position.epoch, seq: row.try_get(7)?, key_epoch: row.try_get(8)? });
            (last, count) = (row.try_get(0)?, count + 1);
            if let Some(stored) = self.read(&row, asked)? {
                take(stored)?;
            }
        }
        Ok((
            head.ok_or(DatabaseError::Unavailable("saltern_cluster is empty".into()))?,
            last.filter(|_| count == PAGE_RECORDS),
        ))
    }

    /// Every key, removed ones too, and the secrets in force.
    pub async fn keys(&self, mut take: impl FnMut(Stored)) -> Result<(), DatabaseError> {
        let question = format!(
            "select {COLUMNS} from saltern_records where kind = any ($1) and key is not null union all \
             (select {COLUMNS} from saltern_records where kind = 'secrets' order by seq desc limit 1)"
        );
        let asked = Instant::now();
        let time_limit = self.time_limit * 12;
        let mut rows = pin!(
            within(time_limit, self.client.query_raw(&question, [Status::ALL.map(Status::directory).to_vec()])).await?
        );
        while let Some(row) = within(time_limit, rows.try_next()).await? {
            if let Some(stored) = self.read(&row, asked)? {
                take(stored);
            }
        }
        Ok(())
    }

    /// `None` for a row without a record, and for a record of an unknown kind or with a wrong seal.
    fn read(&self, row: &Row, asked: Instant) -> Result<Option<Stored>, DatabaseError> {
        let Some(seq) = row.try_get(0)? else { return Ok(None) };
        let (name, key, part): (&str, Option<&[u8]>, &[u8]) = (row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        // A later release may add kinds.
        let Some(kind) = Kind::named(name) else { return Ok(None) };
        let record = Record { kind, key: key.map(text), part: text(part), body: row.try_get(4)?, replaces: true };
        let Some(record) = record.opened(&self.identity.key) else {
            tracing::error!("The store's record {seq} is left out: no node of this master has sealed it");
            return Ok(None);
        };
        let age = Duration::try_from_secs_f64(row.try_get(5)?).unwrap_or_default();
        Ok(Some(Stored { seq, written: asked.checked_sub(age).unwrap_or(asked), record }))
    }

    pub async fn head(&self) -> Result<Head, DatabaseError> {
        let row = within(self.time_limit, self.client.query_one("select epoch, seq, guard from saltern_cluster", &[]))
            .await?;
        Ok(Head { epoch: row.try_get(0)?, seq: row.try_get(1)?, key_epoch: row.try_get(2)? })
    }

    /// Whether a node has finished filling it.
    pub async fn has_secrets(&self) -> Result<bool, DatabaseError> {
        let question = "select exists (select from saltern_records where kind = 'secrets')";
        Ok(within(self.time_limit, self.client.query_one(question, &[])).await?.try_get(0)?)
    }

    /// Skips a range of sequence numbers before a connection's first record. See `saltern_gaps` in the schema.
    pub async fn leave_gap(&self) -> Result<(), DatabaseError> {
        within(self.time_limit, self.client.batch_execute("select saltern_leave_gap()")).await
    }

    pub async fn is_in_gap(&self, seq: i64) -> Result<bool, DatabaseError> {
        let question = "select exists (select from saltern_gaps where low < $1 and $1 < high)";
        Ok(within(self.time_limit, self.client.query_one(question, &[&seq])).await?.try_get(0)?)
    }

    /// For a database that has lost records, as after a restore. Serials must not repeat, nor the publish key stay.
    pub async fn start_epoch(&self, old: i64, beyond: i64) -> Result<(), DatabaseError> {
        let statement = "update saltern_cluster set epoch = next, seq = next, guard = next \
            from (select greatest($2::bigint + 1000000, (extract(epoch from now()) * 1e6)::bigint, seq + 1) as next \
            from saltern_cluster) as clock where epoch = $1";
        within(self.time_limit, self.client.execute(statement, &[&old, &beyond])).await.map(drop)
    }

    /// Beside the claims, the table has a row for each second in which a topic had an event, made with the first of them.
    /// Only the claims that are no older than the last such row before `claim.time` still hold.
    pub async fn claim(&self, claim: &Claim) -> Result<bool, DatabaseError> {
        let topic = format!("{} at ", claim.topic);
        let second = claim.time.map(|time| format!("{topic}{time:020}").into_bytes());
        let parameters: [(&(dyn ToSql + Sync), _); 5] = [
            (&self.identity.instance, Type::INT8),
            (&claim.event.as_bytes(), Type::BYTEA),
            (&CLAIM_SECONDS, Type::FLOAT8),
            (&topic.as_bytes(), Type::BYTEA),
            (&second, Type::BYTEA),
        ];
        let statement = "with \
            before as (select made from saltern_claims where subject > $4 and subject < $5 order by subject desc limit 1), \
            claim as ( \
                select saltern_claim($1, $2, least(make_interval(secs => $3), now() - (select made from before))) as is_first \
            ), \
            noted as ( \
                insert into saltern_claims select $5, '{}', now() from claim where is_first and $5 is not null \
                on conflict do nothing \
            ) \
            select is_first from claim";
        let claim = self.client.query_typed(statement, &parameters);
        within(self.time_limit, claim).await?.first().map_or(Ok(true), |row| Ok(row.try_get(0)?))
    }

    /// Says that this node is up, in place of its earlier processes, and makes it the leader if there is none. Gives all nodes.
    pub async fn heartbeat(&self, name: &str, was_leader: bool, facts: &[u8]) -> Result<Vec<Node>, DatabaseError> {
        let statement = format!(
            "with earlier as (delete from saltern_nodes where name = $2 and node <> $1 and not {IS_UP}) \
             insert into saltern_nodes \
             values ($1, $2, pg_backend_pid(), case when $3 then true else pg_try_advisory_lock({LEADING}) end, $4, now()) \
             on conflict (node) do update \
             set (backend, is_leader, facts, seen) = (excluded.backend, excluded.is_leader, excluded.facts, excluded.seen) \
             returning is_leader"
        );
        let parameters: [&(dyn ToSql + Sync); 4] = [&self.identity.instance, &name, &was_leader, &facts];
        if within(self.time_limit, self.client.query_one(&statement, &parameters)).await?.try_get(0)? && !was_leader {
            let depose = "update saltern_nodes set is_leader = false where is_leader and node <> $1";
            within(self.time_limit, self.client.execute(depose, &[&self.identity.instance])).await?;
        }
        nodes(&self.client, self.time_limit).await
    }

    /// The first node slot that is free, held as long as the connection. If none is free, one is shared.
    pub async fn take_node_slot(&self) -> Result<i64, DatabaseError> {
        let statement = format!(
            "select seat from generate_series(0, {NODE_SLOTS}::bigint - 1) as seat \
             where pg_try_advisory_lock({FIRST_SLOT} + seat) limit 1"
        );
        let slot = within(self.time_limit, self.client.query_opt(&statement, &[])).await?;
        Ok(slot.map_or(Ok(self.identity.instance.rem_euclid(NODE_SLOTS)), |row| row.try_get(0))?)
    }

    pub async fn last_key_change(&self) -> Result<i64, DatabaseError> {
        let question = "select coalesce(max(seq), 0) from saltern_records where kind = any ($1) and key is not null";
        let kinds = Status::ALL.map(Status::directory).to_vec();
        Ok(within(self.time_limit, self.client.query_one(question, &[&kinds])).await?.try_get(0)?)
    }

    /// Removes a part of what has expired, going on from the record `after`. Gives where to go on, or 0 at the end.
    pub async fn remove_expired(&self, after: i64, keep_jobs: Duration) -> Result<i64, DatabaseError> {
        let statement = "with page as (select seq from saltern_records where seq > $1 order by seq limit 20000), \
            records as (delete from saltern_records where seq > $1 and seq <= (select max(seq) from page) and case \
                when kind in ('job', 'return') then $2::float8 > 0 and written < now() - make_interval(secs => $2) \
                when kind = 'secrets' then written < now() - interval '10 minutes' \
                    and seq < (select max(seq) from saltern_records where kind = 'secrets') \
                when key is null then written < now() - interval '10 minutes' \
                else body is null and kind not in ('minions', 'minions_rejected') and written < now() - interval '7 days' end), \
            claims as (delete from saltern_claims where made < now() - interval '10 minutes'), \
            gaps as (delete from saltern_gaps where high < extract(epoch from now() - interval '30 days') * 1e6), \
            nodes as (delete from saltern_nodes where seen < now() - interval '1 day') \
            select case when count(*) < 20000 then 0 else max(seq) end from page";
        let keep_seconds = keep_jobs.as_secs_f64();
        Ok(within(self.time_limit * 4, self.client.query_one(statement, &[&after, &keep_seconds])).await?.try_get(0)?)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        self.connection.abort();
    }
}
