//! The HTTP API, which stands in for `salt-api`.

mod clients;
mod connection;
mod cors;
mod event_texts;
mod events;
mod exchange;
mod files;
mod forge;
mod formats;
mod hook;
mod long_replies;
mod lowstate;
mod pacing;
mod reply;
mod resources;
mod routes;
mod sessions;
mod tls;
mod websocket;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, SystemTime};

use hyper::StatusCode;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::event_texts::EventTexts;
use self::reply::ApiError;
use self::tls::Tls;
use crate::config::Config;
use crate::config::api::{Endpoint, Module};
use crate::dispatch::Dispatcher;
use crate::host::resolver::{self, Family};
use crate::net::admission::Admission;
use crate::net::byte_pool::BytePool;
use crate::net::port::Port;
use crate::util::metrics::{API_BUSY, Counted, LIMIT_HITS};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);

/// What the API's ports share. Without a port there is none.
pub struct Api {
    started: SystemTime,
    pub admission: Arc<Admission>,
    time_limit: Duration,
    bodies: BytePool,
    calls: Slots,
    streams: Slots,
    /// How many long replies are being turned into text.
    long_replies: Arc<Semaphore>,
    event_texts: EventTexts,
    requests: AtomicU64,
    certificates: Mutex<Vec<Arc<Tls>>>,
}

/// A port with its certificate, both taken while the daemon is still root.
pub struct ApiPort {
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
    pub fn new(config: &Config, descriptors: usize) -> Option<Arc<Api>> {
        if config.api.endpoints.is_empty() {
            return None;
        }
        routes::start_counters_at_zero();
        let limits = &config.limits;
        let time_limit = limits.api_seconds;
        Some(Arc::new(Api {
            started: SystemTime::now(),
            admission: Admission::new(limits.api_connections.min(descriptors / 4), descriptors),
            time_limit,
            bodies: BytePool::new("api_body_bytes", limits.api_body_bytes, time_limit),
            calls: Slots::new("call", "api_calls", limits.api_calls),
            streams: Slots::new("stream", "api_streams", limits.api_streams),
            long_replies: Arc::new(Semaphore::new(limits.api_slots)),
            event_texts: EventTexts::new(),
            requests: AtomicU64::default(),
            certificates: Mutex::default(),
        }))
    }
}

impl ApiPort {
    pub fn bind(config: &Config, endpoint: &Endpoint) -> Result<Self, String> {
        let address = SocketAddr::new(address_of(endpoint)?, endpoint.port);
        Ok(ApiPort {
            module: endpoint.module,
            tls: Tls::open(endpoint)?.map(Arc::new),
            port: Port::bind(config, endpoint.module.name(), address)?,
        })
    }
}

impl Api {
    pub fn start(self: &Arc<Self>, dispatcher: &Arc<Dispatcher>, ports: Vec<ApiPort>) -> Result<(), String> {
        for ApiPort { module, port, tls } in ports {
            self.certificates.lock().extend(tls.clone());
            let listener = connection::Listener { dispatcher: dispatcher.clone(), api: self.clone(), module, tls };
            tokio::spawn(Arc::new(listener).accept(port.listen()?));
        }
        Ok(())
    }

    /// Reads the API's certificates again. Says of each that cannot be used why the old one stays.
    pub fn renew_certificates(&self, config: &Config) -> Vec<String> {
        let certificates = self.certificates.lock().clone();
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
