//! Jobs and returns among several nodes. A publication goes through the store, which gives it its serial.

use tokio::sync::oneshot;

use super::Jobs;
use super::publish::Error;
use crate::keys;
use crate::model::pack::{Map, Pack};
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::store::replication::{ClusterClient, ClusterError, Condition, Kind, Record, Stored};

/// Tells whether a return has reached the store or its spool.
pub type Pending = oneshot::Receiver<Result<(), ClusterError>>;

impl Jobs {
    /// Commits only while no key has gone since the publish key was made. It is never tried again after a fault.
    pub(super) fn send_through(
        &self,
        client: &ClusterClient,
        job: Map,
        only_to: Option<&[MinionId]>,
    ) -> Result<(), Error> {
        let record = Record::unnamed(Kind::Publication, Map::new().with("job", job).with("only_to", only_to).finish());
        loop {
            let key_epoch = self.fleet.settle_publish_key(client)?;
            let condition = Condition { key_epoch: Some(key_epoch), ..Condition::default() };
            match client.commit(vec![record.clone()], condition) {
                Ok(()) => return Ok(()),
                Err(ClusterError::Conflict) => {}
                Err(error) => return Err(keys::Error::Cluster(error).into()),
            }
        }
    }

    /// Sends the store's publication to this node's minions.
    pub fn deliver(&self, publication: &Fields<'_>, stored: &Stored) -> Result<(), String> {
        let job =
            Fields::parse(publication.get("job").unwrap_or(Packed::NIL).raw()).map_err(|error| error.to_string())?;
        let only_to = publication
            .get("only_to")
            .map(|ids| Vec::from_iter(ids.items().filter_map(|id| MinionId::new(id.str()?).ok())));
        self.send(Map::copy_of(&job, &[]), only_to.as_deref(), Some(stored)).map_err(|error| error.to_string())
    }

    pub(super) fn share_job(
        &self,
        jid: &Jid,
        load: &[u8],
        minions: &[MinionId],
        keeps_returns: bool,
        is_guessed: bool,
    ) {
        if let Some(client) = self.replication.client() {
            client.post(Record::job(jid.as_str(), load, Some(minions), keeps_returns, is_guessed), None);
        }
    }

    /// The event waits for the store, so that whoever hears of the return finds it on any node.
    pub(super) fn share_return(&self, client: &ClusterClient, jid: &str, id: &MinionId, whole: Map) -> Pending {
        let record = Record::job_return(jid, id.as_str(), whole.packed());
        let (sender, pending) = oneshot::channel();
        let events = self.events.clone();
        let tag = format!("salt/job/{jid}/ret/{id}");
        let done = move |outcome| {
            events.fire_here(&tag, whole);
            _ = sender.send(outcome);
        };
        client.post(record, Some(Box::new(done)));
        pending
    }

    /// Announces a return that another node took. The job cache has it by now.
    pub fn adopt_return(&self, jid: &str, minion: &str, load: &Fields<'_>) {
        // A runner's result is stored as a return, and has events of its own.
        if load.str("cmd") == Some("_return") {
            if let Ok(id) = MinionId::new(minion) {
                self.activity.note_return(&id, jid, load);
            }
            self.events.show_new(&format!("salt/job/{jid}/ret/{minion}"), || Map::copy_of(load, &[]));
        }
    }
}
