//! Which route answers a request.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::header::{ACCEPT, ALLOW, CACHE_CONTROL, CONNECTION, SERVER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use hyper::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use tracing::{debug, info, warn};

use super::connection::Connection;
use super::exchange::Exchange;
use super::formats::media_type;
use super::reply::{ApiError, Outcome, Response, empty, set};
use crate::config::api::{Client, Endpoint, Module};
use crate::model::pack::Map;
use crate::util::metrics::API_REQUESTS;

enum Route {
    Root,
    Login,
    Logout,
    Token,
    Run,
    Minions(Option<String>),
    Jobs(Option<String>),
    Keys(Option<String>),
    Events,
    /// With the token in its path.
    Websocket(Option<String>),
    FormattedEvents,
    /// With the rest of the event's tag.
    Hook(Vec<String>),
    Stats,
    App,
    Favicon,
    Static(String),
}

pub async fn answer(connection: Arc<Connection>, request: Request<Incoming>) -> Response {
    let (head, incoming) = request.into_parts();
    let endpoint = connection.listener.dispatcher.master().config.api.endpoint(connection.listener.module).cloned();
    let endpoint = endpoint.expect("a reload keeps every endpoint that has a port");
    let exchange = Arc::new(Exchange { connection, endpoint, head });
    exchange.api().requests.fetch_add(1, Relaxed);
    let taken = exchange.dispatcher().drain.take_request();
    let route = exchange.route();
    let (label, methods) = route.as_ref().map_or(("other", ""), Route::outline);
    let mut charge = exchange.api().bodies.charge();
    // Even a body that will be refused is read, so that the connection can carry the next request.
    let is_push = matches!(&route, Ok(Route::Hook(tag)) if exchange.guard_of(tag).is_some());
    let body = exchange.receive(incoming, is_push, &mut charge).await;
    let is_read = body.is_ok();
    let outcome = match (body, route) {
        (Ok(body), Ok(route)) => {
            // The token may be one that another node has just issued.
            exchange.master().stores.replication.catch_up_briefly().await;
            exchange.serve(route, methods, body).await
        }
        (Err(failure), _) | (_, Err(failure)) => Err(failure),
    };
    let mut response = match outcome {
        Ok(response) => response,
        Err(failure) => exchange.refuse(label, failure).await,
    };
    if !methods.is_empty() {
        set(&mut response, ALLOW, methods);
    }
    if !is_read {
        set(&mut response, CONNECTION, "close");
    }
    if !response.headers().contains_key(CACHE_CONTROL) {
        set(&mut response, CACHE_CONTROL, "private");
    }
    set(&mut response, X_CONTENT_TYPE_OPTIONS, "nosniff");
    // Jenkins's plugin needs one, and would expect another shape of `/jobs` from one that names Tornado.
    set(&mut response, SERVER, "saltern");
    exchange.allow_origin(&mut response);
    let status = response.status().as_u16();
    // The path itself may hold a token.
    debug!("API: {} {label} from {}: {status}", exchange.head.method, exchange.connection.peer);
    let result = match status {
        401 | 403 => "denied",
        400..500 => "refused",
        500.. => "failed",
        _ => "ok",
    };
    API_REQUESTS.of(&[label, result]).inc();
    response.map(|body| body.keeping(taken))
}

/// So that the first failure of a call shows as an increase.
pub fn start_counters_at_zero() {
    for route in [Route::Root, Route::Login, Route::Run, Route::Hook(Vec::new())] {
        ["ok", "denied", "refused", "failed"]
            .iter()
            .for_each(|result| _ = API_REQUESTS.of(&[route.outline().0, result]));
    }
}

impl Exchange {
    fn route(&self) -> Outcome<Route> {
        if self.dispatcher().drain.has_begun() {
            return Err(ApiError::unavailable("the master is stopping"));
        }
        if !self.endpoint.admits(self.address()) {
            return Err(ApiError::new(StatusCode::FORBIDDEN, "Bad IP: this address is not among authorized_ips"));
        }
        let path = percent_decode_str(self.head.uri.path()).decode_utf8();
        let path = path.map_err(|_| ApiError::bad("the path is not UTF-8"))?;
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).map(String::from).collect();
        let segments = segments.strip_prefix(&self.endpoint.root_prefix[..]).ok_or_else(ApiError::not_found)?;
        let wants_page = self.endpoint.app.is_some()
            && self.head.method == Method::GET
            && self
                .header(ACCEPT)
                .is_some_and(|accept| accept.split(',').any(|range| media_type(range) == "text/html"));
        match Route::at(segments, &self.endpoint) {
            Some(route @ (Route::Static(_) | Route::Favicon)) => Ok(route),
            // An application in the browser has paths of its own.
            _ if wants_page => Ok(Route::App),
            route => route.ok_or_else(ApiError::not_found),
        }
    }

    async fn serve(self: &Arc<Self>, route: Route, methods: &str, body: Bytes) -> Outcome {
        let method = self.head.method.as_str();
        if method == "OPTIONS" {
            return Ok(self.preflight());
        }
        if !methods.split(", ").any(|allowed| allowed == method) {
            return Err(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("this path takes {methods}")));
        }
        let is_post = method == "POST";
        match route {
            Route::Events => self.stream_events(),
            Route::Websocket(token) => self.open_websocket(token),
            Route::FormattedEvents => Err(ApiError::bad("formatted_events is not supported; use all_events")),
            Route::App => self.serve_file(self.endpoint.app.clone()).await,
            Route::Favicon => self.serve_file(self.endpoint.favicon.clone()).await,
            Route::Static(path) => self.serve_static(&path).await,
            Route::Keys(_) if is_post => self.make_keys(body).await,
            // The rest answer with data, and nothing is run whose result could not be sent.
            _ if let Err(failure) = self.output() => Err(failure),
            // In salt-api, these paths inherit the method that they do not define from `/`.
            Route::Root | Route::Jobs(_) if is_post => self.run_in_session(body).await,
            Route::Root => self.welcome().await,
            Route::Run | Route::Token if !is_post => self.welcome().await,
            Route::Login if is_post => self.log_in(body).await,
            Route::Login => self.ask_to_log_in().await,
            Route::Logout => self.log_out().await,
            Route::Token => self.make_tokens(body).await,
            Route::Run => self.run_with_credentials(body).await,
            Route::Minions(_) if is_post => self.start_jobs(body).await,
            Route::Minions(id) => self.show_minions(id).await,
            Route::Jobs(jid) => self.show_jobs(jid).await,
            Route::Keys(id) => self.show_keys(id).await,
            Route::Hook(tag) => self.fire_hook(tag, body).await,
            Route::Stats => self.show_stats().await,
        }
    }

    async fn welcome(&self) -> Outcome {
        let welcome = Map::new().with("return", "Welcome").with("clients", &Client::ALL.map(Client::name)[..]);
        self.reply(StatusCode::OK, welcome.finish()).await
    }

    async fn refuse(&self, label: &str, ApiError { status, reason }: ApiError) -> Response {
        match status.as_u16() {
            // The reason may quote a malformed body, and so a password.
            400 | 404..=406 => info!("Refused a request from {} to the API's {label}: {status}", self.connection.peer),
            _ => warn!("Refused a request from {} to the API's {label}: {reason}", self.connection.peer),
        }
        let document = Map::new().with("status", i64::from(status.as_u16())).with("return", reason);
        let mut response = self.reply(status, document.finish()).await.unwrap_or_else(|_| empty(status));
        if status == StatusCode::UNAUTHORIZED {
            set(&mut response, WWW_AUTHENTICATE, "Session");
        }
        response
    }
}

impl Route {
    fn at(segments: &[String], endpoint: &Endpoint) -> Option<Route> {
        if let Some(tag) = segments.strip_prefix(&endpoint.webhook_url[..]) {
            return Some(Route::Hook(tag.to_vec()));
        }
        let has_sessions = endpoint.enable_sessions;
        let is_tornado = endpoint.module == Module::Tornado;
        let name = segments.first().map_or("", String::as_str);
        let item = segments.get(1).cloned();
        let in_static = segments.strip_prefix(&endpoint.static_path[..]).filter(|_| endpoint.static_dir.is_some());
        Some(match (name, segments.len()) {
            (_, 0) => Route::Root,
            ("login", 1) if has_sessions => Route::Login,
            ("logout", 1) if has_sessions => Route::Logout,
            ("token", 1) => Route::Token,
            ("run", 1) => Route::Run,
            ("minions", 1 | 2) if has_sessions => Route::Minions(item),
            ("jobs", 1 | 2) if has_sessions => Route::Jobs(item),
            ("keys", 1 | 2) => Route::Keys(item),
            ("events", 1) => Route::Events,
            ("ws", 1 | 2) if endpoint.websockets && !is_tornado => Route::Websocket(item),
            ("all_events", 2) if endpoint.websockets && is_tornado => Route::Websocket(item),
            ("formatted_events", 2) if endpoint.websockets && is_tornado => Route::FormattedEvents,
            ("stats", 1) => Route::Stats,
            ("favicon.ico", 1) if endpoint.favicon.is_some() => Route::Favicon,
            _ if segments == endpoint.app_path => Route::App,
            _ if let Some(path) = in_static => Route::Static(path.join("/")),
            _ if segments.starts_with(&endpoint.app_path) => Route::App,
            _ => return None,
        })
    }

    /// Its label in metrics and the log, and its methods.
    fn outline(&self) -> (&'static str, &'static str) {
        const READ: &str = "GET, HEAD";
        const BOTH: &str = "GET, HEAD, POST";
        match self {
            Route::Root => ("/", BOTH),
            Route::Login => ("/login", BOTH),
            Route::Logout => ("/logout", "POST"),
            Route::Token => ("/token", BOTH),
            Route::Run => ("/run", BOTH),
            Route::Minions(_) => ("/minions", BOTH),
            Route::Jobs(_) => ("/jobs", BOTH),
            Route::Keys(_) => ("/keys", BOTH),
            Route::Events => ("/events", READ),
            Route::Websocket(_) | Route::FormattedEvents => ("/ws", READ),
            Route::Hook(_) => ("/hook", "POST"),
            Route::Stats => ("/stats", READ),
            Route::App | Route::Favicon | Route::Static(_) => ("files", READ),
        }
    }
}
