//! Binding a TCP port, with the socket options that its connections inherit.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpSocket};

use crate::config::Config;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
/// The most that Linux takes.
const MAX_KEEPALIVE: Duration = Duration::from_secs(32_767);
const KEEPALIVE_PROBES: u32 = 4;

/// Bound, so that it needs no more privileges, but not yet listening.
pub struct Port {
    socket: TcpSocket,
    name: String,
}

impl Port {
    pub fn bind(config: &Config, option: &str, address: SocketAddr) -> Result<Port, String> {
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
            let idle = config.limits.keepalive_seconds.min(MAX_KEEPALIVE);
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

    pub fn listen(self) -> Result<TcpListener, String> {
        self.socket.listen(BACKLOG).map_err(|error| format!("cannot listen on {}: {error}", self.name))
    }
}
