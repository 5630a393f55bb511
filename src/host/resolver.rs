//! The addresses of a name, from the hosts file and DNS, within a time limit.

use std::ffi::{CStr, CString};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

/// A look-up cannot be cancelled, so one that is given up on keeps its thread until the resolver gives up too.
const MOST_LOOKUPS: usize = 256;

/// Each look-up under way holds a clone.
static UNDER_WAY: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

#[derive(Clone, Copy)]
pub enum Family {
    V4,
    V6,
}

#[derive(Debug, PartialEq)]
pub enum Error {
    Time,
    Other(String),
}

/// Empty if the name is known to have no such address.
pub fn addresses(name: &str, family: Family, time: Duration) -> Result<Vec<IpAddr>, Error> {
    let name = CString::new(name).map_err(|_| Error::Other("the name holds a NUL character".into()))?;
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
#[allow(unsafe_code)]
fn look_up(name: &CStr, family: Family) -> Result<Vec<IpAddr>, Error> {
    // SAFETY: all zeroes is the empty `addrinfo`.
    let mut hints: libc::addrinfo = unsafe { std::mem::zeroed() };
    hints.ai_socktype = libc::SOCK_STREAM;
    hints.ai_family = match family {
        Family::V4 => libc::AF_INET,
        Family::V6 => libc::AF_INET6,
    };
    let mut list = std::ptr::null_mut();
    // SAFETY: each pointer is valid for the call, and the service may be null.
    match unsafe { libc::getaddrinfo(name.as_ptr(), std::ptr::null(), &hints, &mut list) } {
        0 => {}
        libc::EAI_NONAME | libc::EAI_NODATA => return Ok(Vec::new()),
        // SAFETY: the message is a static C string.
        code => return Err(Error::Other(unsafe { CStr::from_ptr(libc::gai_strerror(code)) }.to_string_lossy().into())),
    }
    let (mut found, mut next) = (Vec::new(), list);
    // SAFETY: the list is valid until it is freed, and each entry's address is of the family that was asked for.
    unsafe {
        while let Some(entry) = next.as_ref() {
            found.push(match family {
                Family::V4 => (*entry.ai_addr.cast::<libc::sockaddr_in>()).sin_addr.s_addr.to_ne_bytes().into(),
                Family::V6 => (*entry.ai_addr.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr.into(),
            });
            next = entry.ai_next;
        }
        libc::freeaddrinfo(list);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn localhost_has_the_loopback_address() {
        assert_eq!(addresses("localhost", Family::V4, Duration::MAX).unwrap()[0], IpAddr::from([127, 0, 0, 1]));
    }
}
