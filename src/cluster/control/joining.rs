//! What comes before the first round on a connection: filling a new store, and comparing all keys.

use std::time::{Duration, Instant};

use tracing::{error, info, warn};

use super::Control;
use super::import::import;
use crate::cluster::database::{Database, DatabaseError, Head};
use crate::cluster::decisions::{self, Import, Resume, Role};
use crate::cluster::key_copy::KeyComparison;
use crate::model::MinionId;
use crate::store::keys::KeyStore;
use crate::store::replication::{Condition, FOLLOWING_TIME, Kind, Position, PositionFile, Record, Secrets, Stored};
use crate::wire::crypto::SharedKey;

impl Control {
    pub(super) async fn join(&mut self, database: &Database) -> Result<(), DatabaseError> {
        self.sender.resume(database).await?;
        let mut head = self.fill(database).await?;
        let survived = match self.position {
            Some(own) => database.lost_after(own.seq).await?,
            None => None,
        };
        if let Some(survived) = survived {
            self.repeat_lost_key_changes(database, survived).await?;
        }
        if let Some(own) = self.position
            && decisions::has_lost_records(own, head, survived.is_some())
        {
            warn!("The store has lost records that this node had seen, so all nodes take over what it has now");
            database.start_epoch(own.epoch, own.seq).await?;
            head = database.head().await?;
        }
        if self.role == Role::KeysBesideDaemon {
            self.await_daemon(database.last_key_change().await?).await;
        }
        if let Resume::CompareKeys { known, from } = decisions::resume(self.role, self.position, head, self.has_joined)
        {
            let is_stale = known.is_some_and(|own| decisions::has_missed_removals(own, head));
            self.has_joined = false;
            self.compare_keys(database, known, is_stale).await?;
            if is_stale {
                self.remove_stale_tokens(database).await?;
            }
            self.position = Some(from);
            self.has_joined = true;
        }
        Ok(())
    }

    /// Imports this machine's files if that is called for, and gives a new database its secrets. Gives the head.
    async fn fill(&mut self, database: &Database) -> Result<Head, DatabaseError> {
        let mut head = database.head().await?;
        let is_empty = !database.has_secrets().await?;
        let must_import = match decisions::import(self.role, self.position, head, is_empty) {
            Import::Yes => true,
            Import::IfStoreHasNoKeys => database.last_key_change().await? == 0,
            Import::No => false,
            Import::NothingToExport => return Err(DatabaseError::Incompatible("it is empty".into())),
        };
        if must_import {
            self.report = import(database, &mut self.sender, &self.setup).await?;
            if self.role != Role::Import {
                info!("The store was empty. {}", self.report);
            }
        }
        // If several nodes start at once, the condition lets only one of them write the secrets.
        while is_empty && !database.has_secrets().await? {
            let secrets = SharedKey::random()
                .and_then(Secrets::fresh)
                .map_err(|error| DatabaseError::Unavailable(error.to_string()))?;
            let condition = Condition { key_epoch: Some(head.key_epoch), ..Condition::default() };
            database.append(&[secrets.record()], &condition).await?;
            head = database.head().await?;
        }
        Ok(head)
    }

    /// Writes all keys again if a folder of keys is missing. Left empty, it would look as if its keys had been deleted.
    pub(super) async fn restore_key_folders(&mut self, database: &Database) -> Result<(), DatabaseError> {
        if let Some(folder) = self.keys.missing_folder() {
            error!("{} is gone. That deletes no key, so it is written again; use `master key`", folder.display());
            self.has_joined = false;
            self.compare_keys(database, self.position.map(|own| Position { seq: 0, ..own }), false).await?;
            self.has_joined = true;
        }
        Ok(())
    }

    /// Waits until the daemon has written the key changes up to `seq` to the files.
    async fn await_daemon(&self, seq: i64) {
        let file = PositionFile::new(&self.setup.config.cachedir);
        let asked = Instant::now();
        while file.read().is_none_or(|progress| progress.control.seq < seq) && asked.elapsed() < FOLLOWING_TIME {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Those that the store lacks, unless this node has issued them in the meantime.
    async fn remove_stale_tokens(&mut self, database: &Database) -> Result<(), DatabaseError> {
        let shared = database.tokens().await?;
        for name in self.setup.files.tokens.names()? {
            if !shared.contains(&name) && !self.sender.queue().has_change(Kind::Token, &name) {
                let record = Record::named(Kind::Token, &name, None);
                self.setup.files.write(&record)?;
                if let Some(follower) = &self.setup.follower {
                    follower.take(&Stored { seq: 0, written: Instant::now(), is_own: false, record }, false);
                }
            }
        }
        Ok(())
    }

    async fn compare_keys(
        &mut self,
        database: &Database,
        known: Option<Position>,
        is_stale: bool,
    ) -> Result<(), DatabaseError> {
        let mut comparison = KeyComparison::default();
        let mut secrets = None;
        let mut outcome = Ok(());
        self.keys.forget();
        KeyStore::new(&self.setup.config.pki_dir).make_directories()?;
        database
            .keys(|stored| match (stored.record.kind, stored.record.key.as_deref().map(MinionId::new)) {
                (Kind::Key(status), Some(Ok(id))) if outcome.is_ok() => {
                    let was_followed = known.is_some_and(|own| stored.seq <= own.seq);
                    outcome =
                        self.keys.compare(&mut comparison, status, id, stored.record.body.as_deref(), was_followed);
                }
                (Kind::Secrets, _) => secrets = Some(stored),
                _ => {}
            })
            .await?;
        outcome.and_then(|()| self.keys.finish(comparison, known.is_some(), is_stale))?;
        let secrets =
            secrets.ok_or(DatabaseError::Incompatible("it has no publish key that this master has sealed".into()))?;
        self.client.status_mut().secrets_seq = secrets.seq;
        if let Some(follower) = &self.setup.follower {
            follower.take(&secrets, false);
        }
        Ok(())
    }
}
