//! One connection, and every statement that runs on it. Values are always parameters.

mod connect;
mod expiry;
mod reading;
mod report;
mod writing;

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use tokio_postgres::error::DbError;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{AsyncMessage, Client, Notification, Row, Statement};

pub use self::expiry::Expiry;
use crate::config::store::StoreOptions;
use crate::model::text::sanitize;
use crate::store::keys::Status;
use crate::store::replication::{Claim, ClusterClient, Confirmation, NODE_SLOTS, Node, Stream};
use crate::wire::crypto::SharedKey;

/// Each brings the schema from the version before it to its own, counted from 1.
const MIGRATIONS: [&str; 2] = [include_str!("schema-1.sql"), include_str!("schema-2.sql")];
const OLDEST_SERVER: i32 = 140_000;
/// Advisory locks.
const MIGRATING: i64 = 0x7361_6c74_6572_6e00;
const LEADING: i64 = MIGRATING + 1;
const FIRST_SLOT: i64 = MIGRATING + 100;
/// A longer body is kept in pieces, apart from the log.
const INLINE_BYTES: usize = 4096;
/// Of a row of `saltern_nodes`: its connection holds the advisory lock that is named after it. The server's process would
/// not tell, since a pooler keeps that for the next client.
const IS_CONNECTED: &str = "node in \
    (select classid::bigint << 32 | objid::bigint from pg_locks where locktype = 'advisory' and objsubid = 1)";
const IS_HEARD: &str = "seen > now() - interval '6 seconds'";
/// The channel for [`Confirmation`]s. They need not last, so they are no records.
const CONFIRMATIONS: &str = "saltern_confirmations";
/// Time enough for a minion that lists every master to tell each of its start.
const CLAIM_SECONDS: f64 = 15.0;

/// One connection to the cluster's database.
pub struct Database {
    client: Client,
    connection: tokio::task::JoinHandle<()>,
    identity: Identity,
    time_limit: Duration,
    append: Statement,
    list: Statement,
}

/// Why the database cannot be used.
#[derive(Clone, Debug)]
pub enum DatabaseError {
    /// A fault that may pass by itself.
    Unavailable(String),
    /// This node must not use this database.
    Incompatible(String),
    /// It does not take what a statement held, and would not the next time.
    Rejected(String),
}

/// The end of the log.
#[derive(Clone, Copy)]
pub struct Head {
    /// Changes when the database is found to have lost records.
    pub epoch: i64,
    pub seq: i64,
    /// See `ClusterStatus::key_epoch`.
    pub key_epoch: i64,
    /// A node that has not followed control up to here may have missed the removal of a token, or of a key that was pending
    /// or denied.
    pub forgotten: i64,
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
        let (DatabaseError::Unavailable(cause) | DatabaseError::Incompatible(cause) | DatabaseError::Rejected(cause)) =
            self;
        out.write_str(&sanitize(cause))
    }
}

impl From<tokio_postgres::Error> for DatabaseError {
    fn from(error: tokio_postgres::Error) -> Self {
        let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}")).unwrap_or_default();
        match error.as_db_error() {
            Some(error) if is_rejection(error) => DatabaseError::Rejected(error.message().into()),
            Some(error) => DatabaseError::Unavailable(error.message().into()),
            None => DatabaseError::Unavailable(format!("{error}{cause}")),
        }
    }
}

/// By its SQLSTATE: bad data, a constraint, one of the server's fixed limits, an exception that a trigger raised, or the
/// internal error for a value that is too large.
fn is_rejection(error: &DbError) -> bool {
    ["22", "23", "54", "P0", "XX000"].iter().any(|class| error.code().code().starts_with(class))
}

impl Head {
    /// From the columns `epoch`, `seq`, `key_epoch` and `forgotten`, which begin at `first`.
    fn read(row: &Row, first: usize) -> Result<Head, DatabaseError> {
        let column = |place| row.try_get(first + place);
        Ok(Head { epoch: column(0)?, seq: column(1)?, key_epoch: column(2)?, forgotten: column(3)? })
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

/// `tell` gets each notification, and `None` when the connection ends.
async fn open(
    options: &StoreOptions,
    time_limit: Duration,
    tell: impl Fn(Option<Notification>) + Send + 'static,
) -> Result<(Client, tokio::task::JoinHandle<()>), DatabaseError> {
    let (driver, tls) = connect::settings(options, time_limit).map_err(DatabaseError::Unavailable)?;
    let (client, mut connection) =
        within(time_limit * driver.get_hosts().len().max(1) as u32, driver.connect(tls)).await?;
    let driving = tokio::spawn(async move {
        let mut messages = futures_util::stream::poll_fn(|context| connection.poll_message(context));
        while let Some(Ok(message)) = messages.next().await {
            if let AsyncMessage::Notification(notification) = message {
                tell(Some(notification));
            }
        }
        tell(None);
    });
    Ok((client, driving))
}

/// The thread of a stream is woken when another node has written, and when its connection ends.
fn take_notification(client: &ClusterClient, stream: Stream, notification: Option<Notification>) {
    match notification {
        Some(confirmation) if confirmation.channel() == CONFIRMATIONS => {
            let mut words = confirmation.payload().splitn(3, ' ');
            if let (Some(request), Some(Ok(node))) = (words.next(), words.next().map(str::parse)) {
                client.answers.add(request, node, words.map(String::from).collect());
            }
        }
        Some(news) if news.payload().parse() == Ok(client.instance) => {}
        _ => client.queue(stream).has_work.notify_one(),
    }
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
    let (client, _connection) = open(options, time_limit, drop).await?;
    match check_schema(&client, master, time_limit).await? {
        0 => Ok(Vec::new()),
        _ => nodes(&client, time_limit).await,
    }
}

async fn nodes(client: &Client, time_limit: Duration) -> Result<Vec<Node>, DatabaseError> {
    let question = format!(
        "select name, node, is_leader, facts, extract(epoch from now() - seen)::float8, {IS_CONNECTED}, {IS_HEARD} \
         from saltern_nodes order by name, node"
    );
    let read = |row: Row| {
        let silence: f64 = row.try_get(4)?;
        let is_connected = row.try_get(5)?;
        let is_up = is_connected && row.try_get(6)?;
        let silence = Duration::try_from_secs_f64(silence).unwrap_or_default();
        let is_leader = is_up && row.try_get(2)?;
        let facts = row.try_get(3)?;
        Ok(Node { name: row.try_get(0)?, instance: row.try_get(1)?, is_leader, is_connected, is_up, silence, facts })
    };
    within(time_limit, client.query_typed(&question, &[])).await?.into_iter().map(read).collect()
}

impl Database {
    /// Creates or migrates the schema.
    pub async fn connect(
        options: &StoreOptions,
        identity: &Identity,
        cluster: Arc<ClusterClient>,
        stream: Stream,
    ) -> Result<Self, DatabaseError> {
        let time_limit = cluster.time_limit;
        let tell = move |notification| take_notification(&cluster, stream, notification);
        let (client, connection) = open(options, time_limit, tell).await?;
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
        // The other streams follow control.
        if stream == Stream::Control {
            run(&format!("listen saltern; listen {CONFIRMATIONS}")).await?;
        }
        // Those on pieces are not among these: preparing one waits for any lock on that table, as of `vacuum full`.
        let prepare = async |statement: &str| within(time_limit, client.prepare(statement)).await;
        let append = prepare(writing::APPEND).await?;
        let list = prepare(&reading::list_statement()).await?;
        Ok(Database { client, connection, identity: identity.clone(), time_limit, append, list })
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    /// For a statement that moves so many bytes.
    fn time_for(&self, bytes: usize) -> Duration {
        self.time_limit + Duration::from_secs(bytes as u64 >> 20)
    }

    pub async fn head(&self) -> Result<Head, DatabaseError> {
        let question = "select epoch, seq, key_epoch, forgotten from saltern_cluster";
        Head::read(&within(self.time_limit, self.client.query_one(question, &[])).await?, 0)
    }

    pub async fn confirm(&self, confirmations: Vec<Confirmation>) -> Result<(), DatabaseError> {
        let payload = |Confirmation { request, problem }| match problem {
            Some(problem) => format!("{request} {} {:.1000}", self.identity.instance, sanitize(&problem)),
            None => format!("{request} {}", self.identity.instance),
        };
        let payloads: Vec<_> = confirmations.into_iter().map(payload).collect();
        let statement = format!("select pg_notify('{CONFIRMATIONS}', payload) from unnest($1) as payload");
        within(self.time_limit, self.client.query_typed(&statement, &[(&payloads, Type::TEXT_ARRAY)])).await.map(drop)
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

    /// If the database has lost the record `seq`, the number of the last one before it that it still had.
    pub async fn lost_after(&self, seq: i64) -> Result<Option<i64>, DatabaseError> {
        let question = "select coalesce( \
            (select min(low) from saltern_gaps where low < $1 and $1 < high), \
            (select seq from saltern_cluster where seq < $1))";
        Ok(within(self.time_limit, self.client.query_one(question, &[&seq])).await?.try_get(0)?)
    }

    /// For a database that has lost records, as after a restore. Serials must not repeat, nor the publish key stay.
    pub async fn start_epoch(&self, old: i64, beyond: i64) -> Result<(), DatabaseError> {
        let statement = "update saltern_cluster set epoch = next, seq = next, key_epoch = next \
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
            "with earlier as (delete from saltern_nodes where name = $2 and node <> $1 and not ({IS_CONNECTED} and {IS_HEARD})) \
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

    /// Makes this node count as connected, and gives the first node slot that is free. Both last as long as the connection.
    /// If no slot is free, one is shared.
    pub async fn take_node_slot(&self) -> Result<i64, DatabaseError> {
        // The server may not yet have noticed the end of this node's last connection.
        within(self.time_limit, self.client.execute("select pg_advisory_lock_shared($1)", &[&self.identity.instance]))
            .await?;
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
}

impl Drop for Database {
    fn drop(&mut self) {
        self.connection.abort();
    }
}
