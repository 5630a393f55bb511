//! What one node does about the records of the others, and how commands reach the store.

pub mod copies;
pub mod fetches;

use std::sync::Arc;

use tracing::error;

use crate::config::Config;
use crate::keys;
use crate::master::Master;
use crate::model::pack::Map;
use crate::model::{Fields, MinionId, Packed};
use crate::remotes::status::RemoteLine;
use crate::store::jobs::JobCache;
use crate::store::keys::Status;
use crate::store::minion_data::{Layout, MinionData};
use crate::store::shared::{self, Follower, Kind, Secrets, Stored};
pub use crate::store::shared::{Node, Role};
use crate::util::live::Live;
use crate::wire::event::Event;

struct Member {
    live: Arc<Live<Master>>,
    fetcher: fetches::Fetcher,
}

/// For the daemon, before it listens. Does nothing if the store is the disk.
pub fn join(live: &Arc<Live<Master>>) -> Result<(), String> {
    let master = live.get();
    if master.config.store.is_none() {
        return Ok(());
    }
    let member = Member { live: live.clone(), fetcher: fetches::Fetcher::start(live.clone())? };
    let stores = (master.pillar.minion_data.clone(), master.jobs.cache.clone());
    shared::start(&master.config, master.fleet.master(), Role::Node, stores, Some(Box::new(member))).map(drop)
}

/// For a command. Gives what an import has to say.
pub fn visit(config: &Arc<Config>, role: Role, layout: Layout) -> Result<String, String> {
    let master = keys::existing_master_key(config).map_err(|error| error.to_string())?;
    let master = master.ok_or_else(|| {
        format!("{} has no master key; copy it from a node, or start the daemon", config.pki_dir.display())
    })?;
    let stores =
        (MinionData::new(&config.cachedir, layout).into(), JobCache::new(&config.cachedir, config.hash_type).into());
    shared::start(config, &master, role, stores, None)
}

/// The store's nodes, if this one could join them.
pub fn nodes(config: &Config) -> Result<Vec<Node>, String> {
    shared::look(config, keys::existing_master_key(config).ok().flatten().as_ref())
}

/// The connections to the publish ports of all nodes that are up.
pub fn subscribers(master: &Master) -> usize {
    let Some(link) = shared::link() else { return master.presence.subscribers() };
    let count = |node: &Node| usize::try_from(Packed::parse(&node.facts).ok()?.get("subscribers")?.int()?).ok();
    link.standing().nodes.iter().filter(|node| node.is_up).filter_map(count).sum()
}

impl Member {
    fn act_on(&self, stored: &Stored, is_news: bool) -> Result<(), Box<dyn std::error::Error>> {
        let (master, record) = (self.live.get(), &stored.record);
        let (key, body) = (record.key.as_deref().unwrap_or_default(), record.body.as_deref());
        let fields = || Fields::parse(body.unwrap_or_default());
        match record.kind {
            Kind::Secrets => master.fleet.adopt(&body.and_then(Secrets::read).ok_or("it is malformed")?, is_news)?,
            // Or an idle node would take the records that follow for those of a stranger, and remove them everywhere.
            Kind::Key(Status::Accepted) => master.fleet.refresh()?,
            Kind::Token => master.access.adopt_token(key, body),
            Kind::PillarErrors => master.pillar.healer.adopt(MinionId::new(key)?, body.is_some()),
            _ if !is_news => {}
            Kind::Publication => master.jobs.deliver(&fields()?, stored)?,
            Kind::Return => master.jobs.adopt_return(key, &record.part, &fields()?),
            Kind::Event => master.events.show(&Arc::new(body.and_then(Event::from_body).ok_or("it is malformed")?)),
            Kind::Fetch => self.fetcher.take(&fields()?),
            Kind::Fetched => fetches::note_answer(&fields()?),
            _ => {}
        }
        Ok(())
    }
}

impl Follower for Member {
    fn take(&mut self, stored: &Stored, is_news: bool) {
        if let Err(problem) = self.act_on(stored, is_news) {
            error!("The store's {} did not take effect on this node: {problem}", stored.record.kind.name());
        }
    }

    fn facts(&mut self) -> Vec<u8> {
        let master = self.live.get();
        let remotes = RemoteLine::all(&master.config, &master.mirrors).into_iter().map(|remote| {
            let map = Map::new().with("role", remote.role).with("url", remote.url).with("ref", remote.reference);
            map.with("commit", remote.commit).with("error", remote.error)
        });
        let facts = Map::new().with("version", env!("CARGO_PKG_VERSION"));
        let facts = facts.with("subscribers", master.presence.subscribers() as u64);
        facts.with("remotes", &remotes.collect::<Vec<_>>()[..]).finish()
    }

    fn config(&self) -> Arc<Config> {
        self.live.get().config.clone()
    }
}
