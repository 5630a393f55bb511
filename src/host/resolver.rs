//! The addresses of a name, from the hosts file and DNS, within a time limit.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use dns_lookup::{AddrInfoHints, LookupErrorKind};

/// A look-up cannot be cancelled, so one that is given up on keeps its thread until the resolver gives up too.
const MOST_LOOKUPS: usize = 256;

/// Each look-up under way holds a clone.
static UNDER_WAY: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

/// The version of IP whose addresses are wanted.
#[derive(Clone, Copy)]
pub enum Family {
    V4,
    V6,
}

/// Why a name has no answer.
#[derive(Debug, PartialEq)]
pub enum Error {
    Time,
    Other(String),
}

/// Empty if the name is known to have no such address.
pub fn addresses(name: &str, family: Family, time: Duration) -> Result<Vec<IpAddr>, Error> {
    if name.contains('\0') {
        return Err(Error::Other("the name holds a NUL character".into()));
    }
    let name = name.to_owned();
    let ticket = Arc::clone(&UNDER_WAY);
    if Arc::strong_count(&ticket) > MOST_LOOKUPS + 1 {
        return Err(Error::Other(format!("{MOST_LOOKUPS} look-ups are still waiting for the name server")));
    }
    let (sender, receiver) = mpsc::sync_channel(1);
    let work = move || {
        let _ticket = ticket;
        sender.send(look_up(&name, family))
    };
    std::thread::Builder::new().spawn(work).map_err(|error| Error::Other(error.to_string()))?;
    receiver.recv_timeout(time).map_err(|_| Error::Time)?
}

/// The standard library's look-up takes no family, and does not tell a missing name from a failing server.
fn look_up(name: &str, family: Family) -> Result<Vec<IpAddr>, Error> {
    let address = match family {
        Family::V4 => libc::AF_INET,
        Family::V6 => libc::AF_INET6,
    };
    let hints = AddrInfoHints { address, socktype: libc::SOCK_STREAM, ..AddrInfoHints::default() };
    match dns_lookup::getaddrinfo(Some(name), None, Some(hints)) {
        Ok(entries) => Ok(entries.flatten().map(|entry| entry.sockaddr.ip()).collect()),
        Err(error) if matches!(error.kind(), LookupErrorKind::NoName | LookupErrorKind::NoData) => Ok(Vec::new()),
        // Our callers say themselves what has failed.
        Err(error) => Err(Error::Other(error.to_string().replace("failed to lookup address information: ", ""))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn localhost_has_the_loopback_address() {
        assert_eq!(addresses("localhost", Family::V4, Duration::MAX).unwrap()[0], IpAddr::from([127, 0, 0, 1]));
    }
}
