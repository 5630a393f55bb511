//! The job cache among several nodes.

use tokio::sync::oneshot;

use super::{Jobs, commits};
use crate::history::Origin;
use crate::model::pack::Map;
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::store::replication::{ClusterClient, ClusterError, Record};

/// Tells whether a return has reached the store or its spool.
pub type Pending = oneshot::Receiver<Result<(), ClusterError>>;

impl Jobs {
    /// For a job that was not published.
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
        let record = Record::job_return(jid, id.as_str(), whole.finish());
        let (sender, pending) = oneshot::channel();
        let events = self.events.clone();
        let tag = format!("salt/job/{jid}/ret/{id}");
        let done = move |record: &Record, outcome| {
            if let Ok(whole) = Fields::parse(record.body.as_deref().unwrap_or_default()) {
                events.fire_here(&tag, Map::copy_of(&whole, &[commits::FIELD]));
            }
            _ = sender.send(outcome);
        };
        client.post(record, Some(Box::new(done)));
        pending
    }

    /// For a return that another node took. The job cache has it by now. It is announced only if it `is_new`.
    pub fn adopt_return(&self, jid: &str, minion: &str, load: &Fields<'_>, is_new: bool) {
        // A runner's result is stored as a return, and has events of its own.
        let is_of_minion = load.str("cmd") == Some("_return");
        if let (Ok(id), Ok(jid)) = (MinionId::new(minion), Jid::new(jid)) {
            if let Some(run) = self.state_run(&id, &jid, load, Some(load.get(commits::FIELD).unwrap_or(Packed::NIL))) {
                self.note_state_run(run, Origin::Stored);
            }
            self.watch.note(jid.as_str(), &id, load);
        }
        if is_of_minion && is_new {
            self.events.show_new(&format!("salt/job/{jid}/ret/{minion}"), || Map::copy_of(load, &[commits::FIELD]));
        }
    }
}
