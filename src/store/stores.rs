//! The stores that a cluster replicates, built once for a process and passed to whatever changes them.

use std::sync::Arc;

use super::jobs::JobCache;
use super::keys::KeyStore;
use super::minion_data::{Layout, MinionData};
use super::pillar_errors::PillarErrors;
use super::replication::Replication;
use super::rulings::RulingStore;
use super::tokens::TokenFiles;
use super::work::WorkStore;
use crate::config::Config;

/// Handles on the master's files. A change made through them reaches the other nodes, if there are any.
#[derive(Clone)]
pub struct Stores {
    pub keys: KeyStore,
    pub minion_data: Arc<MinionData>,
    pub pillar_errors: PillarErrors,
    pub tokens: TokenFiles,
    pub rulings: RulingStore,
    pub work: WorkStore,
    /// Only writes files. `Jobs` sends jobs and returns to the cluster itself, because it waits for the outcome.
    pub jobs: Arc<JobCache>,
    pub replication: Replication,
}

impl Stores {
    /// Minion data is written in `layout`, and read in either.
    pub fn new(config: &Config, layout: Layout, replication: Replication) -> Self {
        let local = Stores {
            keys: KeyStore::new(&config.pki_dir),
            minion_data: Arc::new(MinionData::new(&config.cachedir, layout)),
            pillar_errors: PillarErrors::new(&config.cachedir),
            tokens: TokenFiles::ours(&config.cachedir),
            rulings: RulingStore::new(&config.cachedir),
            work: WorkStore::new(&config.cachedir),
            jobs: Arc::new(JobCache::new(&config.cachedir, config.hash_type)),
            replication: Replication::Local,
        };
        local.with_replication(replication)
    }

    /// For a command that only reads, or that works on a master without a cluster.
    pub fn local(config: &Config) -> Self {
        Stores::new(config, Layout::PerMinion, Replication::Local)
    }

    /// The same files, for the cluster's threads: what they write came from the cluster, and must not be sent back.
    pub fn unreplicated(&self) -> Self {
        self.clone().with_replication(Replication::Local)
    }

    fn with_replication(mut self, replication: Replication) -> Self {
        self.keys.replication = replication.clone();
        Arc::make_mut(&mut self.minion_data).replication = replication.clone();
        self.pillar_errors.replication = replication.clone();
        self.tokens.replication = replication.clone();
        self.rulings.replication = replication.clone();
        self.work.replication = replication.clone();
        self.replication = replication;
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config;
    use crate::model::MinionId;
    use crate::store::replication::{Kind, Stream};

    #[test]
    fn a_change_is_queued_unless_it_came_from_the_cluster() {
        let folder = tempfile::tempdir().unwrap();
        let text = "root_dir: @ROOT@\nsaltern: {store: 'postgresql://salt@127.0.0.1/salt'}";
        let config = config::tests::load(folder.path(), &[("master", text)]).unwrap();
        let stores = Stores::new(&config, Layout::Banks, Replication::for_daemon(&config).unwrap());
        let client = stores.replication.client().unwrap();
        let change = |stores: &Stores, name: &str| {
            let id = MinionId::new(name).unwrap();
            stores.minion_data.write_mine(&id, &[0x80]).unwrap();
            stores.pillar_errors.write_packed(&id, &[0x80]).unwrap();
            stores.tokens.write(name, &[0x80]).unwrap();
        };
        change(&stores.unreplicated(), "theirs");
        change(&stores, "ours");
        let expected = [Kind::Token, Kind::Mine, Kind::PillarErrors].map(|kind| (kind, "ours".to_owned()));
        let changes = Stream::ALL.map(|stream| std::iter::from_fn(move || client.queue(stream).take_change()));
        assert_eq!(Vec::from_iter(changes.into_iter().flatten()), expected);
    }
}
