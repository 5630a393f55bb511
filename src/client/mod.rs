//! Connecting to a running master, as Salt's own tools do: the root key, the request port and the event sockets.

pub mod events;
pub mod jobs;
mod proof;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use zeromq::{ReqSocket, Socket, SocketRecv, SocketSend, ZmqError};

use self::events::Listener;
pub use self::jobs::{Answer, Client, Job, Started};
pub use self::proof::Proof;
use crate::config::Config;
use crate::document::{Document, Entries, Part, Spool, find};
use crate::events::{RELOAD_BEGUN, RELOAD_ENDED};
use crate::model::Packed;
use crate::model::pack::{Map, Verbatim};
use crate::store::lock;
use crate::wire::envelope::Envelope;
use crate::wire::reply::{NEXT, PIECE};

/// Longer than a request may wait in the master's queue by default.
const TIMEOUT: Duration = Duration::from_secs(60);

pub fn block_on<T>(work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime.map_err(|error| format!("cannot start the runtime: {error}"))?.block_on(work)
}

/// Waits for the runner, however long it takes. Gives the fields of its last event.
/// Unless it `waits`, gives the `tag` and `jid` at once.
pub async fn run_runner(
    config: &Config,
    proof: &Proof,
    function: &str,
    positional: &[u8],
    keywords: &[u8],
    timeout: Option<u32>,
    waits: bool,
) -> Result<Entries, String> {
    match proof {
        Proof::Key => drop(Listener::connect(config).await?),
        _ => require_master(config).await?,
    }
    let load = proof.request(config, "runner")?.with("fun", function).with("wait", waits);
    let load = load.with_some("timeout", timeout.map(i64::from));
    let load = load.with("arg", Verbatim(positional)).with("kwarg", Verbatim(keywords));
    let reply = ask_at_length(config, load).await?;
    let ending = reply.entries()?.unwrap_or_default();
    match (find(&ending, "success"), find(&ending, "tag")) {
        (Some(_), _) => Ok(ending),
        (None, Some(_)) if !waits => Ok(ending),
        (None, Some(_)) => Err("Salt's own master is running, and took the job; use salt-run".into()),
        (None, None) => Err(refusal(reply.load()?.get())),
    }
}

/// Waits for a runner, and gives its result or why it has none.
pub async fn call(config: &Config, proof: &Proof, function: &str, keywords: Map) -> Result<Part, String> {
    require_master(config).await?;
    let load = proof.request(config, "runner")?.with("fun", function).with("wait", true);
    let reply = ask_at_length(config, load.with("arg", Packed::EMPTY_ARRAY).with("kwarg", keywords)).await?;
    let ending = reply.entries()?.unwrap_or_default();
    for warning in find(&ending, "warnings").map(Document::load).transpose()?.iter().flat_map(|all| all.get().items()) {
        eprintln!("warning: {}", crate::model::text::sanitize(warning.str().unwrap_or_default()));
    }
    match (find(&ending, "return").map(Document::load).transpose()?, find(&ending, "retcode")) {
        (Some(result), None) => Ok(result),
        (Some(problem), Some(_)) => {
            let problem = problem.get().str().unwrap_or_default();
            Err(problem.split_once(&format!("{function}: ")).map_or(problem, |(_, cause)| cause).into())
        }
        (None, _) if find(&ending, "tag").is_some() => Err("Salt's own master is running, which cannot do this".into()),
        (None, _) => Err(format!("the master refused: {}", reason_in(reply.load()?.get()))),
    }
}

/// ZeroMQ would go on trying a port that nobody listens on.
pub async fn require_master(config: &Config) -> Result<(), String> {
    let address = request_port(config);
    let reached = tokio::net::TcpStream::connect(address).await;
    reached.map(drop).map_err(|error| format!("cannot reach the master at {address}: {error}; is it running?"))
}

/// Sends the daemon SIGHUP, and gives its packed report on a reload that began after that.
pub async fn reload(config: &Config) -> Result<Vec<u8>, String> {
    let mut events = Listener::connect(config).await?;
    // The signal would end Salt's own master.
    if !lock::is_held(&config.cachedir) {
        return Err(format!("no saltern daemon is running on the cachedir {}", config.cachedir.display()));
    }
    events.await_admission(config).await?;
    let signalled = rustix::process::kill_process(events.daemon()?, rustix::process::Signal::HUP);
    signalled.map_err(|error| format!("cannot signal the daemon: {error}; run this as root or {}", config.user))?;
    let mut has_begun = false;
    loop {
        let Some(event) = events.next(Instant::now() + Duration::from_secs(3600)).await? else { continue };
        has_begun |= event.tag() == RELOAD_BEGUN.as_bytes();
        if has_begun && event.tag() == RELOAD_ENDED.as_bytes() {
            return event.data().map(|data| Map::copy_of(&data, &[]).finish()).map_err(|error| error.to_string());
        }
    }
}

/// Who runs this command, as Salt's tools name them.
pub fn operator() -> String {
    let own_name = || match rustix::process::geteuid() {
        uid if uid.is_root() => "root".into(),
        uid => crate::host::user::own_name().unwrap_or_else(|_| format!("uid {}", uid.as_raw())),
    };
    sudo_user().unwrap_or_else(own_name)
}

fn sudo_user() -> Option<String> {
    std::env::var("SUDO_USER").ok().map(|name| format!("sudo_{name}"))
}

fn refusal(reply: Packed<'_>) -> String {
    format!("the master refused the job: {}", reason_in(reply))
}

fn reason_in(reply: Packed<'_>) -> &str {
    reply.get("error").and_then(|error| error.get("message")).unwrap_or(reply).str().unwrap_or("it gave no reason")
}

fn request_port(config: &Config) -> SocketAddr {
    let host = match config.interface {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        host => host,
    };
    SocketAddr::new(host, config.ret_port)
}

/// Waits for ever, for a reply of any size. A long one comes in pieces, which go to a temporary file.
async fn ask_at_length(config: &Config, load: Map) -> Result<Document, String> {
    let mut connection = Connection::open(request_port(config)).await?;
    let mut reply = checked(connection.exchange(Envelope::clear(load)).await?)?;
    if reply.get().get(PIECE).is_none() {
        return Ok(reply.into());
    }
    let mut spool = Spool::temporary();
    loop {
        let [piece, next] = [PIECE, NEXT].map(|name| reply.get().get(name).and_then(Packed::bytes));
        spool.add_piece(piece.ok_or_else(|| format!("the result broke off: {}", reason_in(reply.get())))?)?;
        let Some(next) = next else { return Ok(spool.joined()) };
        reply = checked(connection.exchange(next.to_vec()).await?)?;
    }
}

fn checked(reply: Vec<u8>) -> Result<Part, String> {
    Part::parse(reply).map_err(|error| format!("the master's reply is unreadable: {error}"))
}

struct Connection {
    socket: ReqSocket,
    address: SocketAddr,
}

impl Connection {
    async fn open(address: SocketAddr) -> Result<Self, String> {
        let mut connection = Connection { socket: ReqSocket::new(), address };
        connection.socket.connect(&format!("tcp://{address}")).await.map_err(|error| connection.fault(error))?;
        Ok(connection)
    }

    async fn exchange(&mut self, request: Vec<u8>) -> Result<Vec<u8>, String> {
        self.socket.send(request.into()).await.map_err(|error| self.fault(error))?;
        Ok(self.socket.recv().await.map_err(|error| self.fault(error))?.into_vec().concat())
    }

    fn fault(&self, error: ZmqError) -> String {
        format!("cannot talk to the master at {}: {error}", self.address)
    }
}

async fn ask(config: &Config, load: Map, time_limit: Duration) -> Result<Vec<u8>, String> {
    let address = request_port(config);
    let exchange = async { Connection::open(address).await?.exchange(Envelope::clear(load)).await };
    match tokio::time::timeout(time_limit, exchange).await {
        Ok(reply) => reply,
        Err(_) => Err(format!("the master at {address} did not answer in {} s", time_limit.as_secs())),
    }
}
