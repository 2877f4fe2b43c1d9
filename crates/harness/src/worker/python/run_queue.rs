//! Timed runs that the worker makes in one go, and that the sampler takes one at a time.

use std::collections::VecDeque;

use super::orders::Run;
use crate::{Result, timing::Stopwatch};

#[derive(Default)]
pub struct RunQueue {
    announced: usize,
    ready: VecDeque<Run>,
}

impl RunQueue {
    pub fn announce(&mut self, runs: usize) {
        self.announced = runs;
    }

    /// Gives `watch` the next run's readings. If none is left, `order` has the worker make so many runs.
    pub fn take(
        &mut self,
        phases: &[&'static str],
        watch: &mut Stopwatch,
        order: impl FnOnce(usize) -> Result<VecDeque<Run>>,
    ) -> Result<()> {
        if self.ready.is_empty() {
            self.ready = order(std::mem::take(&mut self.announced).max(1))?;
        }
        let readings = self.ready.pop_front().unwrap_or_default();
        phases.iter().zip(readings).for_each(|(phase, seconds)| watch.accept(phase, seconds));
        Ok(())
    }
}
