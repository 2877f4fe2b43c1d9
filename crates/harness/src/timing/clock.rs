//! Clocks, and the stopwatch that files their readings under phase names.

use std::time::{Duration, Instant};

use tch::Device;

use super::Workload;
use crate::{
    Result, gpu,
    report::{ClockKind, Phase},
};

pub trait Clock {
    fn start(&mut self) -> Result<()>;
    /// Seconds since [`start`](Self::start), once the work is finished.
    fn stop(&mut self) -> Result<f64>;
    /// Seconds since a fixed moment, timed or not. Warm-up and budgets go by this.
    fn elapsed(&self) -> f64;

    /// Lets time pass with no work.
    fn rest(&mut self, time: Duration) {
        std::thread::sleep(time);
    }

    fn kind(&self) -> ClockKind {
        ClockKind::Wall
    }

    /// Seconds between two readings that it can tell apart, if a pass can be so short that this matters.
    fn resolution(&self) -> Option<f64> {
        None
    }

    /// Whether [`start`](Self::start) prepares the device for one pass only, so that each needs its own reading.
    fn prepares_each_pass(&self) -> bool {
        false
    }

    /// Gets first calls out of the way, for a clock that cannot time them.
    fn rehearse(&mut self, _workload: &mut dyn Workload, _passes: usize) -> Result<()> {
        Ok(())
    }

    /// Whether a reading since the last call was not what this clock promises.
    fn take_spoiled(&mut self) -> bool {
        false
    }
}

/// The host's clock. It waits for the device at both ends.
pub struct WallClock {
    device: Device,
    origin: Instant,
    started: Instant,
}

impl WallClock {
    pub fn new(device: Device) -> Self {
        Self { device, origin: Instant::now(), started: Instant::now() }
    }
}

impl Clock for WallClock {
    fn start(&mut self) -> Result<()> {
        gpu::synchronize(self.device)?;
        self.started = Instant::now();
        Ok(())
    }

    fn stop(&mut self) -> Result<f64> {
        gpu::synchronize(self.device)?;
        Ok(self.started.elapsed().as_secs_f64())
    }

    fn elapsed(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }
}

/// What a workload times its phases with.
pub struct Stopwatch<'a> {
    clock: &'a mut dyn Clock,
    /// Absent during warm-up.
    phases: Option<&'a mut Vec<Phase>>,
    passes: usize,
    pub(super) is_spoiled: bool,
}

impl<'a> Stopwatch<'a> {
    pub(super) fn new(clock: &'a mut dyn Clock, phases: Option<&'a mut Vec<Phase>>, passes: usize) -> Self {
        Self { clock, phases, passes, is_spoiled: false }
    }

    /// One that files nothing.
    pub fn idle(clock: &'a mut dyn Clock, passes: usize) -> Self {
        Self::new(clock, None, passes)
    }

    /// The same, with this one's clock.
    pub fn untimed(&mut self) -> Stopwatch<'_> {
        Stopwatch::idle(self.clock, self.passes)
    }

    pub fn clock_kind(&self) -> ClockKind {
        self.clock.kind()
    }

    /// How many passes make one sample.
    pub fn passes(&self) -> usize {
        self.passes
    }

    /// One sample that another process took with a clock of the same kind; none if its reading was spoiled.
    pub fn accept(&mut self, phase: &str, seconds: Option<f64>) {
        self.is_spoiled |= seconds.is_none();
        self.file(phase, seconds.unwrap_or(f64::NAN), self.clock.resolution().map(|_| self.passes));
    }

    /// One sample, of one call.
    pub fn time<T>(&mut self, phase: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let (value, seconds) = self.read(work)?;
        self.file(phase, seconds, None);
        Ok(value)
    }

    /// One sample: the mean of as many passes as the clock needs. `pass` gets each one's number, and every phase of a
    /// run gets the same numbers.
    pub fn time_passes<T>(&mut self, phase: &str, mut pass: impl FnMut(usize) -> Result<T>) -> Result<Vec<T>> {
        let mut values = Vec::with_capacity(self.passes);
        let mut seconds = 0.0;
        let together = if self.clock.prepares_each_pass() { 1 } else { self.passes };
        for first in (0..self.passes).step_by(together) {
            let work = || (first..first + together).try_for_each(|number| pass(number).map(|value| values.push(value)));
            seconds += self.read(work)?.1;
        }
        self.file(phase, seconds / self.passes as f64, self.clock.resolution().map(|_| self.passes));
        Ok(values)
    }

    fn read<T>(&mut self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        self.clock.start()?;
        let value = work();
        let seconds = self.clock.stop();
        Ok((value?, seconds?))
    }

    fn file(&mut self, phase: &str, seconds: f64, passes: Option<usize>) {
        let Some(phases) = &mut self.phases else { return };
        match phases.iter_mut().find(|found| found.name == phase) {
            Some(found) => found.samples.push(seconds),
            None => phases.push(Phase { name: phase.into(), samples: vec![seconds], passes, ..Phase::default() }),
        }
    }
}
