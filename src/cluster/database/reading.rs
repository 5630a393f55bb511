//! Reading the log, a page at a time. A page's records are listed first, so that it can end before it takes too much memory.

use std::pin::pin;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use futures_util::TryStreamExt;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;
use tracing::error;

use super::{Database, DatabaseError, Head, INLINE_BYTES, within};
use crate::store::keys::Status;
use crate::store::replication::{BATCH_BYTES, BATCH_RECORDS, Kind, MAX_RECORD_BYTES, Position, Record, Stored, Stream};

/// A body is inline if it is short, is a key, or was written under version 1 of the schema.
const FETCH: &str = "select seq, coalesce(piece.body, record.body) \
    from saltern_records as record left join saltern_pieces as piece using (content) \
    where seq = any ($1) order by seq, place";

/// Some records of one stream, in their order.
pub struct Page {
    pub records: Vec<Stored>,
    /// The stream has no other record up to this number.
    pub reached: i64,
    /// When the last record was written, if more may follow.
    pub more_since: Option<Instant>,
    pub head: Head,
}

/// A record whose body may still have to be fetched.
struct Listed {
    stored: Stored,
    /// Of the body as it is stored.
    bytes: usize,
}

/// A node skips those of its own records that it has applied already. The rest take effect only from the log, so that all
/// nodes have them in one order.
pub(super) fn list_statement() -> String {
    format!(
        "select new.*, epoch, cluster.seq, key_epoch, forgotten from saltern_cluster as cluster left join lateral (\
            select {} from saltern_records where saltern_stream(kind) = $1 and seq > $2 and seq <= $3 \
            and (node <> $4 or kind not in \
                ('data', 'mine', 'pillar_errors', 'token', 'job', 'return', 'unsent', 'event', 'announcement')) \
            order by seq limit {BATCH_RECORDS}) as new on true",
        columns(&format!("case when content is null and octet_length(body) <= {INLINE_BYTES} then body end"))
    )
}

fn columns(body: &str) -> String {
    format!(
        "seq, kind, key, part, {body}, extract(epoch from clock_timestamp() - written)::float8, node, \
         coalesce(bytes, octet_length(body), 0)"
    )
}

impl Database {
    /// Goes on from `position`, up to the number `until` or else to the head. `has` tells the long records that this node
    /// need not fetch; it sees them without their bodies.
    pub async fn page(
        &self,
        stream: Stream,
        position: Position,
        until: Option<i64>,
        has: impl Fn(&Stored) -> bool,
    ) -> Result<Page, DatabaseError> {
        let asked = Instant::now();
        let parameters: [&(dyn ToSql + Sync); 4] =
            [&(stream as i32), &position.seq, &until.unwrap_or(i64::MAX), &self.identity.instance];
        let rows = within(self.time_limit * 2, self.client.query(&self.list, &parameters)).await?;
        let first = rows.first().ok_or(DatabaseError::Unavailable("saltern_cluster is empty".into()))?;
        let head = Head::read(first, 8)?;
        if head.epoch != position.epoch || head.seq < until.unwrap_or(position.seq) {
            return Err(DatabaseError::Unavailable("its history has changed".into()));
        }
        let mut page = Page { records: Vec::new(), reached: until.unwrap_or(head.seq), more_since: None, head };
        let mut listed = Vec::new();
        let mut bytes = 0;
        for (place, row) in rows.iter().enumerate() {
            if let Some(record) = self.listed(row, asked)?.filter(|record| !record.is_long() || !has(&record.stored)) {
                bytes += record.bytes;
                listed.push(record);
            }
            if bytes >= BATCH_BYTES || place + 1 == BATCH_RECORDS {
                page.reached = row.try_get(0)?;
                page.more_since = Some(written(row, asked)?);
                break;
            }
        }
        drop(rows);
        self.fetch(&mut listed).await?;
        page.records = listed.into_iter().filter_map(|record| self.opened(record)).collect();
        Ok(page)
    }

    /// Every key, removed ones too, and the secrets in force.
    pub async fn keys(&self, mut take: impl FnMut(Stored)) -> Result<(), DatabaseError> {
        let columns = columns("body");
        let question = format!(
            "select {columns} from saltern_records where kind = any ($1) and key is not null union all \
             (select {columns} from saltern_records where kind = 'secrets' order by seq desc limit 1)"
        );
        let asked = Instant::now();
        let time_limit = self.time_limit * 12;
        let mut rows = pin!(
            within(time_limit, self.client.query_raw(&question, [Status::ALL.map(Status::directory).to_vec()])).await?
        );
        while let Some(row) = within(time_limit, rows.try_next()).await? {
            if let Some(stored) = self.listed(&row, asked)?.and_then(|record| self.opened(record)) {
                take(stored);
            }
        }
        Ok(())
    }

    /// The names of those that have not been removed.
    pub async fn tokens(&self) -> Result<HashSet<String>, DatabaseError> {
        let question = "select key from saltern_records where kind = 'token' and key is not null and body is not null";
        let rows = within(self.time_limit * 12, self.client.query(question, &[])).await?;
        rows.iter().map(|row| Ok(text(row.try_get(0)?))).collect()
    }

    /// Those of the minions whose keys have changed after the record `seq`.
    pub async fn with_key_changes(&self, after: i64) -> Result<HashSet<String>, DatabaseError> {
        let question = "select key from saltern_records where kind = any ($1) and key is not null and seq > $2";
        let kinds = Status::ALL.map(Status::directory).to_vec();
        let rows = within(self.time_limit * 12, self.client.query(question, &[&kinds, &after])).await?;
        rows.iter().map(|row| Ok(text(row.try_get(0)?))).collect()
    }

    /// `None` for a row without a record, and for a record that this node cannot use.
    fn listed(&self, row: &Row, asked: Instant) -> Result<Option<Listed>, DatabaseError> {
        let Some(seq) = row.try_get(0)? else { return Ok(None) };
        // A later release may add kinds.
        let Some(kind) = Kind::named(row.try_get(1)?) else { return Ok(None) };
        let key = row.try_get::<_, Option<&[u8]>>(2)?.map(text);
        let record = Record { kind, key, part: text(row.try_get(3)?), body: row.try_get(4)?, replaces: true };
        let bytes = row.try_get::<_, i32>(7)? as usize;
        if bytes > MAX_RECORD_BYTES {
            error!("The store's {record} is left out: it has {bytes} bytes");
            return Ok(None);
        }
        let is_own = row.try_get::<_, i64>(6)? == self.identity.instance;
        Ok(Some(Listed { stored: Stored { seq, written: written(row, asked)?, is_own, record }, bytes }))
    }

    async fn fetch(&self, listed: &mut [Listed]) -> Result<(), DatabaseError> {
        let long = || listed.iter().filter(|record| record.is_long());
        let numbers: Vec<_> = long().map(|record| record.stored.seq).collect();
        if numbers.is_empty() {
            return Ok(());
        }
        let time_limit = self.time_for(long().map(|record| record.bytes).sum());
        let mut rows = pin!(within(time_limit, self.client.query_raw(FETCH, [numbers])).await?);
        while let Some(row) = within(time_limit, rows.try_next()).await? {
            let seq = row.try_get(0)?;
            let Ok(place) = listed.binary_search_by_key(&seq, |record| record.stored.seq) else { continue };
            let Listed { stored, bytes } = &mut listed[place];
            let body = stored.record.body.get_or_insert_with(|| Vec::with_capacity(*bytes));
            if body.len() <= *bytes {
                body.extend_from_slice(row.try_get::<_, Option<&[u8]>>(1)?.unwrap_or_default());
            }
        }
        Ok(())
    }

    fn opened(&self, listed: Listed) -> Option<Stored> {
        // It has been replaced since it was listed, or has expired.
        if listed.is_long() {
            return None;
        }
        let Listed { stored, bytes } = listed;
        let seq = stored.seq;
        if stored.record.body.as_ref().is_some_and(|body| body.len() != bytes) {
            error!("The store's record {seq} is left out: its pieces do not add up");
            return None;
        }
        let Some(record) = stored.record.opened(&self.identity.key) else {
            error!("The store's record {seq} is left out: no node of this master has sealed it");
            return None;
        };
        Some(Stored { record, ..stored })
    }
}

impl Listed {
    /// Whether it has a body that did not come with the list.
    fn is_long(&self) -> bool {
        self.bytes > 0 && self.stored.record.body.is_none()
    }
}

fn written(row: &Row, asked: Instant) -> Result<Instant, DatabaseError> {
    let age = Duration::try_from_secs_f64(row.try_get(5)?).unwrap_or_default();
    Ok(asked.checked_sub(age).unwrap_or(asked))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
