//! Listening: the request port, the publisher, the event sockets, the API and the metrics.

mod monitor;
mod readings;
mod sockets;

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::SystemTime;

use tokio::net::{TcpStream, UnixStream};
use tracing::warn;

use self::monitor::Monitor;
pub use self::sockets::{Ports, SocketFiles};
use crate::api::Api;
use crate::config::Config;
use crate::dispatch::Dispatcher;
use crate::exec::{Owner, SENDER};
use crate::master::Master;
use crate::net::ACCEPT_PAUSE;
use crate::net::admission::{Admission, ConnectionPermit, Port};
use crate::net::error::ConnectionError;
use crate::transport::event_sockets;
use crate::transport::zmtp::Zmtp;
use crate::util::live::Live;
use crate::util::metrics::{CONNECTIONS, LIMIT_HITS};
use crate::wire::event::Framing;

/// Accepts connections, and hands each to its transport.
pub struct Server {
    dispatcher: Arc<Dispatcher>,
    zmtp: Arc<Zmtp>,
    api: Option<Arc<Api>>,
    admission: Arc<Admission>,
    framing: Framing,
    started: SystemTime,
}

enum Arrival {
    Listener(UnixStream),
    Sender(UnixStream),
    Subscriber(TcpStream, SocketAddr),
    Requester(TcpStream, SocketAddr),
}

impl Server {
    pub fn new(live: Arc<Live<Master>>, framing: Framing, descriptors: usize) -> Self {
        let config = live.get().config.clone();
        let dispatcher = Arc::new(Dispatcher::new(live));
        let api = Api::new(&config, descriptors);
        let descriptors = descriptors - api.as_ref().map_or(0, |api| api.admission.limit);
        Server {
            zmtp: Arc::new(Zmtp::new(dispatcher.clone())),
            admission: Admission::new(config.limits.connections, descriptors),
            started: SystemTime::now(),
            dispatcher,
            api,
            framing,
        }
    }

    /// Serves on the runtime from now on. The request port opens last, so whoever finds it open finds the rest.
    pub fn start(self: &Arc<Self>, ports: Ports) -> Result<SocketFiles, String> {
        let (files, listeners, senders) = SocketFiles::create(&self.master().config.sock_dir)?;
        self.master().access.grant_socket_acls();
        readings::start_counters_at_zero(&self.master());
        if let Some(port) = ports.metrics {
            let monitor = Monitor {
                live: self.dispatcher.live.clone(),
                started: self.started,
                max_connections: self.admission.limit,
            };
            tokio::spawn(Arc::new(monitor).accept(port.listen()?));
        }
        if let Some(api) = &self.api {
            api.start(&self.dispatcher, ports.api)?;
        }
        let subscribers = ports.publish.listen()?;
        let requests = ports.requests.listen()?;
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
                    () = server.dispatcher.drain.begun(), if requests.is_some() => {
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
        match self.dispatcher.drain.finish().await {
            0 => {}
            left => warn!("Stopping with {left} requests still unanswered"),
        }
    }

    /// Reads the API's certificates again. Says of each that cannot be used why the old one stays.
    pub fn renew_certificates(&self, config: &Config) -> Vec<String> {
        self.api.as_ref().map(|api| api.renew_certificates(config)).unwrap_or_default()
    }

    fn master(&self) -> Arc<Master> {
        self.dispatcher.master()
    }

    async fn welcome(self: &Arc<Self>, arrival: Arrival) {
        let zmtp = self.zmtp.clone();
        match arrival {
            Arrival::Listener(stream) => {
                let events = self.master().events.clone();
                let listener = events.listen();
                let work = |permit| event_sockets::serve_listener(self.framing, stream, events, listener, permit);
                self.attend("listener", "an event listener", None, work).await;
            }
            Arrival::Sender(stream) => {
                self.attend("sender", "an event sender", None, |permit| {
                    event_sockets::serve_sender(self.dispatcher.clone(), stream, permit)
                })
                .await;
            }
            Arrival::Subscriber(stream, peer) => {
                let work = |permit| zmtp.serve_subscriber(stream, permit);
                self.attend("subscriber", peer, Some((peer.ip(), Port::Publish)), work).await;
            }
            Arrival::Requester(stream, peer) => {
                let work = |permit| zmtp.serve_requests(stream, peer, permit);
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
        let work = Box::pin(work(permit));
        let activity = self.master().activity.clone();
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
                    if let Some(limit) = fault.limit() {
                        LIMIT_HITS.count(limit);
                    }
                    match fault {
                        ConnectionError::ListenerBehind(_) => activity.count(|faults| &mut faults.listeners_cut_off),
                        ConnectionError::SubscriberBehind => activity.count(|faults| &mut faults.subscribers_cut_off),
                        _ => {}
                    }
                    warn!("Closed the connection of {peer}: {fault}");
                }
            }
            drop(counted);
        }));
    }
}
