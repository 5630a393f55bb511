//! The HTTP API: `rest_cherrypy`, `rest_tornado` and `netapi_enable_clients`.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use super::reader::{Reader, as_entries, as_texts};
use crate::model::text::suggestion;
use crate::model::{Arena, Value};

const READ: &str = "port host address disable_ssl ssl_crt ssl_key ssl_chain root_prefix webhook_url \
    webhook_disable_auth stats_disable_auth enable_sessions websockets max_request_body_size app app_path static \
    static_path favicon cors_origin api_acl authorized_ips";
/// They tune Python's servers.
const HARMLESS: &str =
    "debug thread_pool socket_queue_size queue_size backlog num_processes expire_responses collect_stats";
/// In Salt, a fault in these settings stops only `salt-api`.
const NOT_SERVED: &str = "This API is not served";
const LOGS: [&str; 2] = ["log_access_file", "log_error_file"];

/// Where the API listens, and which clients it allows.
#[derive(Default)]
pub struct ApiOptions {
    pub clients: Vec<Client>,
    pub endpoints: Vec<Arc<Endpoint>>,
}

/// A value of a request's `client`, which says what is run and whether the answer waits for it.
#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    Local,
    LocalAsync,
    LocalBatch,
    LocalSubset,
    Runner,
    RunnerAsync,
    Wheel,
    WheelAsync,
}

/// Which of Salt's two servers an endpoint stands in for.
#[derive(Clone, Copy, PartialEq)]
pub enum Module {
    Cherrypy,
    Tornado,
}

/// One port. The paths of URLs are kept as their segments.
pub struct Endpoint {
    pub module: Module,
    /// An address or a name.
    pub host: String,
    pub port: u16,
    pub tls: Option<TlsFiles>,
    pub root_prefix: Vec<String>,
    pub webhook_url: Vec<String>,
    pub webhook_disable_auth: bool,
    pub stats_disable_auth: bool,
    pub enable_sessions: bool,
    pub websockets: bool,
    /// `None` leaves only `saltern: frame_bytes`.
    pub max_request_body_size: Option<usize>,
    /// The same for a git host's push to a hook under `saltern: webhooks`.
    pub max_push_size: Option<usize>,
    pub app: Option<PathBuf>,
    pub app_path: Vec<String>,
    pub static_dir: Option<PathBuf>,
    pub static_path: Vec<String>,
    pub favicon: Option<PathBuf>,
    pub cors_origin: Vec<String>,
    /// Users, or `*`, and where they may log in from; `None` is anywhere.
    api_acl: Vec<(String, Option<Vec<IpAddr>>)>,
    authorized_ips: Vec<IpAddr>,
}

/// The paths of an endpoint's certificate, its key and its chain.
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub chain: Option<PathBuf>,
}

impl ApiOptions {
    pub(super) fn read<'a>(arena: &'a Arena, reader: &Reader<'a, '_>) -> Self {
        let read = |module| reader.or_do_without(NOT_SERVED, || Endpoint::read(arena, reader, module)).flatten();
        let mut endpoints: Vec<_> =
            [Module::Cherrypy, Module::Tornado].into_iter().filter_map(read).map(Arc::new).collect();
        let mut clients = Vec::new();
        for name in reader.texts("netapi_enable_clients") {
            match Client::named(&name) {
                Some(client) => clients.push(client),
                None => {
                    let near = suggestion(&name, Client::ALL.map(Client::name));
                    reader.warn("netapi_enable_clients", format!("lists '{name}', which is not supported{near}"));
                }
            }
        }
        if clients.is_empty() && !endpoints.is_empty() {
            reader.note("netapi_enable_clients", "lists no client, so the API runs no job, runner or wheel function");
        }
        if let [first, second] = &endpoints[..]
            && (&first.host, first.port) == (&second.host, second.port)
        {
            reader.warn("rest_tornado", format!("has the same port as rest_cherrypy. {NOT_SERVED}"));
            endpoints.pop();
        }
        ApiOptions { clients, endpoints }
    }

    pub fn endpoint(&self, module: Module) -> Option<&Arc<Endpoint>> {
        self.endpoints.iter().find(|endpoint| endpoint.module == module)
    }

    /// Keeps each of `running`'s endpoints whose socket would have to change, and names it.
    pub(super) fn keep_sockets(&mut self, running: &ApiOptions) -> Vec<String> {
        let socket = |options: &ApiOptions, module| {
            options.endpoint(module).map(|endpoint| (endpoint.host.clone(), endpoint.port, endpoint.tls.is_some()))
        };
        let mut names = Vec::new();
        for module in [Module::Cherrypy, Module::Tornado] {
            if socket(self, module) != socket(running, module) {
                self.endpoints.retain(|endpoint| endpoint.module != module);
                self.endpoints.extend(running.endpoint(module).cloned());
                names.push(module.name().to_owned());
            }
        }
        names
    }
}

impl Client {
    pub const ALL: [Client; 8] = {
        use Client::*;
        [Local, LocalAsync, LocalBatch, LocalSubset, Runner, RunnerAsync, Wheel, WheelAsync]
    };

    pub fn named(name: &str) -> Option<Client> {
        Client::ALL.into_iter().find(|client| client.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Client::Local => "local",
            Client::LocalAsync => "local_async",
            Client::LocalBatch => "local_batch",
            Client::LocalSubset => "local_subset",
            Client::Runner => "runner",
            Client::RunnerAsync => "runner_async",
            Client::Wheel => "wheel",
            Client::WheelAsync => "wheel_async",
        }
    }
}

impl Module {
    pub fn name(self) -> &'static str {
        match self {
            Module::Cherrypy => "rest_cherrypy",
            Module::Tornado => "rest_tornado",
        }
    }
}

impl Endpoint {
    pub fn admits(&self, address: IpAddr) -> bool {
        self.authorized_ips.is_empty() || self.authorized_ips.contains(&address)
    }

    pub fn users_in_acl(&self) -> impl Iterator<Item = &str> {
        self.api_acl.iter().map(|(name, _)| name.as_str())
    }

    pub fn may_log_in(&self, user: &str, address: IpAddr) -> bool {
        let entry = [user, "*"].into_iter().find_map(|name| self.api_acl.iter().find(|(known, _)| known == name));
        self.api_acl.is_empty() || entry.is_some_and(|(_, from)| from.as_ref().is_none_or(|all| all.contains(&address)))
    }

    fn read<'a>(arena: &'a Arena, outer: &Reader<'a, '_>, module: Module) -> Option<Self> {
        outer.value(module.name()).is_truthy().then_some(())?;
        let entries = outer.entries(module.name());
        let prefix = format!("{}: ", module.name());
        let reader = outer.nested(&prefix, arena.dict(entries.iter().map(|(key, value)| (arena.str(key), *value))));
        for (key, value) in entries.iter() {
            review(&reader, key, *value);
        }
        if reader.value("port").is_none() {
            outer.warn(module.name(), "has no port, so, as in Salt, it starts no API");
            return None;
        }
        let is_set = |name| !reader.value(name).is_none();
        let path = |name| reader.optional_text(name).map(PathBuf::from);
        let url = |name, default: &str| {
            let text = reader.optional_text(name).unwrap_or(default.into());
            text.split('/').filter(|segment| !segment.is_empty()).map(String::from).collect::<Vec<_>>()
        };
        let is_sized = is_set("max_request_body_size");
        let size = is_sized.then(|| reader.number("max_request_body_size", 0..=1 << 40));
        let body_size = |default| Some(size.unwrap_or(default)).filter(|&bytes| bytes > 0);
        let endpoint = Endpoint {
            module,
            host: reader.optional_text("host").or(reader.optional_text("address")).unwrap_or("0.0.0.0".into()),
            port: reader.number("port", 1..=u16::MAX),
            tls: (!reader.flag("disable_ssl")).then(|| {
                let certificate = path("ssl_crt").unwrap_or_else(|| reader.expected("ssl_crt", "set, or disable_ssl"));
                TlsFiles { key: path("ssl_key").unwrap_or(certificate.clone()), certificate, chain: path("ssl_chain") }
            }),
            root_prefix: url("root_prefix", "/"),
            webhook_url: url("webhook_url", "/hook"),
            webhook_disable_auth: reader.flag("webhook_disable_auth"),
            stats_disable_auth: reader.flag("stats_disable_auth"),
            enable_sessions: !is_set("enable_sessions") || reader.flag("enable_sessions"),
            websockets: if is_set("websockets") { reader.flag("websockets") } else { module == Module::Cherrypy },
            max_request_body_size: body_size(1 << 20),
            // GitHub's own limit.
            max_push_size: body_size(25 << 20),
            app: path("app"),
            app_path: url("app_path", "/app"),
            static_dir: path("static"),
            static_path: url("static_path", "/static"),
            favicon: path("favicon"),
            cors_origin: reader.texts("cors_origin"),
            api_acl: api_acl(&reader),
            authorized_ips: addresses(&reader.texts("authorized_ips"))
                .unwrap_or_else(|| reader.expected("authorized_ips", "a list of IP addresses")),
        };
        for name in ["app", "static", "favicon"] {
            if path(name).is_some_and(|path| path.try_exists().is_ok_and(|exists| !exists)) {
                reader.warn(name, "names a path that does not exist");
            }
        }
        if endpoint.webhook_url.is_empty() {
            reader.lacks_support("webhook_url", "must be a path below the root, such as /hook");
        }
        Some(endpoint)
    }
}

fn review(reader: &Reader<'_, '_>, key: &str, value: Value<'_>) {
    let known = || READ.split_whitespace().chain(HARMLESS.split_whitespace());
    if LOGS.contains(&key) {
        if value.is_truthy() {
            reader.warn(key, "is not supported and has no effect. The API writes to the master's log");
        }
    } else if !known().any(|name| name == key) {
        reader.warn(key, format!("is not a setting of the API and has no effect{}", suggestion(key, known())));
    }
}

fn api_acl(reader: &Reader<'_, '_>) -> Vec<(String, Option<Vec<IpAddr>>)> {
    let acl = reader.value("api_acl");
    let of_user = |(user, from): (String, Value<'_>)| match as_texts(from)? {
        from if from.iter().any(|address| address == "*") => Some((user, None)),
        from => Some((user, Some(addresses(&from)?))),
    };
    let users = acl.field("users").and_then(as_entries).filter(|users| !users.is_empty());
    match users.and_then(|users| users.into_iter().map(of_user).collect()) {
        None if acl.is_truthy() => reader.expected("api_acl", "`users:`, with a list of IP addresses or '*' for each"),
        users => users.unwrap_or_default(),
    }
}

fn addresses(texts: &[String]) -> Option<Vec<IpAddr>> {
    texts.iter().map(|text| text.parse().ok().map(|address: IpAddr| address.to_canonical())).collect()
}
