//! Giving memory back to the system. glibc keeps what is freed below anything that is still in use.

use std::time::Duration;

use parking_lot::Mutex;

use super::usage::{anonymous_bytes, cpu_time};

/// CPU time between two calls below which a burst is over.
const QUIET: Duration = Duration::from_millis(30);
/// CPU time that is worth tidying up after, and that after which it is done even under load.
const LITTLE: Duration = Duration::from_millis(50);
const MUCH: Duration = Duration::from_secs(30);
/// Growth after which it is done too. Each of glibc's heaps would keep as much as it has ever held at once.
const GROWTH_BYTES: u64 = 8 << 20;

/// CPU times, and the least memory that was seen since the last release.
struct Marks {
    called: Duration,
    released: Duration,
    least_bytes: u64,
}

/// Call it about once a second.
pub fn release_after_bursts() {
    static MARKS: Mutex<Marks> = Mutex::new(Marks { called: Duration::ZERO, released: Duration::ZERO, least_bytes: 0 });
    let memory = || anonymous_bytes(std::process::id()).unwrap_or_default();
    let mut marks = MARKS.lock();
    let (now, bytes) = (cpu_time(), memory());
    let is_quiet = now - std::mem::replace(&mut marks.called, now) < QUIET;
    marks.least_bytes = marks.least_bytes.min(bytes);
    if now - marks.released >= if is_quiet { LITTLE } else { MUCH } || bytes - marks.least_bytes > GROWTH_BYTES {
        release();
        let now = cpu_time();
        *marks = Marks { called: now, released: now, least_bytes: memory() };
    }
}

#[allow(unsafe_code)]
fn release() {
    // SAFETY: it takes a number, and locks each heap as `free` does.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}
