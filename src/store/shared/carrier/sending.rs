//! What this node has for the store, and where that goes while the store is away.

use std::collections::VecDeque;

use tracing::warn;

use super::{Carrier, Role};
use crate::store::keys::Status;
use crate::store::shared::database::{Database, Trouble};
use crate::store::shared::file_copy::FileCopy;
use crate::store::shared::postponed::Postponed;
use crate::store::shared::{Condition, Entry, Kind, Record};
use crate::util::metrics::STORE_RECORDS;

pub const BATCH_BYTES: usize = 4 << 20;

impl Carrier {
    /// Sends the records at the front, as one batch.
    pub(super) async fn send_records(
        &mut self,
        database: &Database,
        entries: &mut VecDeque<Entry>,
    ) -> Result<(), Trouble> {
        let (mut records, mut receipts, mut bytes) = (Vec::new(), Vec::new(), 0);
        while let Some(Entry::Record(record, done)) =
            entries.pop_front_if(|entry| bytes < BATCH_BYTES && matches!(entry, Entry::Record(..)))
        {
            bytes += record.bytes();
            records.push(record);
            receipts.push(done);
        }
        if let Err(trouble) = send(database, &records).await {
            records
                .into_iter()
                .zip(receipts)
                .rev()
                .for_each(|(record, done)| entries.push_front(Entry::Record(record, done)));
            return Err(trouble);
        }
        receipts.into_iter().flatten().for_each(|done| done(Ok(true)));
        Ok(())
    }

    pub(super) async fn send_changed_files(&mut self, database: &Database) -> Result<(), Trouble> {
        let mut names = Vec::from_iter(std::mem::take(&mut self.link.queue.lock().changed));
        names.extend(self.postponed.iter().flat_map(Postponed::names));
        while !names.is_empty() {
            let (mut records, mut bytes, mut left) = (Vec::new(), 0, names.len());
            while left > 0 && bytes < BATCH_BYTES {
                left -= 1;
                match self.files.read(names[left].0, &names[left].1) {
                    Ok(record) => records.extend([record].into_iter().inspect(|record| bytes += record.bytes())),
                    Err(error) => warn!("The other nodes do not get a changed file: {error}"),
                }
            }
            send(database, &records)
                .await
                .inspect_err(|_| self.link.queue.lock().changed.extend(names.iter().cloned()))?;
            names.truncate(left);
        }
        _ = self.postponed.as_mut().map_or(Ok(()), Postponed::clear).inspect_err(|error| self.note_fault(error));
        Ok(())
    }

    pub(super) async fn send_key_changes(&mut self, database: &Database, thoroughly: bool) -> Result<(), Trouble> {
        let changes =
            self.keys.local_changes(thoroughly).inspect_err(|error| self.note_fault(error)).unwrap_or_default();
        send(database, &changes).await?;
        changes.iter().for_each(|record| self.keys.note_sent(record));
        // Salt's own tool also clears the minion's cached data, as far as it is on this node.
        let removed =
            changes.iter().filter(|record| record.kind == Kind::Key(Status::Accepted) && record.body.is_none());
        for id in removed.filter_map(|record| record.key.as_deref()).filter(|_| !self.config.preserve_minion_cache) {
            for kind in FileCopy::OF_MINION {
                _ = self.files.write(&Record::named(kind, id, None));
                self.link.note_change(kind, id);
            }
        }
        Ok(())
    }

    pub(super) async fn send_spool(&mut self, database: &Database) -> Result<(), Trouble> {
        while let Some(spool) = self.spool.as_mut().filter(|spool| spool.bytes > 0) {
            let (records, files) = spool.oldest(BATCH_BYTES);
            send(database, &records).await?;
            spool.remove_oldest(files);
            self.link.standing.lock().spool_bytes = spool.bytes;
            if self.link.role == Role::Node {
                break;
            }
        }
        Ok(())
    }

    fn postpone_changed_files(&mut self) {
        let Some(postponed) = &mut self.postponed else { return };
        let names = std::mem::take(&mut self.link.queue.lock().changed);
        let faults: Vec<_> = names.into_iter().filter_map(|(kind, key)| postponed.add(kind, key).err()).collect();
        faults.last().inspect(|error| self.note_fault(error));
    }

    pub(super) fn turn_away(&mut self, entries: VecDeque<Entry>) {
        self.postpone_changed_files();
        let reason = self.link.standing.lock().trouble.clone().unwrap_or_default();
        let (mut records, mut receipts) = (Vec::new(), Vec::new());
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
            let spooled = self.spool.as_mut().map_or(Err(reason), |spool| spool.add(&records));
            self.link.standing.lock().spool_bytes = self.spool.as_ref().map_or(0, |spool| spool.bytes);
            receipts.into_iter().for_each(|done| done(spooled.clone().map(|()| true)));
        }
    }
}

pub(super) async fn send(database: &Database, records: &[Record]) -> Result<(), Trouble> {
    if !records.is_empty() {
        database.append(records, &Condition::default()).await?;
        STORE_RECORDS.of(&["sent"]).inc_by(records.len() as u64);
    }
    Ok(())
}
