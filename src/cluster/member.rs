//! What the daemon does about the cluster's records, once they are in the files.

use std::sync::Arc;

use tracing::error;

use super::facts::NodeFacts;
use super::fetches::{FetchAnswer, Fetcher};
use super::threads::Follower;
use crate::config::Config;
use crate::master::Master;
use crate::model::{Fields, MinionId, budget};
use crate::store::keys::Status;
use crate::store::replication::{ClusterClient, Kind, Secrets, Stored};
use crate::util::live::Live;
use crate::wire::event::Event;

/// The daemon, as the threads of the streams see it.
pub struct Member {
    live: Arc<Live<Master>>,
    client: Arc<ClusterClient>,
    fetcher: Fetcher,
}

impl Member {
    pub fn start(live: Arc<Live<Master>>, client: Arc<ClusterClient>) -> Result<Self, String> {
        let fetcher = Fetcher::start(live.clone(), client.clone())?;
        Ok(Member { live, client, fetcher })
    }

    fn act_on(&self, stored: &Stored, is_live: bool) -> Result<(), Box<dyn std::error::Error>> {
        let master = self.live.get();
        let record = &stored.record;
        let key = record.key.as_deref().unwrap_or_default();
        let body = record.body.as_deref();
        let fields = || Fields::parse(body.unwrap_or_default());
        match record.kind {
            Kind::Secrets => master.fleet.adopt(&body.and_then(Secrets::read).ok_or("it is malformed")?, is_live)?,
            // The index must have the minion before its other records arrive. The healer removes the pillar errors of
            // minions that are not in the index, and that removal would reach every node.
            Kind::Key(Status::Accepted) => master.fleet.refresh()?,
            Kind::Token => master.access.adopt_token(key, body),
            Kind::Ruling => master.mirrors.follow_rulings(),
            Kind::PillarErrors => master.pillar.healer.adopt(MinionId::new(key)?, body.is_some()),
            Kind::Return => master.jobs.adopt_return(key, &record.part, &fields()?, is_live),
            _ if !is_live => {}
            Kind::Publication => master.jobs.deliver(&self.client, &fields()?, stored),
            Kind::Event | Kind::Announcement => {
                master.events.show(&Arc::new(body.and_then(Event::from_body).ok_or("it is malformed")?))
            }
            Kind::Fetch => self.fetcher.take(rmp_serde::from_slice(body.unwrap_or_default())?),
            Kind::Fetched => {
                let answer: FetchAnswer = rmp_serde::from_slice(body.unwrap_or_default())?;
                self.client.answers.add(&answer.id, answer.node, answer.problems);
            }
            _ => {}
        }
        Ok(())
    }
}

impl Follower for Member {
    fn take(&self, stored: &Stored, is_live: bool) {
        let outcome = budget::catch(|| self.act_on(stored, is_live));
        if let Err(problem) = outcome.unwrap_or_else(|fault| Err(fault.to_string().into())) {
            error!("The store's {} did not take effect on this node: {problem}", stored.record.kind.name());
        }
    }

    fn facts(&self) -> NodeFacts {
        NodeFacts::own(&self.live.get(), &self.client)
    }

    fn config(&self) -> Arc<Config> {
        self.live.get().config.clone()
    }
}
