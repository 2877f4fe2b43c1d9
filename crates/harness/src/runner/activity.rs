//! Progress and Ctrl-C during one long piece of work, such as a check on the emulator.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use super::Observer;
use crate::{Result, gpu, interrupt};

const POLL: Duration = Duration::from_millis(100);
const FIRST_NOTE: Duration = Duration::from_secs(2);
const BETWEEN_NOTES: Duration = Duration::from_secs(5);

/// Says now and then what is taking so long. After Ctrl-C it fails, whatever became of the work.
pub fn announce<T>(observer: &dyn Observer, what: &str, work: impl FnOnce() -> T) -> Result<T> {
    let (finished, unfinished) = mpsc::channel::<()>();
    let began = Instant::now();
    let outcome = thread::scope(|scope| {
        scope.spawn(move || {
            let mut next_note = FIRST_NOTE;
            while unfinished.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                if interrupt::is_pending() {
                    gpu::emulator::abandon_launches();
                } else if began.elapsed() >= next_note {
                    observer.still_busy(what, began.elapsed().as_secs());
                    next_note = began.elapsed() + BETWEEN_NOTES;
                }
            }
        });
        // It is dropped on a panic too.
        let _finished = finished;
        work()
    });
    interrupt::check().map(|()| outcome)
}
