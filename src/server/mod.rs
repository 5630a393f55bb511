//! Listening: the request port, the publisher, the event sockets and the metrics.

mod dispatch;
mod event_sockets;
mod lane;
mod link;
mod monitor;
mod peers;
mod pool;
mod publisher;
mod readings;
mod requests;
mod runners;
mod sockets;

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::sync::Semaphore;
use tracing::warn;

use self::lane::Lane;
use self::link::Fault;
use self::pool::Pool;
pub use self::sockets::{Ports, SocketFiles};
use crate::model::live::Live;
use crate::model::metrics::{CONNECTIONS, LIMIT_HITS};
use crate::services::Services;
use crate::wire::event::Framing;

/// File descriptors that connections leave for the disk and for git.
const SPARE_DESCRIPTORS: usize = 256;
/// After a failed `accept`, which mostly means that descriptors or memory have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Server {
    live: Arc<Live<Services>>,
    started: SystemTime,
    framing: Framing,
    frame_patience: Duration,
    connections: Arc<Semaphore>,
    max_connections: usize,
    /// Short frames have a share of their own, so that long ones cannot keep sign-ins and pings out.
    short_frames: Pool,
    long_frames: Pool,
    replies: Pool,
    sign_in_lane: Lane,
    render_lane: Lane,
    request_lane: Lane,
    runner_lane: Lane,
    deploys: [runners::DeployQueue; 2],
}

impl Server {
    pub fn new(live: Arc<Live<Services>>, framing: Framing, descriptors: usize) -> io::Result<Self> {
        let limits = &live.get().config.limits;
        let [frame_patience, queue_patience] =
            [limits.frame_seconds, limits.queue_seconds].map(|seconds| Duration::from_secs(seconds as u64));
        let short_share = limits.unverified_bytes / 4;
        let connections = limits.connections.min(descriptors.saturating_sub(SPARE_DESCRIPTORS).max(descriptors / 2));
        Ok(Server {
            connections: Arc::new(Semaphore::new(connections)),
            short_frames: Pool::new("unverified_bytes", short_share, frame_patience),
            long_frames: Pool::new("unverified_bytes", limits.unverified_bytes - short_share, frame_patience),
            replies: Pool::new("reply_bytes", limits.reply_bytes, frame_patience),
            sign_in_lane: Lane::start("sign_in", limits.sign_in_slots, limits.sign_in_queue_bytes, queue_patience)?,
            render_lane: Lane::start("render", limits.render_slots, limits.render_queue_bytes, queue_patience)?,
            request_lane: Lane::start("request", limits.request_slots, limits.request_queue_bytes, queue_patience)?,
            runner_lane: Lane::start("runner", limits.runner_slots, limits.runner_queue_bytes, queue_patience)?,
            deploys: Default::default(),
            frame_patience,
            framing,
            max_connections: connections,
            started: SystemTime::now(),
            live,
        })
    }

    /// Serves on the runtime from now on. The request port opens last, so whoever finds it open finds the rest.
    pub fn start(self: &Arc<Self>, ports: Ports) -> Result<SocketFiles, String> {
        let (files, listeners, senders) = SocketFiles::create(&self.services().config.sock_dir)?;
        self.services().access.open_doors();
        readings::start_counters_at_zero(&self.lanes().map(|lane| lane.name));
        if let Some(port) = ports.metrics {
            tokio::spawn(self.clone().serve_monitors(port.listen()?));
        }
        let (subscribers, requests) = (ports.publish.listen()?, ports.requests.listen()?);
        let server = self.clone();
        tokio::spawn(async move {
            loop {
                let accepted = tokio::select! {
                    // A listener is registered before the job that it goes on to publish.
                    biased;
                    accepted = listeners.accept() => accepted.map(|(stream, _)| {
                        let events = server.services().events.listen();
                        server.attend("listener", "an event listener", server.clone().serve_listener(stream, events));
                    }),
                    accepted = senders.accept() => accepted.map(|(stream, _)| {
                        server.attend("sender", "an event sender", server.clone().serve_sender(stream));
                    }),
                    accepted = async { tokio::select! {
                        accepted = subscribers.accept() => accepted.map(|(stream, peer)| {
                            server.attend("subscriber", peer, server.clone().serve_subscriber(stream));
                        }),
                        accepted = requests.accept() => accepted.map(|(stream, peer)| {
                            server.attend("request", peer, server.clone().serve_requests(stream, peer));
                        }),
                    } } => accepted,
                };
                if let Err(error) = accepted {
                    warn!("Could not accept a connection: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        });
        Ok(files)
    }

    /// Runners do an operator's work, which may be long on purpose and is no reason for a restart.
    pub fn stuck_lane_of_minions(&self) -> Option<&'static str> {
        self.stuck_lanes().find(|name| *name != self.runner_lane.name)
    }

    fn stuck_lanes(&self) -> impl Iterator<Item = &'static str> {
        let limits = &self.services().config.limits;
        let [grace, render, fetch] = [limits.stuck_seconds, limits.render_seconds, limits.git_fetch_seconds];
        let allowances = [0, render, 0, fetch].map(|seconds| Duration::from_secs((seconds + grace) as u64));
        let stuck = self.lanes().into_iter().zip(allowances).filter(|(lane, allowance)| lane.is_stuck(*allowance));
        stuck.map(|(lane, _)| lane.name)
    }

    fn lanes(&self) -> [&Lane; 4] {
        [&self.sign_in_lane, &self.render_lane, &self.request_lane, &self.runner_lane]
    }

    /// Those of the configuration in force. Whatever waits for long must not keep them.
    fn services(&self) -> Arc<Services> {
        self.live.get()
    }

    fn attend(
        &self,
        kind: &'static str,
        peer: impl Display + Send + 'static,
        work: impl Future<Output = Result<(), Fault>> + Send + 'static,
    ) {
        let Ok(place) = self.connections.clone().try_acquire_owned() else {
            LIMIT_HITS.count("connections");
            return warn!(
                "Turned away {peer}: too many connections (saltern: connections, and the limit on open files)"
            );
        };
        // Unboxed, the task would keep room for the future twice.
        let (work, activity) = (Box::pin(work), self.services().activity.clone());
        let counted = CONNECTIONS.hold(kind);
        tokio::spawn(async move {
            match work.await {
                Ok(()) | Err(Fault::Gone) => {}
                Err(fault) => {
                    fault.limit().inspect(|limit| LIMIT_HITS.count(limit));
                    match fault {
                        Fault::Behind("listener_backlog_bytes") => {
                            activity.count(|faults| &mut faults.listeners_cut_off)
                        }
                        Fault::Behind(_) => activity.count(|faults| &mut faults.subscribers_cut_off),
                        _ => {}
                    }
                    warn!("Closed the connection of {peer}: {fault}");
                }
            }
            drop((place, counted));
        });
    }
}
