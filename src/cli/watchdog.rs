//! Ends the program when a user's kernel hangs on a GPU. Nothing can stop the kernel but the end of its process.

use std::{
    sync::Once,
    thread,
    time::{Duration, Instant},
};

use super::output;
use crate::{Result, gpu::Target, interrupt};

const POLL: Duration = Duration::from_millis(200);

/// Work passes an [`interrupt::check`] between runs, so a stream that stays busy with none passed is hung.
pub fn start(index: usize, time_limit: f64) -> Result<()> {
    static STARTED: Once = Once::new();
    let target = Target::Gpu(index);
    let stream = target.stream(&target.context()?)?;
    let watch = move || {
        let mut last_sign = (interrupt::checks(), Instant::now());
        loop {
            thread::sleep(POLL);
            if interrupt::checks() != last_sign.0 {
                last_sign = (interrupt::checks(), Instant::now());
            } else if last_sign.1.elapsed().as_secs_f64() > time_limit / 2.0 && !crate::gpu::is_busy(&stream) {
                last_sign.1 = Instant::now();
            } else if last_sign.1.elapsed().as_secs_f64() > time_limit {
                output::note(format!(
                    "error: time limit: a kernel is still running after {time_limit} s (see --time-limit)"
                ));
                // The usual exit would wait for the GPU.
                signal_hook::low_level::exit(1);
            }
        }
    };
    STARTED.call_once(|| drop(thread::spawn(watch)));
    Ok(())
}
