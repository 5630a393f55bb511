//! The store's records, applied to this node in their order.

use std::time::Duration;

use tracing::warn;

use super::{Replicator, Role};
use crate::cluster::database::{Database, DatabaseError};
use crate::cluster::decisions;
use crate::model::MinionId;
use crate::store::replication::{Kind, Stored};
use crate::store::replication::{Position, PositionFile};
use crate::util::metrics::STORE_RECORDS;

/// Whoever sent an older job has been told that this node's minions did not return.
const PUBLICATION_LIFE: Duration = Duration::from_secs(10);

impl Replicator {
    /// Takes one page, so that a backlog holds up neither this node's returns nor its heartbeat. Says whether it was the last.
    pub(super) async fn follow(&mut self, database: &Database) -> Result<bool, DatabaseError> {
        let Some(position) = self.position else { return Ok(true) };
        let (head, last) = database.follow(position, |stored| self.apply(&stored)).await?;
        self.position = Some(Position { seq: last.unwrap_or(head.seq), ..position });
        if last.is_none() {
            self.client.status_mut().key_epoch = head.key_epoch;
        }
        // `master key` and the next start read the position to learn which key changes have reached the files.
        if std::mem::take(&mut self.has_new_keys) {
            self.save_position();
        }
        Ok(last.is_none())
    }

    /// For a command that keeps only the key files.
    pub(super) async fn follow_keys(&mut self, database: &Database) -> Result<(), DatabaseError> {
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
    pub(super) fn apply(&mut self, stored: &Stored) -> Result<(), DatabaseError> {
        let record = &stored.record;
        let is_live = self.starter.is_none() && decisions::is_in_epoch(self.position, stored.seq);
        let is_own_newer = || self.client.has_unsent_change(record.kind, record.key.as_deref().unwrap_or_default());
        let is_wanted = match record.kind {
            Kind::Key(status) => {
                self.has_new_keys = true;
                match MinionId::new(record.key.as_deref().unwrap_or_default()) {
                    Ok(id) if !self.keys.has(status, &id, record.body.as_deref()) => {
                        self.keys.apply(status, &id, record.body.as_deref())?;
                        true
                    }
                    _ => false,
                }
            }
            Kind::Secrets => {
                let mut status = self.client.status_mut();
                let is_newer = stored.seq > status.secrets_seq;
                status.secrets_seq = status.secrets_seq.max(stored.seq);
                is_newer
            }
            Kind::Publication => {
                let is_late = stored.written.elapsed() > PUBLICATION_LIFE;
                if is_late && is_live {
                    warn!("A job is not sent to this node's minions, since this node was too far behind the store");
                }
                !is_late
            }
            Kind::Data | Kind::Mine | Kind::PillarErrors | Kind::Token if is_own_newer() => false,
            _ if self.role == Role::Export => self.files.write(record).map(|()| true)?,
            _ => {
                if let Err(error) = self.files.write(record) {
                    self.note_fault(&error);
                }
                true
            }
        };
        STORE_RECORDS.count("received");
        if let Some(position) = &mut self.position {
            position.seq = position.seq.max(stored.seq);
        }
        if is_wanted && let Some(follower) = &mut self.follower {
            follower.take(stored, is_live);
        }
        Ok(())
    }

    pub(super) fn save_position(&mut self) {
        let Some(position) = self.position else { return };
        if self.role != Role::Node || self.position == self.saved {
            return;
        }
        match PositionFile::new(&self.config.cachedir).write(position) {
            Ok(()) => self.saved = self.position,
            Err(error) => self.note_fault(&error),
        }
    }
}
