//! Giving memory back to the system. glibc keeps what is freed below anything that is still in use.

use std::time::Duration;

use parking_lot::Mutex;

use super::usage::cpu_time;

/// CPU time between two calls below which a burst is over.
const QUIET: Duration = Duration::from_millis(30);
/// CPU time that is worth tidying up after, and that after which it is done even under load.
const LITTLE: Duration = Duration::from_millis(50);
const MUCH: Duration = Duration::from_secs(30);

/// Call it about once a second.
pub fn release_after_bursts() {
    static LAST_CALL_AND_RELEASE: Mutex<(Duration, Duration)> = Mutex::new((Duration::ZERO, Duration::ZERO));
    let (now, (called, released)) = (cpu_time(), &mut *LAST_CALL_AND_RELEASE.lock());
    let is_quiet = now - std::mem::replace(called, now) < QUIET;
    if now - *released >= if is_quiet { LITTLE } else { MUCH } {
        release();
        *released = cpu_time();
        *called = *released;
    }
}

#[allow(unsafe_code)]
fn release() {
    // SAFETY: it takes a number, and locks each heap as `free` does.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}
