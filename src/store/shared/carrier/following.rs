//! The store's records, applied to this node in their order.

use std::time::Duration;

use tracing::warn;

use super::{Carrier, Role};
use crate::model::MinionId;
use crate::store::shared::database::{Database, Trouble};
use crate::store::shared::position::{Position, PositionFile};
use crate::store::shared::{Kind, Stored};
use crate::util::metrics::STORE_RECORDS;

/// Whoever sent an older job has been told that this node's minions did not return.
const PUBLICATION_LIFE: Duration = Duration::from_secs(10);

impl Carrier {
    /// Takes one page, so that a backlog holds up neither this node's returns nor its heartbeat. Says whether it was the last.
    pub(super) async fn follow(&mut self, database: &Database) -> Result<bool, Trouble> {
        let Some(position) = self.position else { return Ok(true) };
        let (head, last) = database.follow(position, |stored| self.apply(&stored)).await?;
        self.position = Some(Position { seq: last.unwrap_or(head.seq), ..position });
        if last.is_none() {
            self.link.standing.lock().guard = head.guard;
        }
        // By it, a command and the next start tell which keys the files have.
        if std::mem::take(&mut self.has_new_keys) {
            self.save_position();
        }
        Ok(last.is_none())
    }

    /// For a command that keeps only the key files.
    pub(super) async fn follow_keys(&mut self, database: &Database) -> Result<(), Trouble> {
        while let Some(position) = self.position {
            let take = |stored: Stored| match stored.record.kind {
                Kind::Key(_) => self.apply(&stored),
                _ => Ok(()),
            };
            let (head, last) = database.follow(position, take).await?;
            self.position = Some(Position { seq: last.unwrap_or(head.seq), ..position });
            if last.is_none() {
                break;
            }
        }
        Ok(())
    }

    /// Keys must not be skipped, so a disk that does not take them stops this node from following.
    pub(super) fn apply(&mut self, stored: &Stored) -> Result<(), Trouble> {
        let (record, link) = (&stored.record, self.link);
        let is_news = self.starter.is_none() && self.position.is_some_and(|position| stored.seq > position.epoch);
        let is_own_newer =
            || link.queue.lock().changed.contains(&(record.kind, record.key.clone().unwrap_or_default()));
        let is_wanted = match record.kind {
            Kind::Key(status) => {
                self.has_new_keys = true;
                let id = MinionId::new(record.key.as_deref().unwrap_or_default()).ok();
                let new = id.filter(|id| !self.keys.has(status, id, record.body.as_deref()));
                let applied = new.map(|id| self.keys.apply(status, &id, record.body.as_deref())).transpose();
                applied.map_err(|error| Trouble::Away(error.to_string()))?.is_some()
            }
            Kind::Secrets => {
                let mut standing = link.standing.lock();
                let is_newer = stored.seq > standing.secrets_seq;
                standing.secrets_seq = standing.secrets_seq.max(stored.seq);
                is_newer
            }
            Kind::Publication => {
                let is_late = stored.written.elapsed() > PUBLICATION_LIFE;
                if is_late && is_news {
                    warn!("A job is not sent to this node's minions, since this node was too far behind the store");
                }
                !is_late
            }
            Kind::Data | Kind::Mine | Kind::PillarErrors | Kind::Token if is_own_newer() => false,
            _ if link.role == Role::Export => self.files.write(record).map(|()| true)?,
            _ => {
                _ = self.files.write(record).inspect_err(|error| self.note_fault(error));
                true
            }
        };
        STORE_RECORDS.count("received");
        self.position.iter_mut().for_each(|position| position.seq = position.seq.max(stored.seq));
        if let Some(follower) = self.follower.as_mut().filter(|_| is_wanted) {
            follower.take(stored, is_news);
        }
        Ok(())
    }

    pub(super) fn save_position(&mut self) {
        let Some(position) = self.position.filter(|_| self.position != self.saved && self.link.role == Role::Node)
        else {
            return;
        };
        match PositionFile::new(&self.config.cachedir).write(position) {
            Ok(()) => self.saved = self.position,
            Err(error) => self.note_fault(&error),
        }
    }
}
