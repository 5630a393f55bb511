//! Puts off the signals that would end a command, while it has files in a state that it must not leave.

use std::sync::atomic::{AtomicBool, Ordering};

const SIGNALS: [libc::c_int; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];

static HAS_COME: AtomicBool = AtomicBool::new(false);

/// Until it is dropped, such a signal is only noted. It holds the earlier handlers.
pub struct Interrupts([libc::sighandler_t; SIGNALS.len()]);

impl Interrupts {
    pub fn put_off() -> Self {
        extern "C" fn note(_: libc::c_int) {
            HAS_COME.store(true, Ordering::Relaxed);
        }
        Interrupts(SIGNALS.map(|signal| {
            let earlier = handle(signal, note as extern "C" fn(libc::c_int) as libc::sighandler_t);
            // As under `nohup`.
            if earlier == libc::SIG_IGN {
                handle(signal, earlier);
            }
            earlier
        }))
    }

    pub fn has_come(&self) -> bool {
        HAS_COME.load(Ordering::Relaxed)
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        SIGNALS.into_iter().zip(self.0).for_each(|(signal, earlier)| _ = handle(signal, earlier));
    }
}

#[allow(unsafe_code)]
fn handle(signal: libc::c_int, handler: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: the handler is one that was in place before, or one that only stores to an atomic.
    unsafe { libc::signal(signal, handler) }
}
