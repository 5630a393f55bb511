//! A fetch that an operator or a webhook asks for runs on every node, and ends when all that are up have done it.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::NodeFacts;
use crate::config::git::Remote;
use crate::master::Master;
use crate::model::budget::STACK_BYTES;
use crate::model::pack::encode;
use crate::model::text::hex;
use crate::remotes::pins::describe_hold;
use crate::store::replication::{ClusterClient, Kind, Record, Stream};
use crate::util::live::Live;

const MOST_WAITING: usize = 256;
const POLL: Duration = Duration::from_millis(100);
/// A node tells its commits with its heartbeat, and this is time for several.
const TELLING_TIME: Duration = Duration::from_secs(10);

/// The body of a [`Kind::Fetch`] record.
#[derive(Serialize, Deserialize)]
pub(super) struct FetchRequest {
    id: String,
    remotes: Vec<String>,
}

/// The body of a [`Kind::Fetched`] record.
#[derive(Serialize, Deserialize)]
pub(super) struct FetchAnswer {
    /// The request's.
    pub id: String,
    pub node: i64,
    pub problems: Vec<String>,
}

/// Does what other nodes ask, on a thread of its own.
pub(super) struct Fetcher {
    requests: SyncSender<FetchRequest>,
    client: Arc<ClusterClient>,
}

/// Blocks, also until the gate has decided. Gives for each remote whether this node serves other commits than before,
/// and beside that the commits that are held back and what went wrong on other nodes.
pub fn update_everywhere(master: &Master, remotes: &[&Remote]) -> (Vec<Result<bool, String>>, Vec<String>) {
    let mirrors = &master.mirrors;
    let before: Vec<_> = remotes.iter().map(|remote| mirrors.view(remote).ok()).collect();
    let (mut outcomes, mut problems) = fetch_everywhere(master, remotes);
    let gated: Vec<_> = remotes.iter().filter(|remote| mirrors.rulings(remote).verdict.is_some()).collect();
    if gated.is_empty() {
        return (outcomes, problems);
    }
    problems.extend(master.gate.review(&master.lanes.healing, true).err());
    let deadline = Instant::now() + master.config.limits.git_fetch_seconds;
    let awaits_leader = || !master.stores.replication.is_leader() && problems.is_empty() && Instant::now() < deadline;
    while awaits_leader() && !gated.iter().all(|remote| master.gate.has_decided(remote)) {
        std::thread::sleep(POLL);
    }
    mirrors.follow_rulings();
    mirrors.update_salt_caches(|_| true);
    for ((remote, before), outcome) in remotes.iter().zip(before).zip(&mut outcomes) {
        if let (Ok(changed), Some(before), Ok(after)) = (outcome, before, mirrors.view(remote)) {
            *changed = !before.has_refs_of(&after);
        }
    }
    for remote in gated {
        let url = remote.to_string();
        let rulings = mirrors.rulings(remote);
        let held = rulings.held().map(|(name, held)| describe_hold(&url, name, held));
        let waiting = (!master.gate.has_decided(remote)).then(|| format!("new commits of {url} have yet to be tried"));
        let news: Vec<_> = held.chain(waiting).filter(|problem| !problems.contains(problem)).collect();
        problems.extend(news);
    }
    (outcomes, problems)
}

/// Blocks until all nodes that are up serve the same commits. Each fetches by its own clock, so they may differ.
pub fn level_commits(master: &Master) -> Result<(), String> {
    let Some(client) = master.stores.replication.client() else { return Ok(()) };
    let odd_one = || {
        let own = hex(&master.jobs.digest_of_commits(None));
        let mut others = client.status().nodes.clone().into_iter().filter(|it| it.instance != client.instance);
        others.find(|node| node.is_up && NodeFacts::of(node).commits.is_some_and(|theirs| theirs != own))
    };
    client.live_nodes().map_err(|error| error.to_string())?;
    if odd_one().is_none() {
        return Ok(());
    }
    let (outcomes, problems) = update_everywhere(master, &Vec::from_iter(&master.config.git_remotes()));
    let cause = outcomes.into_iter().filter_map(Result::err).chain(problems).next();
    let deadline = Instant::now() + TELLING_TIME;
    while let Some(node) = odd_one() {
        if Instant::now() > deadline {
            let cause = cause.unwrap_or("a fetch has not changed that".into());
            return Err(format!("the node {} serves other commits than the leader: {cause}", node.name));
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

fn fetch_everywhere(master: &Master, remotes: &[&Remote]) -> (Vec<Result<bool, String>>, Vec<String>) {
    let client = match master.stores.replication.client() {
        Some(client) if !remotes.is_empty() => client,
        _ => return (master.mirrors.update_all(remotes), Vec::new()),
    };
    let request = FetchRequest {
        id: format!("{} {}", client.instance, master.jobs.new_jid()),
        remotes: remotes.iter().map(ToString::to_string).collect(),
    };
    client.answers.open(&request.id);
    let asked = client.live_nodes();
    client.post(Record::unnamed(Kind::Fetch, encode(&request)), None);
    let outcomes = master.mirrors.update_all(remotes);
    let deadline = Instant::now() + master.config.limits.git_fetch_seconds;
    let mut problems = Vec::new();
    match asked {
        Ok(nodes) => {
            for node in nodes.iter().filter(|node| node.instance != client.instance) {
                let answer = await_answer(client, &request.id, node.instance, deadline);
                for problem in answer.unwrap_or_else(|| vec!["it has not said that it fetched".into()]) {
                    problems.push(format!("the node {}: {problem}", node.name));
                }
            }
        }
        Err(problem) => problems.push(format!("the other nodes were not asked to fetch: {problem}")),
    }
    client.answers.close(&request.id);
    for problem in &problems {
        warn!("A fetch is not complete: {problem}");
    }
    (outcomes, problems)
}

/// `None` if the node has gone down, or the time is up.
fn await_answer(client: &ClusterClient, request: &str, node: i64, deadline: Instant) -> Option<Vec<String>> {
    loop {
        let answer = client.answers.wait_for(request, node, Instant::now() + Duration::from_secs(1));
        if answer.is_some() || !is_up(client, node) || Instant::now() > deadline {
            return answer;
        }
    }
}

fn is_up(client: &ClusterClient, instance: i64) -> bool {
    let mut status = client.status();
    status.of(Stream::Control).outage.is_none()
        && status.nodes.iter().any(|node| node.instance == instance && node.is_up)
}

/// One fetch stands for all that were asked for before it began.
fn fetch_and_answer(master: &Master, client: &ClusterClient, requests: Vec<FetchRequest>) {
    let mut remotes = master.config.git_remotes();
    remotes.retain(|remote| requests.iter().any(|request| request.remotes.contains(&remote.to_string())));
    let outcomes = master.mirrors.update_all(&Vec::from_iter(&remotes));
    for request in requests {
        let own = remotes.iter().zip(&outcomes).filter(|(remote, _)| request.remotes.contains(&remote.to_string()));
        let problems = own.filter_map(|(_, outcome)| outcome.clone().err()).collect();
        let answer = FetchAnswer { id: request.id, node: client.instance, problems };
        client.post(Record::unnamed(Kind::Fetched, encode(&answer)), None);
    }
}

impl Fetcher {
    pub fn start(live: Arc<Live<Master>>, client: Arc<ClusterClient>) -> Result<Self, String> {
        let (requests, receiver) = sync_channel(MOST_WAITING);
        let fetcher = Fetcher { requests, client: client.clone() };
        let work = move || {
            while let Ok(first) = receiver.recv() {
                let waiting = [first].into_iter().chain(receiver.try_iter().take(MOST_WAITING)).collect();
                fetch_and_answer(&live.get(), &client, waiting);
            }
        };
        let thread = std::thread::Builder::new().name("fetcher".into()).stack_size(STACK_BYTES).spawn(work);
        thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        Ok(fetcher)
    }

    /// Never waits. This node's own requests come back too, and are left out.
    pub fn take(&self, request: FetchRequest) {
        if !self.client.answers.is_open(&request.id) && self.requests.try_send(request).is_err() {
            warn!("Did not fetch for another node: {MOST_WAITING} such requests are waiting");
        }
    }
}
