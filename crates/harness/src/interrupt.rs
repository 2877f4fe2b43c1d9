//! Ctrl-C and SIGTERM as an ordinary error, so that long loops can stop and keep what is finished.

use std::{
    sync::{
        Arc, LazyLock, Once,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
    iterator::Signals,
    low_level,
};

use crate::{Error, Result};

/// After SIGTERM. Nobody is there to press again, and `timeout` sends it twice at once, so a second one means nothing.
const TIME_TO_STOP: Duration = Duration::from_secs(10);

static PRESSED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static TERMINATED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static CHECKS: AtomicU64 = AtomicU64::new(0);

/// From now on either signal makes [`check`] fail. A second Ctrl-C ends the process, and so does SIGTERM in time.
pub fn watch() {
    // A second pair of handlers would take the first press for the second.
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // If these fail, the signal keeps its default effect.
        let _ = flag::register_conditional_default(SIGINT, PRESSED.clone())
            .and_then(|_| flag::register(SIGINT, PRESSED.clone()));
        let _ = watch_termination();
    });
}

fn watch_termination() -> std::io::Result<()> {
    let mut signals = Signals::new([SIGTERM])?;
    thread::spawn(move || {
        signals.forever().next();
        thread::sleep(TIME_TO_STOP);
        low_level::emulate_default_handler(SIGTERM)
    });
    flag::register(SIGTERM, TERMINATED.clone()).map(drop)
}

/// How often [`check`] has been called. While this grows, work is advancing.
pub fn checks() -> u64 {
    CHECKS.load(Ordering::Relaxed)
}

/// Whether [`check`] would fail. It does not count as progress.
pub fn is_pending() -> bool {
    PRESSED.load(Ordering::Relaxed) || TERMINATED.load(Ordering::Relaxed)
}

/// What a shell gives a process that the signal has ended.
pub fn exit_code() -> u8 {
    128 + if TERMINATED.load(Ordering::Relaxed) { SIGTERM } else { SIGINT } as u8
}

pub fn check() -> Result<()> {
    CHECKS.fetch_add(1, Ordering::Relaxed);
    if is_pending() { Err(Error::Interrupted) } else { Ok(()) }
}
