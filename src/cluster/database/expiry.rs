//! Removing what has expired, in steps that each take a moment however large the records are.

use std::time::Duration;

use super::{Database, DatabaseError, within};

/// What is left of one pass.
#[derive(Clone, Copy)]
pub enum Expiry {
    /// The records after this one.
    Records(i64),
    Pieces,
}

impl Expiry {
    pub const START: Expiry = Expiry::Records(0);
}

impl Database {
    /// Takes one step. `None` if it was the last.
    pub async fn expire(&self, step: Expiry, keep_jobs: Duration) -> Result<Option<Expiry>, DatabaseError> {
        Ok(match step {
            Expiry::Records(after) => {
                Some(self.expire_records(after, keep_jobs).await?.map_or(Expiry::Pieces, Expiry::Records))
            }
            Expiry::Pieces => self.expire_pieces().await?.then_some(Expiry::Pieces),
        })
    }

    /// Gives where to go on. The rows that say that something of an accepted minion was removed stay for ever: there are only
    /// a few for each minion, and a node that comes back needs them.
    async fn expire_records(&self, after: i64, keep_jobs: Duration) -> Result<Option<i64>, DatabaseError> {
        let statement = "with page as (select seq from saltern_records where seq > $1 order by seq limit 20000), \
            old as (select seq from saltern_records where seq > $1 and seq <= (select max(seq) from page) and case \
                when kind in ('job', 'return', 'unsent') then $2::float8 > 0 and written < now() - make_interval(secs => $2) \
                when kind = 'secrets' then written < now() - interval '10 minutes' \
                    and seq < (select max(seq) from saltern_records where kind = 'secrets') \
                when kind = 'work_revision' or kind = 'work' and body is null then written < now() - interval '7 days' \
                when key is null then written < now() - interval '10 minutes' \
                else body is null and kind in ('token', 'minions_pre', 'minions_denied') \
                    and written < now() - interval '7 days' \
            end order by seq limit 1000), \
            removed as (delete from saltern_records where seq = any (array(select seq from old)) returning seq, kind) \
            select \
                case when (select count(*) from old) = 1000 then (select max(seq) from old) \
                    when count(*) = 20000 then max(seq) end, \
                (select max(seq) from removed where kind in ('token', 'minions_pre', 'minions_denied')) \
            from page";
        let keep_seconds = keep_jobs.as_secs_f64();
        let row = within(self.time_limit * 4, self.client.query_one(statement, &[&after, &keep_seconds])).await?;
        if let Some(forgotten) = row.try_get::<_, Option<i64>>(1)? {
            let statement = "update saltern_cluster set forgotten = greatest(forgotten, $1)";
            within(self.time_limit, self.client.execute(statement, &[&forgotten])).await?;
        }
        Ok(row.try_get(0)?)
    }

    /// Says whether more may be left. It also sees to the small tables.
    async fn expire_pieces(&self) -> Result<bool, DatabaseError> {
        let statement = "with due as ( \
                delete from saltern_loose \
                where content = any (array(select content from saltern_loose where due < now() limit 100)) returning content \
            ), \
            pieces as (delete from saltern_pieces where content = any (array(select content from due))), \
            claims as (delete from saltern_claims where made < now() - interval '10 minutes'), \
            gaps as (delete from saltern_gaps where high < extract(epoch from now() - interval '30 days') * 1e6), \
            nodes as (delete from saltern_nodes where seen < now() - interval '1 day') \
            select count(*) = 100 from due";
        Ok(within(self.time_limit * 4, self.client.query_one(statement, &[])).await?.try_get(0)?)
    }
}
