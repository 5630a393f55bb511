//! The HTTP API, which stands in for `salt-api`.

mod clients;
mod connection;
mod cors;
mod events;
mod exchange;
mod files;
mod forge;
mod formats;
mod hook;
mod lowstate;
mod pacing;
mod reply;
mod resources;
mod routes;
mod sessions;
mod tls;
mod websocket;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use hyper::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::reply::ApiError;
use self::tls::Tls;
use super::Server;
use super::admission::Admission;
use super::pool::BytePool;
use super::sockets::Port;
use crate::config::Config;
use crate::config::api::{Endpoint, Module};
use crate::exec::lane::{Lane, Priority};
use crate::host::resolver::{self, Family};
use crate::util::metrics::{API_BUSY, Counted, LIMIT_HITS};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// What the API's ports share. Without a port there is none.
pub(super) struct Api {
    /// For reading and writing long documents, and for files.
    pub(super) lane: Lane,
    pub(super) admission: Arc<Admission>,
    time_limit: Duration,
    bodies: BytePool,
    calls: Slots,
    streams: Slots,
    requests: AtomicU64,
    certificates: Mutex<Vec<Arc<Tls>>>,
}

/// A port with its certificate, both taken while the daemon is still root.
pub(super) struct ApiPort {
    module: Module,
    port: Port,
    tls: Option<Arc<Tls>>,
}

/// Room for a limited number of things that last.
struct Slots {
    kind: &'static str,
    option: &'static str,
    free: Arc<Semaphore>,
}

struct Slot {
    _permit: OwnedSemaphorePermit,
    _counted: Counted,
}

impl Api {
    pub(super) fn new(config: &Config, descriptors: usize) -> io::Result<Option<Arc<Api>>> {
        if config.api.endpoints.is_empty() {
            return Ok(None);
        }
        routes::start_counters_at_zero();
        let limits = &config.limits;
        let [time_limit, queue_timeout] =
            [limits.api_seconds, limits.queue_seconds].map(|seconds| Duration::from_secs(seconds as u64));
        Ok(Some(Arc::new(Api {
            lane: Lane::start("api", limits.api_slots, limits.api_queue_bytes, queue_timeout, Priority::Low)?,
            admission: Admission::new(limits.api_connections.min(descriptors / 4), descriptors),
            time_limit,
            bodies: BytePool::new("api_body_bytes", limits.api_body_bytes, time_limit),
            calls: Slots::new("call", "api_calls", limits.api_calls),
            streams: Slots::new("stream", "api_streams", limits.api_streams),
            requests: AtomicU64::default(),
            certificates: Mutex::default(),
        })))
    }
}

impl ApiPort {
    pub(super) fn bind(config: &Config, endpoint: &Endpoint) -> Result<Self, String> {
        let address = SocketAddr::new(address_of(endpoint)?, endpoint.port);
        Ok(ApiPort {
            module: endpoint.module,
            tls: Tls::open(endpoint)?.map(Arc::new),
            port: Port::bind(config, endpoint.module.name(), address)?,
        })
    }
}

impl Server {
    pub(super) fn start_api(self: &Arc<Self>, ports: Vec<ApiPort>) -> Result<(), String> {
        let Some(api) = &self.api else { return Ok(()) };
        for ApiPort { module, port, tls } in ports {
            api.certificates.lock().extend(tls.clone());
            let listener = connection::Listener { server: self.clone(), api: api.clone(), module, tls };
            tokio::spawn(Arc::new(listener).accept(port.listen()?));
        }
        Ok(())
    }

    /// Reads the API's certificates again. Says of each that cannot be used why the old one stays.
    pub fn renew_certificates(&self, config: &Config) -> Vec<String> {
        let certificates = self.api.as_ref().map(|api| api.certificates.lock().clone()).unwrap_or_default();
        let faults = certificates.iter().filter_map(|tls| tls.renew(&config.api).err());
        faults.map(|fault| format!("{fault}; the API keeps the certificate that it has")).collect()
    }
}

/// What would stop the API's start, short of taking its ports.
pub fn check_api(config: &Config) -> Vec<String> {
    let with_files = |endpoint: &&Arc<Endpoint>| endpoint.tls.as_ref().is_none_or(|tls| tls.certificate != *"");
    let faults = |endpoint: &Arc<Endpoint>| [address_of(endpoint).err(), Tls::open(endpoint).err()];
    config.api.endpoints.iter().filter(with_files).flat_map(faults).flatten().collect()
}

fn address_of(endpoint: &Endpoint) -> Result<IpAddr, String> {
    let host = endpoint.host.trim_matches(['[', ']']);
    let look_up = |family| resolver::addresses(host, family, LOOKUP_TIMEOUT).ok()?.first().copied();
    let address = host.parse().ok().or_else(|| [Family::V4, Family::V6].into_iter().find_map(look_up));
    address.ok_or_else(|| format!("{}: the host '{host}' has no address", endpoint.module.name()))
}

impl Slots {
    fn new(kind: &'static str, option: &'static str, count: usize) -> Self {
        API_BUSY.of(&[kind]);
        Slots { kind, option, free: Arc::new(Semaphore::new(count)) }
    }

    fn take(&self) -> Result<Slot, ApiError> {
        let Ok(permit) = self.free.clone().try_acquire_owned() else {
            LIMIT_HITS.count(self.option);
            let reason = format!("the master is busy: too many {}s are open (saltern: {})", self.kind, self.option);
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason));
        };
        Ok(Slot { _permit: permit, _counted: API_BUSY.hold(self.kind) })
    }
}
