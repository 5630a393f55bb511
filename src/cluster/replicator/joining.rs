//! What comes before the first round on a connection: filling a new store, and comparing all keys.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use tracing::{error, info, warn};

use super::sending::{BATCH_BYTES, send};
use super::{Replicator, Role};
use crate::cluster::database::{Database, DatabaseError, Head};
use crate::cluster::decisions::{self, Import, Resume};
use crate::cluster::file_copy::FileCopy;
use crate::cluster::key_copy::KeyComparison;
use crate::model::MinionId;
use crate::store::Error;
use crate::store::keys::{KeyStore, Status};
use crate::store::replication::{Condition, FOLLOWING_TIME, Kind, Record, Secrets};
use crate::store::replication::{Position, PositionFile};
use crate::wire::crypto::SharedKey;

/// Sends records a batch at a time, and counts them by kind.
struct Batcher<'d> {
    database: &'d Database,
    batch: Vec<Record>,
    bytes: usize,
    counts: BTreeMap<&'static str, usize>,
}

impl Replicator {
    pub(super) async fn join(&mut self, database: &Database) -> Result<(), DatabaseError> {
        if self.role != Role::Export {
            database.leave_gap().await?;
        }
        let mut head = self.fill(database).await?;
        let is_in_gap = match self.position {
            Some(own) => database.is_in_gap(own.seq).await?,
            None => false,
        };
        if let Some(own) = self.position
            && decisions::has_lost_records(own, head, is_in_gap)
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
            self.has_joined = false;
            self.compare_keys(database, known).await?;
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
            self.report = self.import(database).await?;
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
            self.compare_keys(database, self.position.map(|own| Position { seq: 0, ..own })).await?;
            self.has_joined = true;
        }
        Ok(())
    }

    /// Waits until the daemon has written the key changes up to `seq` to the files.
    async fn await_daemon(&self, seq: i64) {
        let (file, asked) = (PositionFile::new(&self.config.cachedir), Instant::now());
        while file.read().is_none_or(|position| position.seq < seq) && asked.elapsed() < FOLLOWING_TIME {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    async fn compare_keys(&mut self, database: &Database, known: Option<Position>) -> Result<(), DatabaseError> {
        let (mut comparison, mut secrets, mut outcome) = (KeyComparison::default(), None, Ok(()));
        self.keys.forget();
        KeyStore::new(&self.config.pki_dir).make_directories()?;
        database
            .keys(|stored| match (stored.record.kind, stored.record.key.as_deref().map(MinionId::new)) {
                (Kind::Key(status), Some(Ok(id))) if outcome.is_ok() => {
                    let was_followed = known.is_some_and(|own| stored.seq <= own.seq);
                    outcome = self.keys.count(&mut comparison, status, id, stored.record.body.as_deref(), was_followed);
                }
                (Kind::Secrets, _) => secrets = Some(stored),
                _ => {}
            })
            .await?;
        outcome.and_then(|()| self.keys.finish(comparison, known.is_some()))?;
        let secrets =
            secrets.ok_or(DatabaseError::Incompatible("it has no publish key that this master has sealed".into()))?;
        self.client.status_mut().secrets_seq = secrets.seq;
        if let Some(follower) = &mut self.follower {
            follower.take(&secrets, false);
        }
        Ok(())
    }

    /// Adds what the disk has and the store lacks. A minion that has or had a key in the store stays as it is there.
    async fn import(&mut self, database: &Database) -> Result<String, DatabaseError> {
        let mut has_key = HashSet::default();
        database.keys(|stored| has_key.extend(stored.record.key)).await?;
        let mut batcher = Batcher { database, batch: Vec::new(), bytes: 0, counts: BTreeMap::new() };
        let (keys, mut ids) = (KeyStore::new(&self.config.pki_dir), HashSet::default());
        for status in Status::ALL {
            for id in keys.list(status)? {
                if !has_key.contains(id.as_str()) {
                    let record = |pem| Record { replaces: false, ..Record::named(Kind::Key(status), id.as_str(), pem) };
                    batcher.add(keys.read(status, &id).map(record)).await?;
                }
                ids.insert(id);
            }
        }
        let of_minions = ids.iter().flat_map(|id| FileCopy::OF_MINION.map(|kind| (kind, id.to_string())));
        for (kind, key) in of_minions.chain(self.files.tokens.names()?.into_iter().map(|name| (Kind::Token, name))) {
            let replaces = kind != Kind::Token && !has_key.contains(&key);
            batcher.add(self.files.read(kind, &key).map(|record| Record { replaces, ..record })).await?;
        }
        for (jid, job) in self.files.past_jobs()? {
            match FileCopy::records_of(jid, job) {
                Ok(records) => {
                    for record in records {
                        batcher.add(record).await?;
                    }
                }
                Err(error) => batcher.add(Err(error)).await?,
            }
        }
        send(database, &batcher.batch).await?;
        let counts: Vec<_> = batcher.counts.iter().map(|(kind, count)| format!("{kind} {count}")).collect();
        let kept = ids.iter().filter(|id| has_key.contains(id.as_str())).count();
        let kept = if kept > 0 {
            format!(" The store has, or has deleted, keys of {kept} of these minions; that stays as it is.")
        } else {
            String::new()
        };
        Ok(format!("Imported {}.{kept}", if counts.is_empty() { "nothing".into() } else { counts.join(", ") }))
    }
}

impl Batcher<'_> {
    async fn add(&mut self, record: Result<Record, Error>) -> Result<(), DatabaseError> {
        let record = match record {
            Err(error) if error.is_of_content() => {
                warn!("Not imported: {error}");
                return Ok(());
            }
            record => record?,
        };
        if record.body.is_some() {
            *self.counts.entry(record.kind.name()).or_default() += 1;
            self.bytes += record.bytes();
            self.batch.push(record);
        }
        if self.bytes >= BATCH_BYTES {
            send(self.database, &std::mem::take(&mut self.batch)).await?;
            self.bytes = 0;
        }
        Ok(())
    }
}
