//! What other nodes have acknowledged to minions and not yet written to the database. Each tells in its heartbeat for
//! how long its oldest such record has waited, so that nobody takes a late return for a missing one.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{ClusterClient, Node, Stream};

const POLL_PERIOD: Duration = Duration::from_millis(250);
/// A node that has sent nothing for so long is not merely slow.
const PATIENCE: Duration = Duration::from_secs(60);
/// More than two heartbeats can differ by if they tell of the same record.
const PROGRESS: Duration = Duration::from_secs(1);

/// How long a node's oldest unsent record of each stream has waited.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Unsent {
    history_milliseconds: Option<u64>,
    minion_data_milliseconds: Option<u64>,
}

/// The part of [`Node::facts`] that is read here.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Facts {
    unsent: Unsent,
}

impl ClusterClient {
    /// This node's own.
    pub fn unsent(&self) -> Unsent {
        let milliseconds = |age: Duration| age.as_millis() as u64;
        Unsent {
            history_milliseconds: self.spool.as_ref().and_then(|spool| spool.age()).map(milliseconds),
            minion_data_milliseconds: self
                .queue(Stream::MinionData)
                .oldest_change()
                .map(|time| milliseconds(time.elapsed())),
        }
    }

    /// As of the last heartbeat: the other node that is up and has held a record of `stream` for longest, and for how long.
    pub fn slowest_sender(&self, stream: Stream) -> Option<(String, Duration)> {
        let status = self.status_mut();
        let others = status.nodes.iter().filter(|node| node.is_up && node.instance != self.instance);
        others.filter_map(|node| Some((node.name.clone(), node.unsent_for(stream)?))).max_by_key(|(_, age)| *age)
    }

    /// The nodes that went down with records of `stream` that no other has.
    pub fn down_with_unsent(&self, stream: Stream) -> Vec<String> {
        let nodes = &self.status_mut().nodes;
        let is_back = |name: &str| nodes.iter().any(|node| node.is_up && node.name == name);
        let down = nodes.iter().filter(|node| !is_back(&node.name) && node.unsent_for(stream).is_some());
        down.map(|node| node.name.clone()).collect()
    }

    /// Blocks until the database has what the other nodes that are up had taken for `stream` by now. If the database is
    /// unavailable there is nothing to wait for.
    pub fn await_senders(&self, stream: Stream) -> Result<(), String> {
        let started = Instant::now();
        // How long before the start the oldest record was taken, and since when that is so.
        let mut progress = (Duration::MAX, started);
        while self.live_nodes().is_ok()
            && let Some((name, age)) = self.slowest_sender(stream)
            && let Some(lead) = age.checked_sub(started.elapsed())
        {
            if lead + PROGRESS < progress.0 {
                progress = (lead, Instant::now());
            } else if progress.1.elapsed() > PATIENCE {
                let seconds = PATIENCE.as_secs();
                return Err(format!("the node {name} has records that it has not got into the store for {seconds} s"));
            }
            std::thread::sleep(POLL_PERIOD);
        }
        Ok(())
    }
}

impl Node {
    fn unsent_for(&self, stream: Stream) -> Option<Duration> {
        let unsent = rmp_serde::from_slice::<Facts>(&self.facts).unwrap_or_default().unsent;
        let milliseconds = match stream {
            Stream::History => unsent.history_milliseconds,
            Stream::MinionData => unsent.minion_data_milliseconds,
            Stream::Control => None,
        };
        Some(Duration::from_millis(milliseconds?) + self.silence)
    }
}
