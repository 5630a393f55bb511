//! The records of control, applied to this node in their order.

use super::{Control, Role};
use crate::cluster::database::{Database, DatabaseError};
use crate::cluster::decisions;
use crate::model::MinionId;
use crate::store::replication::{Kind, Position, PositionFile, Progress, Stored, Stream};
use crate::util::metrics::STORE_RECORDS;

impl Control {
    /// Takes one page, so that a backlog holds up neither this node's requests nor its heartbeat. Says whether it was the last.
    pub(super) async fn follow(&mut self, database: &Database) -> Result<bool, DatabaseError> {
        let Some(position) = self.position else { return Ok(true) };
        let page = database.page(Stream::Control, position, None, |_| false).await?;
        for stored in &page.records {
            self.apply(stored)?;
        }
        self.position = Some(Position { seq: page.reached, ..position });
        {
            let mut status = self.client.status_mut();
            status.of(Stream::Control).behind_since = page.more_since;
            if page.more_since.is_none() {
                status.key_epoch = page.head.key_epoch;
            }
            if std::mem::replace(&mut status.of(Stream::Control).position, self.position) != self.position {
                self.client.queue(Stream::MinionData).has_work.notify_one();
                self.client.queue(Stream::History).has_work.notify_one();
            }
        }
        // `master key` and the next start read the position to learn which key changes have reached the files.
        if std::mem::take(&mut self.has_new_keys) {
            self.save_progress();
        }
        let confirmations = self.client.take_confirmations();
        if !confirmations.is_empty() {
            database.confirm(confirmations).await?;
        }
        Ok(page.more_since.is_none())
    }

    /// For a command that keeps only the key files.
    pub(super) async fn follow_keys(&mut self, database: &Database) -> Result<(), DatabaseError> {
        let is_key = |stored: &Stored| matches!(stored.record.kind, Kind::Key(_));
        while let Some(position) = self.position {
            let page = database.page(Stream::Control, position, None, |stored| !is_key(stored)).await?;
            for stored in page.records.iter().filter(|stored| is_key(stored)) {
                self.apply(stored)?;
            }
            self.position = Some(Position { seq: page.reached, ..position });
            if page.more_since.is_none() {
                break;
            }
        }
        Ok(())
    }

    /// Keys must not be skipped, so a disk that does not take them stops this node from following.
    fn apply(&mut self, stored: &Stored) -> Result<(), DatabaseError> {
        let record = &stored.record;
        let key = record.key.as_deref().unwrap_or_default();
        let is_live = self.starter.is_none() && decisions::is_in_epoch(self.position, stored.seq);
        let is_wanted = match record.kind {
            Kind::Key(status) => {
                self.has_new_keys = true;
                if is_live {
                    self.recent_keys.add(stored.seq, record.clone());
                }
                match MinionId::new(key) {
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
            // This node's own file is newer.
            Kind::Token if self.sender.queue().has_change(Kind::Token, key) => false,
            _ if self.role == Role::Export => self.setup.files.write(record).map(|()| true)?,
            _ => {
                if let Err(error) = self.setup.files.write(record) {
                    self.sender.note_fault(&error);
                }
                true
            }
        };
        STORE_RECORDS.count("received");
        if let Some(position) = &mut self.position {
            position.seq = position.seq.max(stored.seq);
        }
        if is_wanted && let Some(follower) = &self.setup.follower {
            follower.take(stored, is_live);
        }
        Ok(())
    }

    pub(super) fn save_progress(&mut self) {
        let Some(control) = self.position.filter(|_| self.role == Role::Node) else { return };
        let [minion_data, history] = [Stream::MinionData, Stream::History].map(|stream| {
            let position = self.client.status_mut().of(stream).position;
            position.filter(|position| position.epoch == control.epoch).map_or(0, |position| position.seq)
        });
        let progress = Progress { control, minion_data, history };
        if self.saved != Some(progress) {
            match PositionFile::new(&self.setup.config.cachedir).write(progress) {
                Ok(()) => self.saved = Some(progress),
                Err(error) => self.sender.note_fault(&error),
            }
        }
    }
}
