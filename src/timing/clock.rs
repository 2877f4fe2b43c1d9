//! Clocks, and the stopwatch that files their readings under phase names.

use std::time::Instant;

use tch::{Cuda, Device};

use super::Workload;
use crate::{
    Result,
    report::{ClockKind, Phase},
};

pub trait Clock {
    fn start(&mut self) -> Result<()>;
    /// Seconds since [`start`](Self::start), once the work is finished.
    fn stop(&mut self) -> Result<f64>;
    /// Seconds since a fixed moment, timed or not. Warm-up and budgets go by this.
    fn elapsed(&self) -> f64;

    fn kind(&self) -> ClockKind {
        ClockKind::Wall
    }

    /// Gets first calls out of the way, for a clock that cannot time them.
    fn rehearse(&mut self, _workload: &mut dyn Workload) -> Result<()> {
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

    fn synchronize(&self) {
        if let Device::Cuda(index) = self.device {
            Cuda::synchronize(index as i64);
        }
    }
}

impl Clock for WallClock {
    fn start(&mut self) -> Result<()> {
        self.synchronize();
        self.started = Instant::now();
        Ok(())
    }

    fn stop(&mut self) -> Result<f64> {
        self.synchronize();
        Ok(self.started.elapsed().as_secs_f64())
    }

    fn elapsed(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }
}

/// What a workload times its phases with.
pub struct Stopwatch<'a> {
    pub(super) clock: &'a mut dyn Clock,
    /// Absent during warm-up.
    pub(super) phases: Option<&'a mut Vec<Phase>>,
}

impl Stopwatch<'_> {
    pub fn time<T>(&mut self, phase: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.clock.start()?;
        let value = work();
        let seconds = self.clock.stop();
        let (value, seconds) = (value?, seconds?);
        if let Some(phases) = &mut self.phases {
            match phases.iter_mut().find(|found| found.name == phase) {
                Some(found) => found.samples.push(seconds),
                None => phases.push(Phase { name: phase.into(), samples: vec![seconds], ..Phase::default() }),
            }
        }
        Ok(value)
    }
}
