//! Adding records to the log. Long bodies go ahead in pieces, so the log is locked only for a moment.

use std::borrow::Cow;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use tokio_postgres::types::ToSql;

use super::{Database, DatabaseError, INLINE_BYTES, report, within};
use crate::store::replication::{Condition, Kind, MAX_RECORD_BYTES, Record};

pub(super) const APPEND: &str = "select saltern_append($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)";
/// If no record comes to claim the pieces, they expire.
const UPLOAD: &str = "with loose as ( \
        insert into saltern_loose select distinct unnest($1::bigint[]), now() + interval '1 hour' on conflict do nothing \
    ) \
    insert into saltern_pieces select * from unnest($1::bigint[], $2::integer[], $3::bytea[], $4::text[])";

/// The most that a piece has of a body, and of a report.
const PIECE_BYTES: usize = 1 << 20;

/// A record as it is stored.
struct Outgoing<'r> {
    record: &'r Record,
    body: Option<Cow<'r, [u8]>>,
    report: Option<String>,
    /// The id of its pieces, if it has any.
    content: Option<i64>,
}

/// The parameters of [`UPLOAD`].
#[derive(Default)]
struct Pieces<'o> {
    contents: Vec<i64>,
    places: Vec<i32>,
    bodies: Vec<&'o [u8]>,
    reports: Vec<Option<&'o str>>,
    bytes: usize,
}

impl Database {
    /// Adds all of the records or none. Gives the number of the last, or `None` if the condition did not hold.
    pub async fn append(&self, records: &[Record], condition: &Condition) -> Result<Option<i64>, DatabaseError> {
        fn column<'o, T>(rows: &'o [Outgoing<'_>], field: impl Fn(&'o Outgoing<'_>) -> T) -> Vec<T> {
            rows.iter().map(field).collect()
        }
        let rows = records.iter().map(|record| self.outgoing(record)).collect::<Result<Vec<_>, _>>()?;
        self.upload(&rows).await?;
        let bodies = column(&rows, |row| if row.content.is_some() { Some(&[][..]) } else { row.body.as_deref() });
        let bytes = bodies.iter().flatten().map(|body| body.len()).sum();
        let parameters: [&(dyn ToSql + Sync); 13] = [
            &self.identity.instance,
            &condition.key_epoch,
            &condition.subject.as_ref().map(String::as_bytes),
            &Vec::from_iter(condition.absent.iter().map(|kind| kind.name())),
            &condition.present.map(Kind::name),
            &column(&rows, |row| row.record.kind.name()),
            &column(&rows, |row| row.record.key.as_ref().map(String::as_bytes)),
            &column(&rows, |row| row.record.part.as_bytes()),
            &bodies,
            &column(&rows, |row| row.report.as_deref().filter(|_| row.content.is_none())),
            &column(&rows, |row| row.record.replaces),
            &column(&rows, |row| row.content),
            &column(&rows, |row| row.content.and(row.body.as_deref()).map(|body| body.len() as i32)),
        ];
        Ok(within(self.time_for(bytes), self.client.query_one(&self.append, &parameters)).await?.try_get(0)?)
    }

    fn outgoing<'r>(&self, record: &'r Record) -> Result<Outgoing<'r>, DatabaseError> {
        static CONTENTS: AtomicI64 = AtomicI64::new(0);
        let body = record.sealed(&self.identity.key).map_err(|error| DatabaseError::Unavailable(error.to_string()))?;
        let length = body.as_ref().map_or(0, |body| body.len());
        if length > MAX_RECORD_BYTES {
            return Err(DatabaseError::Rejected(format!("it has {length} bytes")));
        }
        // Keys are short, and are also read all at once.
        let is_inline = length <= INLINE_BYTES || matches!(record.kind, Kind::Key(_));
        // The instance is random, so no two processes come to the same ids.
        let content = (!is_inline).then(|| self.identity.instance.wrapping_add(CONTENTS.fetch_add(1, Relaxed)));
        Ok(Outgoing { record, body, report: report::of(record), content })
    }

    async fn upload(&self, rows: &[Outgoing<'_>]) -> Result<(), DatabaseError> {
        let mut pieces = Pieces::default();
        for row in rows {
            let Some(content) = row.content else { continue };
            let mut body = row.body.as_deref().unwrap_or_default();
            let mut report = row.report.as_deref().unwrap_or_default();
            let mut place = 0;
            while !body.is_empty() || !report.is_empty() {
                let (body_piece, body_rest) = body.split_at(PIECE_BYTES.min(body.len()));
                let (report_piece, report_rest) = split_text(report);
                pieces.contents.push(content);
                pieces.places.push(place);
                pieces.bodies.push(body_piece);
                pieces.reports.push(Some(report_piece).filter(|piece| !piece.is_empty()));
                pieces.bytes += body_piece.len() + report_piece.len();
                if pieces.bytes >= 2 * PIECE_BYTES {
                    self.send_pieces(std::mem::take(&mut pieces)).await?;
                }
                (body, report, place) = (body_rest, report_rest, place + 1);
            }
        }
        if pieces.bytes > 0 { self.send_pieces(pieces).await } else { Ok(()) }
    }

    async fn send_pieces(&self, pieces: Pieces<'_>) -> Result<(), DatabaseError> {
        let parameters: [&(dyn ToSql + Sync); 4] = [&pieces.contents, &pieces.places, &pieces.bodies, &pieces.reports];
        within(self.time_for(pieces.bytes), self.client.execute(UPLOAD, &parameters)).await.map(drop)
    }
}

/// One piece, and the rest.
fn split_text(text: &str) -> (&str, &str) {
    let end = (0..=PIECE_BYTES.min(text.len())).rfind(|&end| text.is_char_boundary(end));
    text.split_at(end.unwrap_or_default())
}
