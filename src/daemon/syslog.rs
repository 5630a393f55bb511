//! Sends the log's lines to a syslog daemon, as Python's `SysLogHandler` does.

use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use crate::config::log::{Syslog, SyslogAddress};

/// Whoever logs waits for the syslog daemon, so one that is stuck or away is left alone for a while.
const PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_secs(10);
/// What fits into one UDP packet.
const MAX_LINE_BYTES: usize = 65_000;

/// A connection to syslog, which is made again when it fails.
pub struct SyslogSender {
    settings: Syslog,
    connection: Option<Connection>,
    last_failure: Option<Instant>,
}

enum Connection {
    Socket(UnixDatagram),
    Udp(UdpSocket),
    Tcp(TcpStream),
}

impl SyslogSender {
    /// Also gives the error if syslog cannot be reached now.
    pub fn new(settings: &Syslog) -> (Self, Option<io::Error>) {
        let mut sender = SyslogSender { settings: settings.clone(), connection: None, last_failure: None };
        let error = Connection::open(&settings.address).map(|opened| sender.connection = Some(opened)).err();
        (sender, error)
    }

    /// `severity` is syslog's number for the level. An `Err` starts a pause, in which lines are dropped.
    pub fn send(&mut self, severity: u8, line: &str) -> io::Result<()> {
        if self.last_failure.is_some_and(|time| time.elapsed() < PAUSE) {
            return Ok(());
        }
        let line = &line[..line.floor_char_boundary(MAX_LINE_BYTES)];
        let message = format!("<{}>{line}\0", self.settings.facility << 3 | severity);
        // A daemon that has restarted needs a new connection.
        if self.connection.as_mut().is_some_and(|connection| connection.send(message.as_bytes()).is_ok()) {
            return Ok(());
        }
        self.connection = None;
        let opened = Connection::open(&self.settings.address);
        let sent = opened.and_then(|opened| self.connection.insert(opened).send(message.as_bytes()));
        self.last_failure = sent.is_err().then(Instant::now);
        sent
    }
}

impl Connection {
    fn open(address: &SyslogAddress) -> io::Result<Connection> {
        let resolve = |host: &str, port: u16| {
            (host, port).to_socket_addrs()?.next().ok_or_else(|| io::Error::other("the name has no address"))
        };
        Ok(match address {
            SyslogAddress::Socket(path) => {
                let socket = UnixDatagram::unbound()?;
                socket.set_write_timeout(Some(PATIENCE))?;
                socket.connect(path)?;
                Connection::Socket(socket)
            }
            SyslogAddress::Udp(host, port) => {
                let address = resolve(host, *port)?;
                let socket = match address {
                    SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?,
                    SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?,
                };
                socket.connect(address)?;
                Connection::Udp(socket)
            }
            SyslogAddress::Tcp(host, port) => {
                let stream = TcpStream::connect_timeout(&resolve(host, *port)?, PATIENCE)?;
                stream.set_write_timeout(Some(PATIENCE))?;
                Connection::Tcp(stream)
            }
        })
    }

    fn send(&mut self, message: &[u8]) -> io::Result<()> {
        match self {
            Connection::Socket(socket) => socket.send(message).map(drop),
            Connection::Udp(socket) => socket.send(message).map(drop),
            Connection::Tcp(stream) => stream.write_all(message),
        }
    }
}
