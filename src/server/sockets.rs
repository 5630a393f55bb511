//! Taking the two ports and the files in `sock_dir`.

use std::fs::{self, Permissions};
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket, UnixListener};

use super::api::ApiPort;
use crate::config::Config;
use crate::wire::event::{LISTEN_SOCKET, SEND_SOCKET};

/// Salt's client takes the master for down unless this exists. It never opens it.
const SIGN_OF_LIFE: &str = "publish_pull.ipc";
/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
/// The most that Linux takes.
const MAX_KEEPALIVE_SECONDS: usize = 32_767;
const KEEPALIVE_PROBES: u32 = 4;

/// Bound, so that it needs no more privileges, but not yet listening.
pub(super) struct Port {
    socket: TcpSocket,
    name: String,
}

pub struct Ports {
    pub(super) publish: Port,
    pub(super) requests: Port,
    pub(super) metrics: Option<Port>,
    pub(super) api: Vec<ApiPort>,
}

/// Removes the files when it is dropped.
pub struct SocketFiles(PathBuf);

impl Ports {
    pub fn bind(config: &Config) -> Result<Ports, String> {
        let of_salt = |option, port| Port::bind(config, option, SocketAddr::new(config.interface, port));
        Ok(Ports {
            publish: of_salt("publish_port", config.publish_port)?,
            requests: of_salt("ret_port", config.ret_port)?,
            metrics: config.metrics.map(|address| Port::bind(config, "saltern: metrics", address)).transpose()?,
            api: config
                .api
                .endpoints
                .iter()
                .map(|endpoint| ApiPort::bind(config, endpoint))
                .collect::<Result<_, _>>()?,
        })
    }
}

impl Port {
    pub(super) fn bind(config: &Config, option: &str, address: SocketAddr) -> Result<Port, String> {
        let name = format!("{address} ({option})");
        let bind = || -> io::Result<_> {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            if config.ipv6 && address.is_ipv6() {
                // Whatever the system's default, `::` then serves IPv4 too.
                sockopt::set_ipv6_v6only(&socket, false)?;
            }
            socket.set_reuseaddr(true)?;
            // Connections inherit these.
            socket.set_nodelay(true)?;
            socket.set_keepalive(true)?;
            let idle = Duration::from_secs(config.limits.keepalive_seconds.min(MAX_KEEPALIVE_SECONDS) as u64);
            sockopt::set_tcp_keepidle(&socket, idle)?;
            sockopt::set_tcp_keepintvl(&socket, (idle / KEEPALIVE_PROBES).max(Duration::from_secs(1)))?;
            // It ends the probes, and also the wait for a reply to be acknowledged, during which there are none.
            sockopt::set_tcp_user_timeout(&socket, 2 * idle.as_millis() as u32)?;
            socket.bind(address).map(|()| socket)
        };
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::AddrInUse if option.starts_with("rest_") => {
                format!("cannot listen on {name}: {error}; is salt-api still running?")
            }
            io::ErrorKind::AddrInUse => {
                format!("cannot listen on {name}: {error}; is salt-master, or a process it left behind, still running?")
            }
            _ => format!("cannot listen on {name}: {error}"),
        };
        Ok(Port { socket: bind().map_err(failed)?, name })
    }

    pub(super) fn listen(self) -> Result<TcpListener, String> {
        self.socket.listen(BACKLOG).map_err(|error| format!("cannot listen on {}: {error}", self.name))
    }
}

impl SocketFiles {
    /// With the sockets for listeners and for senders.
    pub(super) fn create(sock_dir: &Path) -> Result<(SocketFiles, UnixListener, UnixListener), String> {
        if std::os::unix::net::UnixStream::connect(sock_dir.join(SEND_SOCKET)).is_ok() {
            return Err(format!("another master is using the sock_dir {}", sock_dir.display()));
        }
        let files = SocketFiles(sock_dir.to_owned());
        files.remove();
        let failed = |name: &str, error| format!("cannot create {}: {error}", sock_dir.join(name).display());
        let listen = |name| {
            let path = sock_dir.join(name);
            let listener = UnixListener::bind(&path).map_err(|error| failed(name, error))?;
            fs::set_permissions(path, Permissions::from_mode(0o600)).map_err(|error| failed(name, error))?;
            Ok::<_, String>(listener)
        };
        let sign = fs::File::create(sock_dir.join(SIGN_OF_LIFE));
        sign.and_then(|sign| sign.set_permissions(Permissions::from_mode(0o600)))
            .map_err(|error| failed(SIGN_OF_LIFE, error))?;
        Ok((files, listen(LISTEN_SOCKET)?, listen(SEND_SOCKET)?))
    }

    fn remove(&self) {
        // What is left in the way is reported when its name is taken again.
        [SIGN_OF_LIFE, LISTEN_SOCKET, SEND_SOCKET].iter().for_each(|name| _ = fs::remove_file(self.0.join(name)));
    }
}

impl Drop for SocketFiles {
    fn drop(&mut self) {
        self.remove();
    }
}
