//! Publishing among several nodes. A publication goes through the store, which gives it its serial. Each node sends it to its
//! own minions, and tells the node that published it whether it has.

use std::time::{Duration, Instant};

use tracing::warn;

use super::Jobs;
use super::publish::Error;
use crate::keys;
use crate::model::pack::{Map, Verbatim};
use crate::model::{Fields, Jid, MinionId, Packed};
use crate::store::replication::{
    ClusterClient, ClusterError, Condition, Confirmation, Kind, Node, Record, Stored, shared_job,
};

/// Whoever sent an older job has stopped waiting for it, and may have sent it again.
const PUBLICATION_LIFE: Duration = Duration::from_secs(10);
/// How often a node that waits for another looks whether that is still there.
const LOOK_PERIOD: Duration = Duration::from_millis(200);
/// For so long, a node that is down may have minions that have not noticed.
const LATELY_DOWN: Duration = Duration::from_secs(600);

/// What became of a job on all nodes.
#[derive(Default)]
pub(super) struct Delivery {
    /// One sentence for each node that is up and has not sent it.
    pub failures: Vec<String>,
    pub warning: Option<String>,
}

impl Jobs {
    /// `record` is the job's own. The publication carries it too, so that no node needs to catch up on history for a job.
    pub(super) fn send_through(
        &self,
        client: &ClusterClient,
        jid: &Jid,
        record: Record,
        job: Map,
        only_to: Option<&[MinionId]>,
        awaits_nodes: bool,
    ) -> Result<Delivery, Error> {
        let request = format!("{}/{}", client.instance, self.new_jid());
        let publication = Map::new().with("job", job).with("only_to", only_to).with("request", &request);
        let publication = publication.with("record", record.body.as_deref().map(Verbatim));
        let records = [record, Record::unnamed(Kind::Publication, publication.finish())];
        client.answers.open(&request);
        let delivery = match self.commit_publication(client, &records) {
            Ok(()) if awaits_nodes => Ok(self.await_nodes(client, jid, &request)),
            Ok(()) => Ok(Delivery::default()),
            Err(error) => {
                let [record, _] = records;
                client.post(record, None);
                self.note_unsent(client, jid, &client.node_name, &format!("could not publish it: {error}"));
                Err(error)
            }
        };
        client.answers.close(&request);
        delivery
    }

    /// Sends the store's publication to this node's minions, unless it is too late for that.
    pub fn deliver(&self, client: &ClusterClient, publication: &Fields<'_>, stored: &Stored) {
        let field = |name| Fields::parse(publication.get(name).unwrap_or(Packed::NIL).raw());
        let Ok(job) = field("job") else { return };
        let Ok(jid) = Jid::new(job.str("jid").unwrap_or_default()) else { return };
        if !stored.is_own
            && let Ok(record) = field("record")
            && let Err(error) = self.cache.job(&jid).and_then(|own| shared_job::write(&own, &record))
        {
            warn!("Job {jid} is not stored: {error}");
        }
        let only_to = publication
            .get("only_to")
            .map(|ids| Vec::from_iter(ids.items().filter_map(|id| MinionId::new(id.str()?).ok())));
        let age = stored.written.elapsed();
        let problem = if age > PUBLICATION_LIFE {
            Some(format!("did not send it, since it got it {} s late", age.as_secs()))
        } else {
            let sent = self.send(Map::copy_of(&job, &[]), only_to.as_deref(), Some(stored));
            sent.err().map(|error| format!("could not send it: {error}"))
        };
        if let Some(problem) = &problem {
            self.note_unsent(client, &jid, &client.node_name, problem);
        }
        match publication.str("request") {
            Some(request) if stored.is_own => client.answers.add(request, client.instance, Vec::from_iter(problem)),
            Some(request) => client.confirm(Confirmation { request: request.into(), problem }),
            None => {}
        }
    }

    /// Commits only while no key has gone since the publish key was made. It is never tried again after a fault.
    fn commit_publication(&self, client: &ClusterClient, records: &[Record]) -> Result<(), Error> {
        loop {
            let key_epoch = self.fleet.settle_publish_key(client)?;
            let condition = Condition { key_epoch: Some(key_epoch), ..Condition::default() };
            match client.commit(records.to_vec(), condition) {
                Ok(()) => return Ok(()),
                Err(ClusterError::Conflict) => {}
                Err(error) => return Err(keys::Error::Cluster(error).into()),
            }
        }
    }

    /// Waits for this node, and for the others that are up.
    fn await_nodes(&self, client: &ClusterClient, jid: &Jid, request: &str) -> Delivery {
        // Salt's client sends a job again if the master takes 5 s to answer.
        let patience = (client.time_limit * 3 / 5).min(PUBLICATION_LIFE);
        let deadline = Instant::now() + patience;
        let others = client.status().nodes.into_iter().filter(|node| node.is_up && node.instance != client.instance);
        let awaited =
            others.map(|node| (node.instance, node.name)).chain([(client.instance, client.node_name.clone())]);
        let mut failures = Vec::new();
        for (instance, name) in awaited {
            let problem = await_confirmation(client, request, instance, deadline).map_or_else(
                || {
                    let problem = format!("did not confirm within {} s that it sent it", patience.as_secs_f32());
                    self.note_unsent(client, jid, &name, &problem);
                    Some(problem)
                },
                |mut problems| problems.pop(),
            );
            failures.extend(problem.map(|problem| format!("the node {name} {problem}")));
        }
        Delivery { failures, warning: warning_of(&client.status().nodes) }
    }

    /// Says so in the log, and in the job's record on all nodes.
    fn note_unsent(&self, client: &ClusterClient, jid: &Jid, node: &str, cause: &str) {
        warn!("Job {jid}: the node {node} {cause}");
        if let Err(error) = self.cache.job(jid).and_then(|job| shared_job::note_unsent(&job, node, cause)) {
            warn!("That is not noted in the record of job {jid}: {error}");
        }
        client.post(Record::unsent(jid.as_str(), node, cause), None);
    }
}

/// Gives the node's problems, or `None` if the time is up. One that has lost its connection has none: it counts as down.
fn await_confirmation(client: &ClusterClient, request: &str, instance: i64, deadline: Instant) -> Option<Vec<String>> {
    let is_connected = || client.status().nodes.iter().any(|node| node.instance == instance && node.is_connected);
    loop {
        let answer = client.answers.wait_for(request, instance, deadline.min(Instant::now() + LOOK_PERIOD));
        if answer.is_some() || Instant::now() >= deadline {
            return answer;
        }
        if instance != client.instance && !is_connected() {
            return Some(Vec::new());
        }
        client.ask_for_heartbeat();
    }
}

/// A node that is cut off from the database cannot be told from one that has died, and that must not fail every job.
fn warning_of(nodes: &[Node]) -> Option<String> {
    let down = nodes.iter().filter(|node| !node.is_up && node.silence < LATELY_DOWN);
    let names: Vec<_> = down.map(|node| node.name.as_str()).collect();
    let names = (!names.is_empty()).then(|| names.join(", "))?;
    Some(format!("minions that are still connected to a node that is down may not get this job: {names}"))
}
