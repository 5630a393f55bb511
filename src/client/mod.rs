//! Connecting to a running master, as Salt's own tools do: the root key, the request port and the event sockets.

pub mod events;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use zeromq::{ReqSocket, Socket, SocketRecv, SocketSend, ZmqError};

use self::events::Listener;
use crate::config::Config;
use crate::model::pack::{Map, Pack, Verbatim};
use crate::model::{Fields, Packed, Secret};
use crate::services::jobs::gather::Gathering;
use crate::store::operator::RootKeyFile;
use crate::wire::envelope::Envelope;

/// Longer than a request may wait in the master's queue by default.
const PUBLISH_PATIENCE: Duration = Duration::from_secs(60);

/// The packed fields hold what Salt's client would send.
pub struct Job<'j> {
    pub target: Vec<u8>,
    pub target_type: &'j str,
    pub function: &'j str,
    pub arguments: Vec<u8>,
}

pub struct Client<'c> {
    config: &'c Config,
    listener: Listener,
}

pub struct Published {
    pub jid: String,
    minions: Vec<String>,
    missing: Vec<String>,
}

impl<'c> Client<'c> {
    /// Listens from now on, so that no return is missed.
    pub async fn connect(config: &'c Config) -> Result<Self, String> {
        Ok(Client { config, listener: Listener::connect(config).await? })
    }

    /// `None` if the target matches no minion.
    pub async fn publish(&self, job: &Job<'_>) -> Result<Option<Published>, String> {
        let load = authorized(self.config, "publish")?
            .with("tgt", Verbatim(&job.target))
            .with("tgt_type", job.target_type)
            .with("fun", job.function)
            .with("arg", Verbatim(&job.arguments))
            .with("ret", "")
            .with("jid", "");
        let reply = ask(self.config, load, PUBLISH_PATIENCE).await?;
        let reply = Packed::parse(&reply).map_err(|error| format!("the master's reply is unreadable: {error}"))?;
        let load = reply.get("load").ok_or_else(|| refusal(reply))?;
        if let Some(warning) = load.get("warning").and_then(Packed::str) {
            eprintln!("warning: {}", crate::model::text::harmless(warning));
        }
        let names = |field| {
            load.get(field).into_iter().flat_map(Packed::items).filter_map(Packed::str).map(String::from).collect()
        };
        let jid = load.get("jid").and_then(Packed::str);
        Ok(jid.map(|jid| Published { jid: jid.into(), minions: names("minions"), missing: names("missing") }))
    }

    /// Shows each return as it comes, and gives the minions that never answered.
    pub async fn gather(
        &mut self,
        job: Published,
        timeout: Duration,
        mut show: impl FnMut(&str, &Fields<'_>) -> Result<(), String>,
    ) -> Result<Vec<String>, String> {
        let mut gathering = Gathering::new(job.jid.clone(), job.minions, job.missing, Instant::now(), timeout);
        while !gathering.is_complete() {
            // Events that have arrived come before the deadline, however long printing has kept us.
            match self.listener.next(gathering.deadline()).await? {
                Some(event) => gathering.take(&event, Instant::now()).map_or(Ok(()), |(id, data)| show(id, &data))?,
                None => {
                    let Some(target) = gathering.worth_asking() else { break };
                    let (target, arguments) = (target[..].packed(), [&job.jid][..].packed());
                    let enquiry = Job { target, target_type: "list", function: "saltutil.find_job", arguments };
                    let enquiry = self.publish(&enquiry).await?.map(|enquiry| enquiry.jid);
                    gathering.asked(enquiry, Instant::now(), self.config.gather_job_timeout);
                }
            }
        }
        Ok(gathering.silent())
    }
}

/// Waits for the runner, however long it takes. Gives the packed fields of its last event.
/// Unless it `waits`, gives the `tag` and `jid` at once.
pub async fn run_runner(
    config: &Config,
    function: &str,
    positional: &[u8],
    keywords: &[u8],
    timeout: Option<u32>,
    waits: bool,
) -> Result<Vec<u8>, String> {
    // ZeroMQ would go on trying a port that nobody listens on; this socket says at once that the master is down.
    drop(Listener::connect(config).await?);
    let load = authorized(config, "runner")?.with("fun", function).with("wait", waits);
    let load = load.with_some("timeout", timeout.map(i64::from));
    let load = load.with("arg", Verbatim(positional)).with("kwarg", Verbatim(keywords));
    let ending = ask(config, load, Duration::MAX).await?;
    let reply = Packed::parse(&ending).map_err(|error| format!("the master's reply is unreadable: {error}"))?;
    match reply.get("success") {
        Some(_) => Ok(ending),
        None if !waits && reply.get("tag").is_some() => Ok(ending),
        None if reply.get("tag").is_some() => {
            Err("Salt's own master is running, and took the job; use salt-run".into())
        }
        None => Err(refusal(reply)),
    }
}

/// The start of a request that proves itself with the root key, or that of a user of `publisher_acl`.
fn authorized(config: &Config, command: &str) -> Result<Map, String> {
    let read = |user: &str| RootKeyFile::new(&config.cachedir, user).read().map_err(|error| error.to_string());
    let request = |user: &str, key: Secret| {
        Map::new().with("cmd", command).with("user", user).with("key", &*String::from_utf8_lossy(key.expose()))
    };
    if !rustix::process::geteuid().is_root() && !config.publisher_acl.users.is_empty() {
        let name = crate::host::user::own_name()?;
        if let Some(key) = read(&name)?.filter(|_| name != config.user) {
            return Ok(request(&name, key));
        }
    }
    let key = read(&config.user)?;
    let key = key.ok_or_else(|| format!("there is no root key in {}", config.cachedir.display()))?;
    let own_name = if rustix::process::geteuid().is_root() { "root" } else { &config.user };
    let user = std::env::var("SUDO_USER").map_or_else(|_| own_name.into(), |name| format!("sudo_{name}"));
    Ok(request(&user, key))
}

fn refusal(reply: Packed<'_>) -> String {
    let reason = reply.get("error").and_then(|error| error.get("message")).unwrap_or(reply).str();
    format!("the master refused the job: {}", reason.unwrap_or("it gave no reason"))
}

async fn ask(config: &Config, load: Map, patience: Duration) -> Result<Vec<u8>, String> {
    let host = match config.interface {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        host => host,
    };
    let address = SocketAddr::new(host, config.ret_port);
    let exchange = async {
        let mut socket = ReqSocket::new();
        socket.connect(&format!("tcp://{address}")).await?;
        socket.send(Envelope::clear(load).into()).await?;
        Ok::<_, ZmqError>(socket.recv().await?.into_vec().concat())
    };
    match tokio::time::timeout(patience, exchange).await {
        Ok(reply) => reply.map_err(|error| format!("cannot talk to the master at {address}: {error}")),
        Err(_) => Err(format!("the master at {address} did not answer in {} s", patience.as_secs())),
    }
}
