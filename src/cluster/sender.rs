//! What one stream has for the store, and where that goes while the store is away.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::Instant;

use tracing::{error, warn};

use super::database::{Database, DatabaseError, Identity};
use super::file_copy::FileCopy;
use super::recent::Recent;
use super::threads::RETRY_PERIOD;
use crate::config::Config;
use crate::store::disk::Survives;
use crate::store::replication::{
    BATCH_BYTES, BATCH_RECORDS, ClusterClient, ClusterError, Condition, Entry, Kind, Queue, Record, Stream,
};
use crate::util::metrics::STORE_RECORDS;

/// The sending half of a stream's thread.
pub struct Sender {
    client: Arc<ClusterClient>,
    stream: Stream,
    files: FileCopy,
    /// The names of what it has sent and could read from the files again.
    recent: Recent<(Kind, String)>,
    last_fault: String,
}

impl Sender {
    pub fn new(client: Arc<ClusterClient>, stream: Stream, files: FileCopy) -> Self {
        Sender { client, stream, files, recent: Recent::new(), last_fault: String::new() }
    }

    pub fn queue(&self) -> &Queue {
        self.client.queue(self.stream)
    }

    pub async fn connect(&mut self, config: &Config, identity: &Identity) -> Result<Database, DatabaseError> {
        let options = config.store.as_ref().expect("a client is made only with these options");
        self.while_disconnected(Database::connect(options, identity, self.client.clone(), self.stream)).await
    }

    /// Comes first on each connection. Queues what the database has lost.
    pub async fn resume(&mut self, database: &Database) -> Result<(), DatabaseError> {
        database.leave_gap().await?;
        if let Some(last) = self.recent.last_seq()
            && let Some(survived) = database.lost_after(last).await?
        {
            let count = self.recent.after(survived).count();
            warn!("The store has lost {count} records that this node had lately written, so they are sent again");
            for (kind, key) in self.recent.after(survived) {
                self.client.note_change(*kind, key);
            }
            self.recent.forget_after(survived);
        }
        Ok(())
    }

    /// Adds all of the records or none, and says whether the condition held.
    pub async fn commit(
        &mut self,
        database: &Database,
        records: &[Record],
        condition: &Condition,
    ) -> Result<bool, DatabaseError> {
        let Some(seq) = database.append(records, condition).await? else { return Ok(false) };
        STORE_RECORDS.of(&["sent"]).inc_by(records.len() as u64);
        for name in records.iter().filter_map(FileCopy::name_of) {
            self.recent.add(seq, name);
        }
        Ok(true)
    }

    /// Those that the database rejects are set aside.
    pub async fn send(&mut self, database: &Database, records: &[Record]) -> Result<(), DatabaseError> {
        // The last is sent next. A batch that is rejected is halved until the cause is found.
        let mut batches: Vec<_> = records.chunks(BATCH_RECORDS).rev().collect();
        while let Some(batch) = batches.pop() {
            match (self.commit(database, batch, &Condition::default()).await, batch) {
                (Ok(_), _) => {}
                (Err(error @ DatabaseError::Rejected(_)), [record]) => {
                    self.client.rejects.add(record, &error.to_string())
                }
                (Err(DatabaseError::Rejected(_)), _) => {
                    let (earlier, later) = batch.split_at(batch.len() / 2);
                    batches.extend([later, earlier]);
                }
                (Err(error), _) => return Err(error),
            }
        }
        Ok(())
    }

    /// Sends the records at the front. After an error they are still there.
    pub async fn send_front(
        &mut self,
        database: &Database,
        entries: &mut VecDeque<Entry>,
    ) -> Result<(), DatabaseError> {
        let mut records = Vec::new();
        let mut receipts = Vec::new();
        while let Some(Entry::Record(record, receipt)) =
            entries.pop_front_if(|entry| matches!(entry, Entry::Record(..)))
        {
            records.push(record);
            receipts.push(receipt);
        }
        if let Err(error) = self.send(database, &records).await {
            for (record, receipt) in records.into_iter().zip(receipts).rev() {
                entries.push_front(Entry::Record(record, receipt));
            }
            return Err(error);
        }
        for (record, receipt) in records.iter().zip(receipts) {
            if let Some(receipt) = receipt {
                receipt(record, Ok(()));
            }
        }
        Ok(())
    }

    /// One batch of them. It also lets go of what is no longer needed, so it is for every round.
    pub async fn send_changed_files(&mut self, database: &Database) -> Result<(), DatabaseError> {
        let mut names = Vec::new();
        let mut records = Vec::new();
        let mut bytes = 0;
        while bytes < BATCH_BYTES
            && names.len() < BATCH_RECORDS
            && let Some((kind, key)) = self.queue().take_change()
        {
            match self.files.read(kind, &key) {
                Ok(record) => {
                    bytes += record.bytes();
                    records.push(record);
                }
                Err(error) => warn!("The other nodes do not get a changed file: {error}"),
            }
            names.push((kind, key));
        }
        if let Err(error) = self.send(database, &records).await {
            names.iter().for_each(|(kind, key)| self.client.note_change(*kind, key));
            return Err(error);
        }
        names.iter().for_each(|(kind, key)| self.client.note_sent(*kind, key));
        self.recent.forget_old();
        Ok(())
    }

    /// Those that had changed by `time`.
    pub fn has_sent_files(&self, time: Instant) -> bool {
        self.queue().oldest_change().is_none_or(|oldest| oldest > time)
    }

    /// One batch of it.
    pub async fn send_spool(&mut self, database: &Database) -> Result<(), DatabaseError> {
        let client = self.client.clone();
        let Some(spool) = &client.spool else { return Ok(()) };
        let portion = spool.oldest(&client.rejects);
        self.send(database, &portion.records).await?;
        spool.remove(&portion);
        if portion.records.is_empty() && !spool.is_empty() {
            // Its oldest file cannot be read just now.
            tokio::time::sleep(RETRY_PERIOD / 10).await;
        }
        Ok(())
    }

    /// Awaits `work`, and meanwhile spools or fails every request, so that nobody waits for a database that is unavailable.
    pub async fn while_disconnected<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            self.spool_or_fail(self.queue().take_batch());
            if self.queue().has_entries() {
                self.queue().has_work.notify_one();
            }
            tokio::select! {
                biased;
                outcome = &mut work => return outcome,
                () = self.queue().has_work.notified() => tokio::task::yield_now().await,
            }
        }
    }

    /// While the database is unavailable: spools jobs and returns, drops other records, and fails all that wait for an answer.
    pub fn spool_or_fail(&mut self, entries: VecDeque<Entry>) {
        let mut records = Vec::new();
        let mut receipts = Vec::new();
        let mut others = Vec::new();
        for entry in entries {
            match entry {
                Entry::Record(record, receipt) if record.kind.is_history() => {
                    records.push(record);
                    receipts.push(receipt);
                }
                other => others.push(other),
            }
        }
        if !records.is_empty() {
            let spooled = self.client.add_to_spool(&records, Survives::PowerLoss);
            for (record, receipt) in records.iter().zip(receipts) {
                match (receipt, &spooled) {
                    (Some(receipt), _) => receipt(record, spooled.clone()),
                    (None, Err(error)) => warn!("The other nodes do not get the {record}: {error}"),
                    (None, Ok(())) => {}
                }
            }
        }
        // These come last, since a daemon that is stopping ends once its flush has an answer.
        for entry in others {
            entry.fail(self.outage());
        }
    }

    /// The answer to a request while this stream is disconnected.
    pub fn outage(&self) -> ClusterError {
        ClusterError::Unavailable(self.client.status_mut().of(self.stream).outage.clone().unwrap_or_default())
    }

    /// Logs a fault when it first appears.
    pub fn note_fault(&mut self, fault: &dyn std::fmt::Display) {
        let fault = fault.to_string();
        if fault != self.last_fault {
            error!("{fault}");
            self.last_fault = fault;
        }
    }

    pub fn forget_fault(&mut self) {
        self.last_fault.clear();
    }
}
