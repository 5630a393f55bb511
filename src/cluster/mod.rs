//! Several masters on one PostgreSQL database.
//!
//! The database holds the truth, as records in one order. Each node keeps a copy on its disk in Salt's layout, and serves
//! from that. The rest of the master sees only `store::replication`, which queues what it has to say. The records fall
//! into three streams, each with a thread and a connection of its own: [`control`], and the two of [`bulk`]. Those threads do
//! all the talking to the database, and hand what other nodes did to [`member`].

mod bulk;
mod control;
pub mod copies;
mod database;
mod decisions;
mod facts;
pub mod fetches;
mod file_copy;
mod key_copy;
mod member;
mod recent;
mod sender;
mod threads;

use std::sync::Arc;

use self::database::Identity;
use self::decisions::Role;
pub use self::facts::NodeFacts;
use self::file_copy::FileCopy;
use self::member::Member;
use self::threads::{Follower, Setup};
use crate::config::Config;
use crate::keys;
use crate::master::Master;
use crate::store::minion_data::Layout;
pub use crate::store::replication::Node;
use crate::store::replication::{ClusterClient, Position, PositionFile, Purpose, Replication, Stream};
use crate::store::{Stores, lock};
use crate::util::live::Live;
use crate::wire::crypto::{MasterKey, sha256};

/// For the daemon, before it listens. Does nothing for a master without a cluster.
pub fn join(live: &Arc<Live<Master>>) -> Result<(), String> {
    let master = live.get();
    let Replication::Postgres(client) = &master.stores.replication else { return Ok(()) };
    let member = Box::new(Member::start(live.clone(), client.clone())?);
    start(&master.config, master.fleet.master(), Role::Node, &master.stores, Some(member)).map(drop)
}

/// For `master key`. A running daemon keeps the key files current; without one, they are brought up to date here.
pub fn stores_for_key_command(config: &Arc<Config>) -> Result<Stores, String> {
    if config.store.is_none() {
        return Ok(Stores::local(config));
    }
    let role = if lock::is_held(&config.cachedir) { Role::KeysBesideDaemon } else { Role::KeysAlone };
    let (stores, _) = start_command(config, role, Layout::PerMinion)?;
    Ok(stores)
}

/// Adds this machine's files to the database, and says what it added.
pub fn import(config: &Arc<Config>, layout: Layout) -> Result<String, String> {
    let (_, report) = start_command(config, Role::Import, layout)?;
    Ok(report)
}

/// Writes all that the database has to this machine's disk.
pub fn export(config: &Arc<Config>, layout: Layout) -> Result<(), String> {
    start_command(config, Role::Export, layout).map(drop)
}

/// The cluster's nodes, if this one could join them. Changes nothing.
pub fn nodes(config: &Config) -> Result<Vec<Node>, String> {
    let Some(options) = &config.store else { return Ok(Vec::new()) };
    let digest = keys::existing_master_key(config).ok().flatten().as_ref().map(digest_of);
    let nodes = runtime()?.block_on(database::list_nodes(options, digest.as_ref(), config.limits.store_seconds));
    nodes.map_err(|error| format!("cannot use the store {options}: {error}"))
}

/// The connections to the publish ports of all nodes that are up.
pub fn subscribers(master: &Master) -> usize {
    let Some(client) = master.stores.replication.client() else { return master.presence.subscribers() };
    client.status().nodes.iter().filter(|node| node.is_up).map(|node| NodeFacts::of(node).subscribers).sum()
}

/// Also gives what an import has to say.
fn start_command(config: &Arc<Config>, role: Role, layout: Layout) -> Result<(Stores, String), String> {
    let master = keys::existing_master_key(config).map_err(|error| error.to_string())?;
    let master = master.ok_or_else(|| {
        format!("{} has no master key; copy it from a node, or start the daemon", config.pki_dir.display())
    })?;
    let purpose = match role {
        Role::Node | Role::Export => Purpose::Everything,
        Role::KeysAlone | Role::Import => Purpose::Command,
        Role::KeysBesideDaemon => Purpose::CommandBesideDaemon,
    };
    let client = ClusterClient::new(config, purpose)?;
    let stores = Stores::new(config, layout, Replication::Postgres(Arc::new(client)));
    let report = start(config, &master, role, &stores, None)?;
    Ok((stores, report))
}

/// Starts the threads, and blocks until the process has caught up. The daemon does not wait for history, but it would give
/// wrong answers without the minions' data.
fn start(
    config: &Arc<Config>,
    master: &MasterKey,
    role: Role,
    stores: &Stores,
    follower: Option<Box<dyn Follower>>,
) -> Result<String, String> {
    let Replication::Postgres(client) = &stores.replication else { return Ok(String::new()) };
    // While it started, the daemon may have rewritten files, as for another release of Salt. They can be older than the
    // database's records, so they are not sent.
    for stream in Stream::ALL {
        while client.queue(stream).take_change().is_some() {}
    }
    client.take_up_marks(&config.cachedir).map_err(|error| error.to_string())?;
    let saved = PositionFile::new(&config.cachedir).read();
    if let Some(saved) = saved.filter(|_| role == Role::Node) {
        let mut status = client.status_mut();
        status.of(Stream::MinionData).position = Some(Position { seq: saved.minion_data, ..saved.control });
        status.of(Stream::History).position = Some(Position { seq: saved.history, ..saved.control });
    }
    let key = master.derive(b"saltern store").map_err(|error| error.to_string())?;
    let setup = Arc::new(Setup {
        config: config.clone(),
        client: client.clone(),
        identity: Identity { instance: client.instance, master: digest_of(master), key },
        files: FileCopy::new(config.clone(), stores),
        follower,
    });
    let report = control::start(setup.clone(), role, saved)?;
    if client.purpose == Purpose::Everything {
        bulk::start(setup.clone(), Stream::MinionData)?;
        bulk::start(setup, Stream::History)?;
        let awaited: &[Stream] = if role == Role::Node { &[Stream::MinionData] } else { &Stream::ALL };
        if let Err(error) = client.catch_up_on(awaited)
            && (role == Role::Export || saved.is_none())
        {
            return Err(error.to_string());
        }
    }
    Ok(report)
}

/// The database keeps this, and refuses nodes that have another master key.
fn digest_of(master: &MasterKey) -> [u8; 32] {
    sha256(master.public_pem().as_bytes())
}

fn runtime() -> Result<tokio::runtime::Runtime, String> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|error| format!("cannot start a runtime: {error}"))
}
