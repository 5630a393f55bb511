//! Changes to keys that the store lacks: those that other programs have made to the files, and those that it has lost.

use foldhash::HashSet;
use tracing::warn;

use super::Control;
use crate::cluster::database::{Database, DatabaseError};
use crate::cluster::file_copy::FileCopy;
use crate::store::keys::Status;
use crate::store::replication::{Kind, Record};

impl Control {
    pub(super) async fn send_key_changes(
        &mut self,
        database: &Database,
        thoroughly: bool,
    ) -> Result<(), DatabaseError> {
        let changes =
            self.keys.local_changes(thoroughly).inspect_err(|error| self.sender.note_fault(error)).unwrap_or_default();
        self.sender.send(database, &changes).await?;
        for record in &changes {
            self.keys.note_sent(record);
        }
        if self.setup.config.preserve_minion_cache {
            return Ok(());
        }
        // `salt-key -d` also clears the minion's cached data (`Key.check_minion_cache`), but only on this node.
        let removed =
            changes.iter().filter(|record| record.kind == Kind::Key(Status::Accepted) && record.body.is_none());
        for id in removed.filter_map(|record| record.key.as_deref()) {
            for kind in FileCopy::OF_MINION {
                _ = self.setup.files.write(&Record::named(kind, id, None));
                self.client.note_change(kind, id);
            }
        }
        Ok(())
    }

    /// Makes the changes after the record `survived` again. Another node may have come first and know better, so a minion
    /// whose keys have changed since gets none back. A removal always holds: no deleted key may return.
    pub(super) async fn repeat_lost_key_changes(
        &mut self,
        database: &Database,
        survived: i64,
    ) -> Result<(), DatabaseError> {
        let changed = database.with_key_changes(survived).await?;
        let mut names = HashSet::default();
        let latest = self.recent_keys.after(survived).rev().filter(|&record| names.insert((record.kind, &record.key)));
        let is_due = |record: &&Record| record.body.is_none() || record.key.iter().all(|id| !changed.contains(id));
        let lost: Vec<_> = latest.filter(is_due).cloned().collect();
        if !lost.is_empty() {
            warn!("The store has lost {} recent changes to keys, so they are made again", lost.len());
            self.sender.send(database, &lost).await?;
        }
        self.recent_keys.forget_after(survived);
        Ok(())
    }
}
