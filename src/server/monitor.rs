//! The port of `saltern: metrics`, with `/metrics`, `/healthz` and `/readyz`.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;
use tracing::warn;

use crate::master::Master;
use crate::net::ACCEPT_PAUSE;
use crate::util::live::Live;
use crate::util::metrics::LIMIT_HITS;

/// They are not among `saltern: connections`, so the port answers when those are used up.
const MAX_CONNECTIONS: usize = 32;
/// For a connection, which carries one request.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD_BYTES: usize = 16 << 10;
const TEXT: &str = "text/plain; charset=utf-8";
const EXPOSITION: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Serves the metrics port.
pub(super) struct Monitor {
    pub live: Arc<Live<Master>>,
    pub started: SystemTime,
    pub max_connections: usize,
}

impl Monitor {
    pub(super) async fn accept(self: Arc<Self>, listener: TcpListener) {
        let mut open = VecDeque::<JoinHandle<()>>::new();
        let scraping = Arc::new(Semaphore::new(1));
        loop {
            let Ok((stream, peer)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            open.retain(|connection| !connection.is_finished());
            // Or a few that send nothing would keep the health checks out.
            if open.len() >= MAX_CONNECTIONS
                && let Some(oldest) = open.pop_front()
            {
                LIMIT_HITS.count("metrics_connections");
                warn!("Closed the oldest connection to the metrics port for {peer}: the limit is {MAX_CONNECTIONS}");
                oldest.abort();
                _ = oldest.await;
            }
            open.push_back(tokio::spawn(self.clone().serve_monitor(stream, peer, scraping.clone())));
        }
    }

    async fn serve_monitor(self: Arc<Self>, stream: TcpStream, peer: SocketAddr, scraping: Arc<Semaphore>) {
        let service = service_fn(|request| self.answer_monitor(request, scraping.clone()));
        let mut http = http1::Builder::new();
        let connection = http.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD_BYTES);
        let served = tokio::time::timeout(TIMEOUT, connection.serve_connection(TokioIo::new(stream), service)).await;
        let (limit, fault) = match served {
            Err(_) => ("metrics_seconds", format!("it took over {} s", TIMEOUT.as_secs())),
            Ok(Err(error)) if error.is_parse_too_large() => {
                ("metrics_head_bytes", format!("its request is longer than {MAX_HEAD_BYTES} bytes"))
            }
            Ok(_) => return,
        };
        LIMIT_HITS.count(limit);
        warn!("Closed the connection of {peer} to the metrics port: {fault}");
    }

    async fn answer_monitor(
        self: &Arc<Self>,
        request: Request<Incoming>,
        scraping: Arc<Semaphore>,
    ) -> Result<Response<String>, Infallible> {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut refusal = response(StatusCode::METHOD_NOT_ALLOWED, TEXT, "only GET and HEAD are served\n".into());
            refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return Ok(refusal);
        }
        Ok(match request.uri().path() {
            "/healthz" => verdict(self.health_problems()),
            "/readyz" => verdict([self.health_problems(), self.live.get().readiness_problems()].concat()),
            "/metrics" => {
                // Counting keys reads the disk. If that hangs, it holds one thread and not one for each scrape.
                let monitor = self.clone();
                let turn = scraping.acquire_owned().await;
                match tokio::task::spawn_blocking(move || (monitor.exposition(), turn).0).await {
                    Ok(Ok(text)) => response(StatusCode::OK, EXPOSITION, text),
                    Ok(Err(error)) => response(StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{error}\n")),
                    Err(panic) => response(StatusCode::INTERNAL_SERVER_ERROR, TEXT, format!("{panic}\n")),
                }
            }
            _ => response(StatusCode::NOT_FOUND, TEXT, "there are /metrics, /healthz and /readyz\n".into()),
        })
    }

    pub(super) fn health_problems(&self) -> Vec<String> {
        let master = self.live.get();
        master
            .lanes
            .stuck(&master.config.limits)
            .iter()
            .map(|lane| format!("the {lane} lane is stuck (saltern: stuck_seconds)"))
            .collect()
    }
}

fn verdict(problems: Vec<String>) -> Response<String> {
    match problems.is_empty() {
        true => response(StatusCode::OK, TEXT, "ok\n".into()),
        false => response(StatusCode::SERVICE_UNAVAILABLE, TEXT, problems.join("\n") + "\n"),
    }
}

fn response(status: StatusCode, content_type: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
