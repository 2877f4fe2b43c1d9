//! Ctrl-C as an ordinary error, so that long loops can stop and keep what is finished.

use std::sync::{
    Arc, LazyLock, Once,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use signal_hook::{consts::SIGINT, flag};

use crate::{Error, Result};

static PRESSED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static CHECKS: AtomicU64 = AtomicU64::new(0);

/// From now on the first Ctrl-C makes [`check`] fail, and a second ends the process.
pub fn watch() {
    // A second pair of handlers would take the first press for the second.
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // If this fails, Ctrl-C keeps its default effect.
        let _ = flag::register_conditional_default(SIGINT, PRESSED.clone())
            .and_then(|_| flag::register(SIGINT, PRESSED.clone()));
    });
}

/// How often [`check`] has been called. While this grows, work is advancing.
pub fn checks() -> u64 {
    CHECKS.load(Ordering::Relaxed)
}

/// Whether [`check`] would fail. It does not count as progress.
pub fn is_pending() -> bool {
    PRESSED.load(Ordering::Relaxed)
}

pub fn check() -> Result<()> {
    CHECKS.fetch_add(1, Ordering::Relaxed);
    if is_pending() { Err(Error::Interrupted) } else { Ok(()) }
}
