//! Listening: the request port, the publisher, the event sockets, the API and the metrics.

mod admission;
mod api;
mod automation;
mod dispatch;
mod drain;
mod event_sockets;
mod link;
mod logins;
mod monitor;
mod operators;
mod orchestrations;
mod pacing;
mod peers;
mod pool;
mod publisher;
mod readings;
mod renders;
mod requests;
mod runners;
mod salt_command;
mod sockets;

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use tokio::net::{TcpStream, UnixStream};
use tracing::warn;

use self::admission::{Admission, ConnectionPermit, Port};
pub use self::api::check_api;
use self::drain::Drain;
pub use self::link::ConnectionError;
#[cfg(any(test, fuzzing))]
pub use self::link::Link;
pub use self::pool::BytePool;
pub use self::sockets::{Ports, SocketFiles};
use crate::exec::lane::{Lane, Priority};
pub use crate::exec::lane::{Owner, SENDER};
use crate::master::Master;
use crate::util::live::Live;
use crate::util::metrics::{CONNECTIONS, LIMIT_HITS};
use crate::wire::event::Framing;

/// After a failed `accept`, which mostly means that descriptors or memory have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Server {
    live: Arc<Live<Master>>,
    started: SystemTime,
    framing: Framing,
    frame_timeout: Duration,
    admission: Arc<Admission>,
    api: Option<Arc<api::Api>>,
    /// Short frames have a share of their own, so that long ones cannot keep sign-ins and pings out.
    short_frames: BytePool,
    long_frames: BytePool,
    replies: BytePool,
    sign_in_lane: Lane,
    render_lane: Lane,
    request_lane: Lane,
    /// With several nodes a publication waits for the database, which pillar and files must not.
    publish_lane: Option<Lane>,
    runner_lane: Lane,
    login_lane: logins::LoginLane,
    /// Started by the first request that needs it.
    python_lane: OnceLock<io::Result<Lane>>,
    orchestrations: orchestrations::Orchestrations,
    deploys: [runners::DeployQueue; 2],
    drain: Drain,
}

enum Arrival {
    Listener(UnixStream),
    Sender(UnixStream),
    Subscriber(TcpStream, SocketAddr),
    Requester(TcpStream, SocketAddr),
}

impl Server {
    pub fn new(live: Arc<Live<Master>>, framing: Framing, descriptors: usize) -> io::Result<Self> {
        let limits = &live.get().config.limits;
        let [frame_timeout, queue_timeout] =
            [limits.frame_seconds, limits.queue_seconds].map(|seconds| Duration::from_secs(seconds as u64));
        let lane = |name, slots, queue_bytes, priority| Lane::start(name, slots, queue_bytes, queue_timeout, priority);
        let publish_lane = |_| lane("publish", limits.request_slots, limits.request_queue_bytes, Priority::Normal);
        let quarter = limits.unverified_bytes / 4;
        let api = api::Api::new(&live.get().config, descriptors)?;
        let descriptors = descriptors - api.as_ref().map_or(0, |api| api.admission.limit);
        Ok(Server {
            admission: Admission::new(limits.connections, descriptors),
            api,
            short_frames: BytePool::new("unverified_bytes", quarter, frame_timeout),
            long_frames: BytePool::new("unverified_bytes", limits.unverified_bytes - 2 * quarter, frame_timeout)
                .with_reserve(quarter),
            replies: BytePool::new("reply_bytes", limits.reply_bytes, frame_timeout),
            sign_in_lane: lane("sign_in", limits.sign_in_slots, limits.sign_in_queue_bytes, Priority::Low)?,
            render_lane: lane("render", limits.render_slots, limits.render_queue_bytes, Priority::Low)?,
            request_lane: lane("request", limits.request_slots, limits.request_queue_bytes, Priority::Normal)?,
            publish_lane: live.get().config.store.as_ref().map(publish_lane).transpose()?,
            runner_lane: lane("runner", limits.runner_slots, limits.runner_queue_bytes, Priority::Normal)?,
            orchestrations: orchestrations::Orchestrations::new(limits),
            deploys: Default::default(),
            drain: Drain::default(),
            login_lane: Default::default(),
            python_lane: OnceLock::new(),
            frame_timeout,
            framing,
            started: SystemTime::now(),
            live,
        })
    }

    /// Serves on the runtime from now on. The request port opens last, so whoever finds it open finds the rest.
    pub fn start(self: &Arc<Self>, ports: Ports) -> Result<SocketFiles, String> {
        let (files, listeners, senders) = SocketFiles::create(&self.master().config.sock_dir)?;
        self.master().access.grant_socket_acls();
        readings::start_counters_at_zero(&self.lanes().map(|lane| lane.name));
        self.start_automation();
        if let Some(port) = ports.metrics {
            tokio::spawn(self.clone().serve_monitors(port.listen()?));
        }
        self.start_api(ports.api)?;
        let (subscribers, requests) = (ports.publish.listen()?, ports.requests.listen()?);
        let server = self.clone();
        tokio::spawn(async move {
            let mut requests = Some(requests);
            loop {
                let next_requester = async {
                    match &requests {
                        Some(port) => port.accept().await,
                        None => std::future::pending().await,
                    }
                };
                let accepted = tokio::select! {
                    // A listener is registered before the job that it goes on to publish.
                    biased;
                    // A minion that cannot connect keeps its request until the next master is there.
                    () = server.drain.begun(), if requests.is_some() => {
                        requests = None;
                        continue;
                    }
                    accepted = listeners.accept() => accepted.map(|(stream, _)| Arrival::Listener(stream)),
                    accepted = senders.accept() => accepted.map(|(stream, _)| Arrival::Sender(stream)),
                    accepted = async { tokio::select! {
                        accepted = subscribers.accept() => accepted.map(|(link, peer)| Arrival::Subscriber(link, peer)),
                        accepted = next_requester => accepted.map(|(link, peer)| Arrival::Requester(link, peer)),
                    } } => accepted,
                };
                match accepted {
                    Ok(arrival) => {
                        server.welcome(arrival).await;
                        // In a storm there is always another to accept, and those already in would wait for them all.
                        tokio::task::yield_now().await;
                    }
                    Err(error) => {
                        if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) {
                            LIMIT_HITS.count("open_files");
                            server.admission.free_descriptors().await;
                        }
                        warn!("Could not accept a connection: {error}");
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                    }
                }
            }
        });
        Ok(files)
    }

    /// Takes no further requests, and waits a few seconds for the answers to those that it has.
    pub async fn stop(&self) {
        match self.drain.finish().await {
            0 => {}
            left => warn!("Stopping with {left} requests still unanswered"),
        }
    }

    /// What each lane is doing, line by line.
    pub fn describe_lanes(&self) -> Vec<String> {
        let of_logins = self.login_lane.started();
        self.started_lanes().chain(of_logins.as_deref()).flat_map(Lane::describe).collect()
    }

    /// Runners do an operator's work, which may be long on purpose and is no reason for a restart.
    pub fn stuck_lane_of_minions(&self) -> Option<&'static str> {
        self.stuck_lanes().find(|name| *name != self.runner_lane.name)
    }

    fn stuck_lanes(&self) -> impl Iterator<Item = &'static str> {
        let limits = &self.master().config.limits;
        let [grace, render, fetch] = [limits.stuck_seconds, limits.render_seconds, limits.git_fetch_seconds];
        let allowances = [0, render, 0, fetch].map(|seconds| Duration::from_secs((seconds + grace) as u64));
        let stuck = self.lanes().into_iter().zip(allowances).filter(|(lane, allowance)| lane.is_stuck(*allowance));
        stuck.map(|(lane, _)| lane.name)
    }

    fn publish_lane(&self) -> &Lane {
        self.publish_lane.as_ref().unwrap_or(&self.request_lane)
    }

    fn lanes(&self) -> [&Lane; 4] {
        [&self.sign_in_lane, &self.render_lane, &self.request_lane, &self.runner_lane]
    }

    /// With those that only some masters have, but for that of logins.
    fn started_lanes(&self) -> impl Iterator<Item = &Lane> {
        let optional = self.publish_lane.iter().chain(self.api.as_ref().map(|api| &api.lane));
        self.lanes().into_iter().chain(optional).chain(self.python_lane.get().into_iter().flatten())
    }

    /// Those of the configuration in force. Whatever waits for long must not keep them.
    fn master(&self) -> Arc<Master> {
        self.live.get()
    }

    async fn welcome(self: &Arc<Self>, arrival: Arrival) {
        let server = self.clone();
        match arrival {
            Arrival::Listener(stream) => {
                let events = self.master().events.listen();
                let work = |permit| server.serve_listener(stream, events, permit);
                self.attend("listener", "an event listener", None, work).await;
            }
            Arrival::Sender(stream) => {
                self.attend("sender", "an event sender", None, |permit| server.serve_sender(stream, permit)).await;
            }
            Arrival::Subscriber(stream, peer) => {
                let work = |permit| server.serve_subscriber(stream, permit);
                self.attend("subscriber", peer, Some((peer.ip(), Port::Publish)), work).await;
            }
            Arrival::Requester(stream, peer) => {
                let work = |permit| server.serve_requests(stream, peer, permit);
                self.attend("request", peer, Some((peer.ip(), Port::Requests)), work).await;
            }
        }
    }

    async fn attend<W: Future<Output = Result<(), ConnectionError>> + Send + 'static>(
        &self,
        kind: &'static str,
        peer: impl Display + Send + 'static,
        from: Option<(IpAddr, Port)>,
        work: impl FnOnce(ConnectionPermit) -> W,
    ) {
        let sender = Owner::Address(from.map_or(Ipv4Addr::LOCALHOST.into(), |(address, _)| address));
        let Some((permit, dismissal)) = self.admission.enter(from).await else {
            LIMIT_HITS.count("connections");
            return SENDER.sync_scope(sender, || {
                warn!("Turned away {peer}: too many connections (saltern: connections, and the limit on open files)");
            });
        };
        // Unboxed, the task would keep room for the future twice.
        let (work, activity) = (Box::pin(work(permit)), self.master().activity.clone());
        let counted = CONNECTIONS.hold(kind);
        tokio::spawn(SENDER.scope(sender, async move {
            let outcome = tokio::select! {
                biased;
                Ok(()) = dismissal => Err(ConnectionError::Dismissed),
                outcome = work => outcome,
            };
            match outcome {
                Ok(()) | Err(ConnectionError::Gone) => {}
                Err(fault) => {
                    fault.limit().inspect(|limit| LIMIT_HITS.count(limit));
                    match fault {
                        ConnectionError::Behind("listener_backlog_bytes") => {
                            activity.count(|faults| &mut faults.listeners_cut_off)
                        }
                        ConnectionError::Behind(_) => activity.count(|faults| &mut faults.subscribers_cut_off),
                        _ => {}
                    }
                    warn!("Closed the connection of {peer}: {fault}");
                }
            }
            drop(counted);
        }));
    }
}
