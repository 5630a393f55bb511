//! What this node has for the store, and where that goes while the store is away.

use std::collections::VecDeque;

use tracing::warn;

use super::{Replicator, Role};
use crate::cluster::database::{Database, DatabaseError};
use crate::cluster::file_copy::FileCopy;
use crate::cluster::postponed::Postponed;
use crate::store::keys::Status;
use crate::store::replication::{ClusterError, Condition, Entry, Kind, Record};
use crate::util::metrics::STORE_RECORDS;

pub const BATCH_BYTES: usize = 4 << 20;

impl Replicator {
    /// Sends the records at the front, as one batch.
    pub(super) async fn send_records(
        &mut self,
        database: &Database,
        entries: &mut VecDeque<Entry>,
    ) -> Result<(), DatabaseError> {
        let mut records = Vec::new();
        let mut receipts = Vec::new();
        let mut bytes = 0;
        while let Some(Entry::Record(record, done)) =
            entries.pop_front_if(|entry| bytes < BATCH_BYTES && matches!(entry, Entry::Record(..)))
        {
            bytes += record.bytes();
            records.push(record);
            receipts.push(done);
        }
        if let Err(error) = send(database, &records).await {
            for (record, done) in records.into_iter().zip(receipts).rev() {
                entries.push_front(Entry::Record(record, done));
            }
            return Err(error);
        }
        for done in receipts.into_iter().flatten() {
            done(Ok(()));
        }
        Ok(())
    }

    pub(super) async fn send_changed_files(&mut self, database: &Database) -> Result<(), DatabaseError> {
        let mut names = Vec::from_iter(self.client.take_changed());
        names.extend(self.postponed.iter().flat_map(Postponed::names));
        while !names.is_empty() {
            let mut records = Vec::new();
            let mut bytes = 0;
            let mut left = names.len();
            while left > 0 && bytes < BATCH_BYTES {
                left -= 1;
                match self.files.read(names[left].0, &names[left].1) {
                    Ok(record) => {
                        bytes += record.bytes();
                        records.push(record);
                    }
                    Err(error) => warn!("The other nodes do not get a changed file: {error}"),
                }
            }
            if let Err(error) = send(database, &records).await {
                self.client.put_back_changed(names);
                return Err(error);
            }
            names.truncate(left);
        }
        if let Some(Err(error)) = self.postponed.as_mut().map(Postponed::clear) {
            self.note_fault(&error);
        }
        Ok(())
    }

    pub(super) async fn send_key_changes(
        &mut self,
        database: &Database,
        thoroughly: bool,
    ) -> Result<(), DatabaseError> {
        let changes =
            self.keys.local_changes(thoroughly).inspect_err(|error| self.note_fault(error)).unwrap_or_default();
        send(database, &changes).await?;
        for record in &changes {
            self.keys.note_sent(record);
        }
        // `salt-key -d` also clears the minion's cached data (`Key.check_minion_cache`), but only on this node.
        let removed =
            changes.iter().filter(|record| record.kind == Kind::Key(Status::Accepted) && record.body.is_none());
        for id in removed.filter_map(|record| record.key.as_deref()).filter(|_| !self.config.preserve_minion_cache) {
            for kind in FileCopy::OF_MINION {
                _ = self.files.write(&Record::named(kind, id, None));
                self.client.note_change(kind, id);
            }
        }
        Ok(())
    }

    pub(super) async fn send_spool(&mut self, database: &Database) -> Result<(), DatabaseError> {
        while let Some(spool) = self.spool.as_mut().filter(|spool| spool.bytes > 0) {
            let (records, files) = spool.oldest(BATCH_BYTES);
            send(database, &records).await?;
            spool.remove_oldest(files);
            self.client.status_mut().spool_bytes = spool.bytes;
            // The daemon has other work, and sends the rest in later rounds.
            if self.role == Role::Node {
                break;
            }
        }
        Ok(())
    }

    fn postpone_changed_files(&mut self) {
        let Some(postponed) = &mut self.postponed else { return };
        let names = self.client.take_changed();
        let faults: Vec<_> = names.into_iter().filter_map(|(kind, key)| postponed.add(kind, key).err()).collect();
        if let Some(error) = faults.last() {
            self.note_fault(error);
        }
    }

    /// While the database is unavailable: spools jobs and returns, drops other records, and fails all that wait for an answer.
    pub(super) fn spool_or_fail(&mut self, entries: VecDeque<Entry>) {
        self.postpone_changed_files();
        let reason = self.outage();
        let mut records = Vec::new();
        let mut receipts = Vec::new();
        for entry in entries {
            match entry {
                Entry::Record(record, done) if record.kind.is_history() => {
                    records.push(record);
                    receipts.extend(done);
                }
                Entry::Record(_, None) => {}
                Entry::Record(_, Some(done))
                | Entry::Commit(.., done)
                | Entry::Claim(_, done)
                | Entry::CatchUp(done) => done(Err(reason.clone())),
            }
        }
        if !records.is_empty() {
            let spooled = match &mut self.spool {
                Some(spool) => spool.add(records).map_err(ClusterError::Unavailable),
                None => Err(reason),
            };
            self.client.status_mut().spool_bytes = self.spool.as_ref().map_or(0, |spool| spool.bytes);
            for done in receipts {
                done(spooled.clone());
            }
        }
    }
}

pub(super) async fn send(database: &Database, records: &[Record]) -> Result<(), DatabaseError> {
    if !records.is_empty() {
        database.append(records, &Condition::default()).await?;
        STORE_RECORDS.of(&["sent"]).inc_by(records.len() as u64);
    }
    Ok(())
}
