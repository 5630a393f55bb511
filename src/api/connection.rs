//! From an accepted socket to requests.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tracing::{debug, info, warn};

use super::pacing::Paced;
use super::tls::Tls;
use super::{Api, routes};
use crate::config::api::Module;
use crate::dispatch::Dispatcher;
use crate::exec::{Owner, SENDER};
use crate::net::ACCEPT_PAUSE;
use crate::net::admission::{ConnectionPermit, Port};
use crate::util::metrics::{CONNECTIONS, Counted, LIMIT_HITS};

const MAX_HEAD_BYTES: usize = 64 << 10;

/// One listening port.
pub struct Listener {
    pub dispatcher: Arc<Dispatcher>,
    pub api: Arc<Api>,
    pub module: Module,
    pub tls: Option<Arc<Tls>>,
}

/// One connection. Its place is kept for as long as a request or a stream refers to it.
pub struct Connection {
    pub listener: Arc<Listener>,
    pub peer: SocketAddr,
    /// Proven once a user has been recognised on it.
    pub permit: Mutex<Option<ConnectionPermit>>,
    _counted: Counted,
}

impl Listener {
    pub async fn accept(self: Arc<Self>, listener: TcpListener) {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => self.welcome(stream, peer).await,
                Err(error) => {
                    warn!("Could not accept a connection to the API: {error}");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
            tokio::task::yield_now().await;
        }
    }

    async fn welcome(self: &Arc<Self>, stream: TcpStream, peer: SocketAddr) {
        let Some((permit, dismissal)) = self.api.admission.enter(Some((peer.ip(), Port::Requests))).await else {
            LIMIT_HITS.count("api_connections");
            return SENDER.sync_scope(Owner::Address(peer.ip()), || {
                warn!("Turned away {peer}: too many connections to the API (saltern: api_connections)");
            });
        };
        let connection = Arc::new(Connection {
            listener: self.clone(),
            peer,
            permit: Some(permit).into(),
            _counted: CONNECTIONS.hold("api"),
        });
        let work = Box::pin(connection.clone().serve(stream));
        tokio::spawn(SENDER.scope(Owner::Address(peer.ip()), async move {
            tokio::select! {
                biased;
                Ok(()) = dismissal => {
                    // At once, since the next connection waits for it.
                    connection.permit.lock().take();
                    LIMIT_HITS.count("api_connections");
                    warn!("Closed the connection of {peer} to the API: it has proved nothing, and others need the room \
                        (saltern: api_connections)");
                }
                () = work => {}
            }
        }));
    }
}

impl Connection {
    async fn serve(self: Arc<Self>, stream: TcpStream) {
        let peer = self.peer;
        let time_limit = self.listener.api.time_limit;
        let Some(tls) = self.listener.tls.clone() else { return self.speak_http(stream).await };
        match timeout(time_limit, tls.accept(stream)).await {
            Ok(Ok(stream)) => self.speak_http(stream).await,
            Ok(Err(error)) => info!("The TLS handshake of {peer} with the API failed: {error}"),
            Err(_) => {
                LIMIT_HITS.count("api_seconds");
                warn!("Closed the connection of {peer} to the API: its TLS handshake stalled (saltern: api_seconds)");
            }
        }
    }

    async fn speak_http(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let peer = self.peer;
        let time_limit = self.listener.api.time_limit;
        let service = service_fn(move |request| {
            let answer = Box::pin(routes::answer(self.clone(), request));
            async { Ok::<_, Infallible>(answer.await) }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(time_limit).title_case_headers(true);
        let stream = TokioIo::new(Paced::new(stream, peer, time_limit));
        match http.max_buf_size(MAX_HEAD_BYTES).serve_connection(stream, service).with_upgrades().await {
            Err(error) if error.is_parse_too_large() => {
                LIMIT_HITS.count("api_head_bytes");
                warn!("Refused a request from {peer} to the API: its head is longer than {MAX_HEAD_BYTES} bytes");
            }
            // That is also how an idle connection ends.
            Err(error) => debug!("The connection of {peer} to the API ended: {error}"),
            Ok(()) => {}
        }
    }
}
