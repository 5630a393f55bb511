//! What the C libraries need before their first use.

/// Call first in `main`, while the process has one thread.
pub fn init() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    keep_to_built_in_name_services();
    #[cfg(target_env = "gnu")]
    limit_heaps();
    fill_in_home();
}

/// glibc makes up to eight heaps for each core, and each keeps what it once held. Short-lived threads, such as those
/// of fetches, would in time fill them all.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn limit_heaps() {
    let heaps = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(16));
    // SAFETY: it takes two numbers, and there is no other thread yet.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, heaps as libc::c_int) };
}

/// systemd gives root no `HOME`, and libgit2 has no other way to find `~/.gitconfig`.
#[allow(unsafe_code)]
fn fill_in_home() {
    if std::env::var_os("HOME").is_none()
        && let Some(home) = std::env::home_dir()
    {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var("HOME", home) };
    }
}

/// A static glibc would load the modules that `nsswitch.conf` names, and crash in those built for another glibc.
#[cfg(all(target_env = "gnu", any(test, target_feature = "crt-static")))]
#[allow(unsafe_code)]
fn keep_to_built_in_name_services() {
    use std::ffi::{c_char, c_int};

    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, master: *const c_char) -> c_int;
    }
    let local = [c"passwd", c"group", c"initgroups", c"services", c"protocols"].map(|database| (database, c"files"));
    for (database, master) in local.into_iter().chain([(c"hosts", c"files dns")]) {
        // SAFETY: both are static C strings. The call fails only for a database that this glibc never consults.
        unsafe { __nss_configure_lookup(database.as_ptr(), master.as_ptr()) };
    }
}

#[cfg(all(test, target_env = "gnu"))]
mod tests {
    use std::net::ToSocketAddrs;

    #[test]
    fn names_in_the_hosts_file_still_resolve() {
        super::keep_to_built_in_name_services();
        assert!(("localhost", 1).to_socket_addrs().unwrap().next().unwrap().ip().is_loopback());
    }
}
