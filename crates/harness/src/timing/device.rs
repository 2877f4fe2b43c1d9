//! The clocks that read a GPU's events.

use std::time::Instant;

use super::{Clock, Stopwatch, WallClock, Workload};
use crate::{
    Result,
    gpu::{Method, Target, Timer},
    report::ClockKind,
};

/// The second run adds to gradients that the first only stored, which takes other kernels.
const REHEARSALS: usize = 2;
/// As the CUDA driver API documents it for `cuEventElapsedTime`.
const EVENT_RESOLUTION_SECONDS: f64 = 0.5e-6;

pub fn clock_of(kind: ClockKind, target: Target) -> Result<Box<dyn Clock>> {
    let method = match kind {
        ClockKind::Wall => return Ok(Box::new(WallClock::new(target.device()))),
        ClockKind::DeviceWarm => Method::Warm,
        ClockKind::DeviceFlushed => Method::Flushed,
        ClockKind::GraphReplay => Method::Graph,
    };
    let timer = Timer::new(target, method)?;
    Ok(Box::new(DeviceClock { kind, timer, origin: Instant::now(), rehearsing: false, spoiled: false }))
}

struct DeviceClock {
    kind: ClockKind,
    timer: Timer,
    origin: Instant,
    rehearsing: bool,
    spoiled: bool,
}

impl Clock for DeviceClock {
    fn start(&mut self) -> Result<()> {
        self.timer.start(self.rehearsing)
    }

    fn stop(&mut self) -> Result<f64> {
        let seconds = self.timer.stop()?;
        self.spoiled |= seconds.is_none();
        Ok(seconds.unwrap_or(f64::NAN))
    }

    fn elapsed(&self) -> f64 {
        self.origin.elapsed().as_secs_f64()
    }

    fn kind(&self) -> ClockKind {
        self.kind
    }

    fn resolution(&self) -> Option<f64> {
        Some(EVENT_RESOLUTION_SECONDS)
    }

    /// A second pass behind one flush would find the cache warm.
    fn prepares_each_pass(&self) -> bool {
        self.kind == ClockKind::DeviceFlushed
    }

    fn rehearse(&mut self, workload: &mut dyn Workload, passes: usize) -> Result<()> {
        self.rehearsing = true;
        let outcome = (0..REHEARSALS).try_for_each(|_| workload.run(&mut Stopwatch::new(self, None, passes)));
        (self.rehearsing, self.spoiled) = (false, false);
        outcome
    }

    fn take_spoiled(&mut self) -> bool {
        std::mem::take(&mut self.spoiled)
    }
}
