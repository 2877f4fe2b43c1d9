//! Ends the program when a user's kernel hangs on a GPU. Nothing can stop the kernel but the end of its process.

use std::{
    sync::{Once, mpsc},
    thread,
    time::Duration,
};

use super::Observer;
use crate::{
    Error, Result,
    gpu::{self, Launches, Target},
    interrupt,
};

const POLL: Duration = Duration::from_millis(200);

pub fn start(index: usize, time_limit: f64, observer: &'static dyn Observer) -> Result<()> {
    static STARTED: Once = Once::new();
    let target = Target::Gpu(index);
    let stream = target.stream(&target.context()?)?;
    let seconds_per_product = target.seconds_per_product();
    let watch = move || {
        let limit = || time_limit + seconds_per_product * gpu::announced_work();
        let progress = || Progress { checks: interrupt::checks(), launches: gpu::launches() };
        wait_for_hang(progress, move || gpu::is_busy(&stream), limit);
        let kernel = gpu::unfinished_kernels(index);
        let seconds = limit();
        let error =
            Error::Failed(format!("time limit: {kernel} is still running after {seconds:.1} s (see --time-limit)"));
        observer.fatal(&error);
        // The usual exit would wait for the GPU.
        signal_hook::low_level::exit(error.exit_code().into());
    };
    STARTED.call_once(|| drop(thread::spawn(watch)));
    Ok(())
}

struct Progress {
    /// Work passes an [`interrupt::check`] between runs.
    checks: u64,
    launches: Launches,
}

/// Returns once launched work has not been seen to finish for `limit` seconds, with no check passed in that time.
///
/// A driver call can block behind one that waits for the hung kernel. So `is_busy` is called on a thread of its own,
/// and no answer counts as busy.
fn wait_for_hang(
    progress: impl Fn() -> Progress,
    is_busy: impl Fn() -> bool + Send + 'static,
    limit: impl Fn() -> f64,
) {
    let (ask, questions) = mpsc::sync_channel(1);
    let (report_idle, idle_reports) = mpsc::channel();
    thread::spawn(move || questions.iter().filter(|_| !is_busy()).try_for_each(|launches| report_idle.send(launches)));
    // Polls are counted, not the clock read, so that a suspended job does not come back to a hang.
    let mut checks = 0;
    let mut finished = 0;
    let mut stalled = Duration::ZERO;
    // The first question is answered one poll later.
    while stalled.saturating_sub(POLL).as_secs_f64() <= limit() {
        thread::sleep(POLL);
        let now = progress();
        let idle_after = idle_reports.try_iter().last();
        finished = idle_after.unwrap_or(finished);
        if now.checks != checks || now.launches.begun == finished || idle_after.is_some() {
            (checks, stalled) = (now.checks, Duration::ZERO);
        } else {
            stalled += POLL;
            let _ = ask.try_send(now.launches.returned);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, thread};

    use super::{Launches, Progress, wait_for_hang};

    fn never_answers() -> bool {
        loop {
            thread::park();
        }
    }

    #[test]
    fn a_driver_that_never_answers_counts_as_a_hang_once_a_kernel_is_launched_and_work_stops() {
        let polls = Cell::new(0_u64);
        // Nothing is launched for four polls, and then work advances for four more.
        let progress = || {
            polls.set(polls.get() + 1);
            Progress {
                checks: polls.get().clamp(4, 8),
                launches: Launches { begun: u64::from(polls.get() > 4), returned: 0 },
            }
        };
        wait_for_hang(progress, never_answers, || 0.1);
        assert_eq!(polls.get(), 10);
    }
}
