//! What comes before the first round on a connection: filling a new store, and comparing all keys.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use tracing::{error, info, warn};

use super::sending::{BATCH_BYTES, send};
use super::{Carrier, Role};
use crate::model::MinionId;
use crate::store::Error;
use crate::store::keys::{KeyStore, Status};
use crate::store::shared::database::{Database, Trouble};
use crate::store::shared::file_copy::FileCopy;
use crate::store::shared::key_copy::Census;
use crate::store::shared::position::{Position, PositionFile};
use crate::store::shared::{Condition, FOLLOWING_TIME, Kind, Record, Secrets};
use crate::wire::crypto::SharedKey;

/// Sends records a batch at a time, and counts them by kind.
struct Shipment<'d> {
    database: &'d Database,
    batch: Vec<Record>,
    bytes: usize,
    counts: BTreeMap<&'static str, usize>,
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Trouble::Away(error.to_string())
    }
}

impl Carrier {
    pub(super) async fn join(&mut self, database: &Database) -> Result<(), Trouble> {
        let role = self.link.role;
        if role != Role::Export {
            database.leave_gap().await?;
        }
        let mut head = database.head().await?;
        let is_new = !database.has_secrets().await?;
        if is_new && role == Role::Export {
            return Err(Trouble::Unfit("it is empty".into()));
        }
        // A node without keys may have come first, which must not cost the fleet its keys.
        let is_newcomer =
            matches!(role, Role::Node | Role::Keys) && self.position.is_none_or(|own| own.epoch != head.epoch);
        if is_new || role == Role::Import || is_newcomer && database.last_key_change().await? == 0 {
            self.report = self.import(database).await?;
            if role != Role::Import {
                info!("The store was empty. {}", self.report);
            }
        }
        // Of several nodes that start at once, one makes them.
        while is_new && !database.has_secrets().await? {
            let secrets =
                SharedKey::random().and_then(Secrets::fresh).map_err(|error| Trouble::Away(error.to_string()))?;
            database
                .append(&[secrets.record()], &Condition { guard: Some(head.guard), ..Condition::default() })
                .await?;
            head = database.head().await?;
        }
        if let Some(own) = self.position.filter(|own| own.epoch == head.epoch)
            && (own.seq > head.seq || database.is_in_gap(own.seq).await?)
        {
            warn!("The store has lost records that this node had seen, so all nodes take over what it has now");
            database.start_epoch(own.epoch, own.seq).await?;
            head = database.head().await?;
        }
        if role == Role::Guest {
            self.await_daemon(database.last_key_change().await?).await;
        }
        let known = self.position.filter(|own| own.epoch == head.epoch);
        if matches!(role, Role::Guest | Role::Import) || known.is_some() && self.has_joined {
            return Ok(());
        }
        self.has_joined = false;
        self.compare_keys(database, known).await?;
        let seq = match role {
            // Only what the command itself does is left to follow.
            Role::Keys => head.seq,
            Role::Export => 0,
            _ => known.map_or(0, |own| own.seq),
        };
        (self.position, self.has_joined) = (Some(Position { epoch: head.epoch, seq }), true);
        Ok(())
    }

    /// A folder that has gone says nothing about its keys, and one made anew would look as if they were deleted.
    pub(super) async fn restore_key_folders(&mut self, database: &Database) -> Result<(), Trouble> {
        if let Some(folder) = self.keys.missing_folder() {
            error!("{} is gone. That deletes no key, so it is written again; use `master key`", folder.display());
            self.has_joined = false;
            self.compare_keys(database, self.position.map(|own| Position { seq: 0, ..own })).await?;
            self.has_joined = true;
        }
        Ok(())
    }

    /// Until the daemon's key files have what the store has.
    async fn await_daemon(&self, seq: i64) {
        let (file, asked) = (PositionFile::new(&self.config.cachedir), Instant::now());
        while file.read().is_none_or(|position| position.seq < seq) && asked.elapsed() < FOLLOWING_TIME {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    async fn compare_keys(&mut self, database: &Database, known: Option<Position>) -> Result<(), Trouble> {
        let (mut census, mut secrets, mut outcome) = (Census::default(), None, Ok(()));
        self.keys.forget();
        KeyStore::new(&self.config.pki_dir).make_directories()?;
        database
            .keys(|stored| match (stored.record.kind, stored.record.key.as_deref().map(MinionId::new)) {
                (Kind::Key(status), Some(Ok(id))) if outcome.is_ok() => {
                    let was_followed = known.is_some_and(|own| stored.seq <= own.seq);
                    outcome = self.keys.count(&mut census, status, id, stored.record.body.as_deref(), was_followed);
                }
                (Kind::Secrets, _) => secrets = Some(stored),
                _ => {}
            })
            .await?;
        outcome.and_then(|()| self.keys.finish(census, known.is_some()))?;
        let secrets = secrets.ok_or(Trouble::Unfit("it has no publish key that this master has sealed".into()))?;
        self.link.standing.lock().secrets_seq = secrets.seq;
        self.follower.iter_mut().for_each(|follower| follower.take(&secrets, false));
        Ok(())
    }

    /// Adds what the disk has and the store lacks. A minion that has or had a key in the store stays as it is there.
    async fn import(&mut self, database: &Database) -> Result<String, Trouble> {
        let mut has_key = HashSet::default();
        database.keys(|stored| has_key.extend(stored.record.key)).await?;
        let mut shipment = Shipment { database, batch: Vec::new(), bytes: 0, counts: BTreeMap::new() };
        let (keys, mut ids) = (KeyStore::new(&self.config.pki_dir), HashSet::default());
        for status in Status::ALL {
            for id in keys.list(status)? {
                if !has_key.contains(id.as_str()) {
                    let record = |pem| Record { replaces: false, ..Record::named(Kind::Key(status), id.as_str(), pem) };
                    shipment.add(keys.read(status, &id).map(record)).await?;
                }
                ids.insert(id);
            }
        }
        let of_minions = ids.iter().flat_map(|id| FileCopy::OF_MINION.map(|kind| (kind, id.to_string())));
        for (kind, key) in of_minions.chain(self.files.tokens.names()?.into_iter().map(|name| (Kind::Token, name))) {
            let replaces = kind != Kind::Token && !has_key.contains(&key);
            shipment.add(self.files.read(kind, &key).map(|record| Record { replaces, ..record })).await?;
        }
        for (jid, job) in self.files.past_jobs()? {
            match FileCopy::records_of(jid, job) {
                Ok(records) => {
                    for record in records {
                        shipment.add(record).await?;
                    }
                }
                Err(error) => shipment.add(Err(error)).await?,
            }
        }
        send(database, &shipment.batch).await?;
        let counts: Vec<_> = shipment.counts.iter().map(|(kind, count)| format!("{kind} {count}")).collect();
        let kept = ids.iter().filter(|id| has_key.contains(id.as_str())).count();
        let kept = if kept > 0 {
            format!(" The store has, or has deleted, keys of {kept} of these minions; that stays as it is.")
        } else {
            String::new()
        };
        Ok(format!("Imported {}.{kept}", if counts.is_empty() { "nothing".into() } else { counts.join(", ") }))
    }
}

impl Shipment<'_> {
    async fn add(&mut self, record: Result<Record, Error>) -> Result<(), Trouble> {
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
