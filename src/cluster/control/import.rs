//! Adding this machine's keys, minion data, tokens, pins and jobs to the database.

use std::collections::BTreeMap;

use foldhash::HashSet;
use tracing::warn;

use crate::cluster::database::{Database, DatabaseError};
use crate::cluster::file_copy::FileCopy;
use crate::cluster::sender::Sender;
use crate::cluster::threads::Setup;
use crate::store::Error;
use crate::store::keys::{KeyStore, Status};
use crate::store::replication::{BATCH_BYTES, Kind, Record};

/// Sends records a batch at a time, and counts them by kind.
struct Batcher<'d> {
    database: &'d Database,
    sender: &'d mut Sender,
    batch: Vec<Record>,
    bytes: usize,
    counts: BTreeMap<&'static str, usize>,
}

/// Adds what the disk has and the store lacks, and says what that was. A minion that has or had a key in the store
/// stays as it is there.
pub async fn import(database: &Database, sender: &mut Sender, setup: &Setup) -> Result<String, DatabaseError> {
    let keys = KeyStore::new(&setup.config.pki_dir);
    let files = &setup.files;
    let mut has_key = HashSet::default();
    database.keys(|stored| has_key.extend(stored.record.key)).await?;
    let mut batcher = Batcher { database, sender, batch: Vec::new(), bytes: 0, counts: BTreeMap::new() };
    let mut ids = HashSet::default();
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
    let tokens = files.tokens.names()?.into_iter().map(|name| (Kind::Token, name));
    let rulings = files.rulings.names()?.into_iter().map(|name| (Kind::Ruling, name));
    let work = files.work.ids()?.into_iter().map(|id| (Kind::Work, id.to_string()));
    for (kind, key) in of_minions.chain(tokens).chain(rulings).chain(work) {
        let replaces = FileCopy::OF_MINION.contains(&kind) && !has_key.contains(&key);
        batcher.add(files.read(kind, &key).map(|record| Record { replaces, ..record })).await?;
    }
    for (jid, job) in files.past_jobs()? {
        match FileCopy::records_of(jid, job) {
            Ok(records) => {
                for record in records {
                    batcher.add(record).await?;
                }
            }
            Err(error) => batcher.add(Err(error)).await?,
        }
    }
    batcher.sender.send(database, &batcher.batch).await?;
    let counts: Vec<_> = batcher.counts.iter().map(|(kind, count)| format!("{kind} {count}")).collect();
    let kept = ids.iter().filter(|id| has_key.contains(id.as_str())).count();
    let kept = if kept > 0 {
        format!(" The store has, or has deleted, keys of {kept} of these minions; that stays as it is.")
    } else {
        String::new()
    };
    Ok(format!("Imported {}.{kept}", if counts.is_empty() { "nothing".into() } else { counts.join(", ") }))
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
            self.sender.send(self.database, &std::mem::take(&mut self.batch)).await?;
            self.bytes = 0;
        }
        Ok(())
    }
}
