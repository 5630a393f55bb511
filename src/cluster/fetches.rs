//! A fetch that an operator or a webhook asks for runs on every node, and ends when all that are up have done it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tracing::warn;

use crate::config::git::Remote;
use crate::master::Master;
use crate::model::budget::STACK_BYTES;
use crate::model::pack::Map;
use crate::model::{Fields, Packed};
use crate::store::shared::{self, Kind, Link, Record};
use crate::util::live::Live;

const MOST_WAITING: usize = 256;

/// For each of this node's requests, the nodes that have answered, with their problems.
static ANSWERS: Mutex<BTreeMap<String, BTreeMap<i64, Vec<String>>>> = Mutex::new(BTreeMap::new());
static HAS_ANSWER: Condvar = Condvar::new();

/// Does what other nodes ask, on a thread of its own.
pub(super) struct Fetcher(SyncSender<(String, Vec<String>)>);

/// Blocks. Gives this node's outcomes, and what went wrong on the others.
pub fn update_everywhere(master: &Master, remotes: &[&Remote]) -> (Vec<Result<bool, String>>, Vec<String>) {
    let Some(link) = shared::link().filter(|_| !remotes.is_empty()) else {
        return (master.mirrors.update_all(remotes), Vec::new());
    };
    let id = format!("{} {}", link.instance, master.jobs.new_jid());
    let urls: Vec<_> = remotes.iter().map(ToString::to_string).collect();
    ANSWERS.lock().insert(id.clone(), BTreeMap::new());
    let asked = link.roll_call();
    link.post(Record::unnamed(Kind::Fetch, Map::new().with("id", &id).with("remotes", &urls[..]).finish()), None);
    let outcomes = master.mirrors.update_all(remotes);
    let deadline = Instant::now() + Duration::from_secs(master.config.limits.git_fetch_seconds as u64);
    let problems = match asked {
        Ok(nodes) => nodes
            .iter()
            .filter(|node| node.instance != link.instance)
            .flat_map(|node| {
                let problems = await_answer(link, &id, node.instance, deadline)
                    .unwrap_or(vec!["it has not said that it fetched".into()]);
                problems.into_iter().map(|problem| format!("the node {}: {problem}", node.name))
            })
            .collect(),
        Err(problem) => vec![format!("the other nodes were not asked to fetch: {problem}")],
    };
    ANSWERS.lock().remove(&id);
    problems.iter().for_each(|problem| warn!("A fetch is not complete: {problem}"));
    (outcomes, problems)
}

fn await_answer(link: &Link, id: &str, instance: i64, deadline: Instant) -> Option<Vec<String>> {
    let mut answers = ANSWERS.lock();
    loop {
        if let Some(problems) = answers.get_mut(id)?.remove(&instance) {
            return Some(problems);
        }
        let standing = link.standing();
        let is_up =
            standing.trouble.is_none() && standing.nodes.iter().any(|node| node.instance == instance && node.is_up);
        if !is_up || Instant::now() > deadline {
            return None;
        }
        HAS_ANSWER.wait_for(&mut answers, Duration::from_secs(1));
    }
}

pub(super) fn note_answer(answer: &Fields<'_>) {
    if let Some(answers) = ANSWERS.lock().get_mut(answer.str("id").unwrap_or_default()) {
        answers.insert(answer.int("node").unwrap_or_default(), texts(answer.get("problems")));
        HAS_ANSWER.notify_all();
    }
}

fn texts(list: Option<Packed<'_>>) -> Vec<String> {
    list.into_iter().flat_map(Packed::items).filter_map(Packed::str).map(str::to_owned).collect()
}

impl Fetcher {
    pub fn start(live: Arc<Live<Master>>) -> Result<Self, String> {
        let (sender, requests) = sync_channel::<(String, Vec<String>)>(MOST_WAITING);
        let work = move || {
            while let Ok(first) = requests.recv() {
                // One fetch stands for all that were asked for before it began.
                let asked: Vec<_> = [first].into_iter().chain(requests.try_iter().take(MOST_WAITING)).collect();
                let (master, Some(link)) = (live.get(), shared::link()) else { continue };
                let mut remotes = master.config.git_remotes();
                remotes.retain(|remote| asked.iter().any(|(_, urls)| urls.contains(&remote.to_string())));
                let outcomes = master.mirrors.update_all(&Vec::from_iter(&remotes));
                for (id, urls) in &asked {
                    let own = remotes.iter().zip(&outcomes).filter(|(remote, _)| urls.contains(&remote.to_string()));
                    let problems: Vec<_> = own.filter_map(|(_, outcome)| outcome.as_ref().err()).collect();
                    let answer = Map::new().with("id", id).with("node", link.instance).with("problems", &problems[..]);
                    link.post(Record::unnamed(Kind::Fetched, answer.finish()), None);
                }
            }
        };
        let thread = std::thread::Builder::new().name("fetcher".into()).stack_size(STACK_BYTES).spawn(work);
        thread.map(|_| Fetcher(sender)).map_err(|error| format!("cannot start a thread: {error}"))
    }

    pub fn take(&self, request: &Fields<'_>) {
        let id = request.str("id").unwrap_or_default();
        if !ANSWERS.lock().contains_key(id) && self.0.try_send((id.into(), texts(request.get("remotes")))).is_err() {
            warn!("Did not fetch for another node: {MOST_WAITING} such requests are waiting");
        }
    }
}
