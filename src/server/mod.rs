//! Listening: the request port, the publisher and the event sockets.

mod dispatch;
mod event_sockets;
mod lane;
mod link;
mod peers;
mod pool;
mod publisher;
mod requests;
mod runners;
mod sockets;

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tracing::warn;

use self::lane::Lane;
use self::link::Fault;
use self::pool::Pool;
pub use self::sockets::{Port, SocketFiles};
use crate::config::Config;
use crate::services::Services;
use crate::wire::event::Framing;

/// File descriptors that connections leave for the disk and for git.
const SPARE_DESCRIPTORS: usize = 256;
/// After a failed `accept`, which mostly means that descriptors or memory have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Server {
    config: Arc<Config>,
    services: Arc<Services>,
    framing: Framing,
    frame_patience: Duration,
    connections: Arc<Semaphore>,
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
    pub fn new(config: Arc<Config>, services: Arc<Services>, framing: Framing, descriptors: usize) -> io::Result<Self> {
        let limits = &config.limits;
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
            services,
            config,
        })
    }

    /// Serves on the runtime from now on. The request port opens last, so whoever finds it open finds the rest.
    pub fn start(self, publish_port: Port, ret_port: Port) -> Result<SocketFiles, String> {
        let (files, listeners, senders) = SocketFiles::create(&self.config.sock_dir)?;
        self.services.access.open_doors();
        let (subscribers, requests) = (publish_port.listen()?, ret_port.listen()?);
        let server = Arc::new(self);
        tokio::spawn(async move {
            loop {
                let accepted = tokio::select! {
                    // A listener is registered before the job that it goes on to publish.
                    biased;
                    accepted = listeners.accept() => accepted.map(|(stream, _)| {
                        let events = server.services.events.listen();
                        server.attend("an event listener", server.clone().serve_listener(stream, events));
                    }),
                    accepted = senders.accept() => accepted.map(|(stream, _)| {
                        server.attend("an event sender", server.clone().serve_sender(stream));
                    }),
                    accepted = async { tokio::select! {
                        accepted = subscribers.accept() => accepted.map(|(stream, peer)| {
                            server.attend(peer, server.clone().serve_subscriber(stream));
                        }),
                        accepted = requests.accept() => accepted.map(|(stream, peer)| {
                            server.attend(peer, server.clone().serve_requests(stream, peer));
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

    fn attend(
        &self,
        peer: impl Display + Send + 'static,
        work: impl Future<Output = Result<(), Fault>> + Send + 'static,
    ) {
        let Ok(place) = self.connections.clone().try_acquire_owned() else {
            return warn!(
                "Turned away {peer}: too many connections (saltern: connections, and the limit on open files)"
            );
        };
        // Unboxed, the task would keep room for the future twice.
        let (work, activity) = (Box::pin(work), self.services.activity.clone());
        tokio::spawn(async move {
            match work.await {
                Ok(()) | Err(Fault::Gone) => {}
                Err(fault) => {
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
            drop(place);
        });
    }
}
