//! Ctrl-C as an ordinary error, so that long loops can stop and keep what is finished.

use std::sync::{
    Arc, LazyLock, Once,
    atomic::{AtomicBool, Ordering},
};

use signal_hook::{consts::SIGINT, flag};

use crate::{Error, Result};

static PRESSED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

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

pub fn check() -> Result<()> {
    if PRESSED.load(Ordering::Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
}
