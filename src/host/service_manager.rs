//! systemd's notification socket. Without `NOTIFY_SOCKET` every message goes nowhere.

use std::ffi::OsString;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use rustix::net::{SendFlags, send};
use rustix::time::{ClockId, clock_gettime};

/// The connection to systemd, if there is one.
pub struct ServiceManager(Option<UnixDatagram>);

impl ServiceManager {
    /// Call it before giving up root: `user` may not be able to reach the socket.
    pub fn connect() -> Self {
        let connect = |name: OsString| -> io::Result<_> {
            let address = match name.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name),
                None => SocketAddr::from_pathname(&name),
            };
            let socket = UnixDatagram::unbound()?;
            socket.connect_addr(&address?)?;
            socket.set_write_timeout(Some(Duration::from_secs(5)))?;
            Ok(socket)
        };
        let socket = std::env::var_os("NOTIFY_SOCKET").map(connect).transpose();
        ServiceManager(socket.inspect_err(|error| tracing::warn!("Cannot use NOTIFY_SOCKET: {error}")).ok().flatten())
    }

    /// The time within which [`ServiceManager::alive`] is expected, if it is.
    pub fn watchdog(&self) -> Option<Duration> {
        let is_for_us = std::env::var("WATCHDOG_PID").ok().is_none_or(|pid| pid == std::process::id().to_string());
        let period = std::env::var("WATCHDOG_USEC").ok()?.parse().ok().filter(|&period| period > 0)?;
        (is_for_us && self.0.is_some()).then(|| Duration::from_micros(period))
    }

    /// `status` is one line for `systemctl status`.
    pub fn ready(&self, status: &str) {
        self.send(&format!("READY=1\nSTATUS={}", status.lines().next().unwrap_or_default()));
    }

    pub fn reloading(&self) {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        self.send(&format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
    }

    /// Never waits: the next one follows soon.
    pub fn alive(&self) {
        _ = self.0.as_ref().map(|socket| send(socket, b"WATCHDOG=1", SendFlags::DONTWAIT));
    }

    pub fn stopping(&self) {
        self.send("STOPPING=1");
    }

    fn send(&self, message: &str) {
        if let Some(Err(error)) = self.0.as_ref().map(|socket| socket.send(message.as_bytes())) {
            tracing::warn!("Cannot notify systemd: {error}");
        }
    }
}
