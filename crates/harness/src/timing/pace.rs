//! Gets a workload to its steady pace: at the start, and after a rest.

use std::time::Duration;

use super::{
    Clock, Halt, Workload,
    core_wait::CoreWait,
    sampler::{TURN_SECONDS, run},
};
use crate::{
    interrupt,
    report::{Phase, SHARED_CORE_WAIT},
};

/// A reading should last this many steps of its clock, which makes the rounding 0.5%.
const WANTED_CLOCK_STEPS: f64 = 200.0;
/// A launch lasts two steps of a GPU's clock or more, so a reading of this many fits the queue of 1,024 launches.
const MOST_CLOCK_STEPS: f64 = 1000.0;
/// The results of all passes are kept for the next phase, and should stay in the cache.
const MOST_PASSES: usize = 32;

/// OpenMP threads spin after their work, and would take the cores from another process for this long.
pub const SPINNING: Duration = Duration::from_millis(25);
/// After that pause, threads and caches need this long to get back to their pace.
const WAKING: Duration = Duration::from_millis(25);
const MOST_WAKING_RUNS: usize = 1000;

/// What warm-up has learned of a workload.
pub struct Pace {
    /// For each sample.
    pub passes: usize,
    pub run_seconds: f64,
}

pub fn warm_up(workload: &mut dyn Workload, clock: &mut dyn Clock, seconds: f64) -> Result<Pace, Halt> {
    clock.rehearse(workload, 1)?;
    let began = clock.elapsed();
    let mut passes = 1;
    let mut run_before = f64::INFINITY;
    // Only the first run is read, and only by a clock that may need more passes.
    let mut resolution = clock.resolution();
    loop {
        interrupt::check()?;
        let before = clock.elapsed();
        let mut phases = Vec::new();
        run(workload, clock, passes, resolution.map(|_| &mut phases))?;
        if let Some(needed) = resolution.take().map(|step| passes_needed(&phases, step)).filter(|&needed| needed > 1) {
            passes = needed;
            // More passes hold more memory, and a first allocation may wait for the device.
            clock.rehearse(workload, passes)?;
        } else if clock.elapsed() - began >= seconds {
            // The faster of two, since one stall would otherwise cut every turn short.
            return Ok(Pace { passes, run_seconds: run_before.min(clock.elapsed() - before) });
        } else {
            run_before = clock.elapsed() - before;
        }
    }
}

/// From one reading of one pass of each phase.
fn passes_needed(phases: &[Phase], resolution: f64) -> usize {
    let repeatable = phases.iter().filter(|phase| phase.passes.is_some());
    let steps: Vec<f64> = repeatable.flat_map(|phase| &phase.samples).map(|seconds| seconds / resolution).collect();
    let wanted = steps.iter().map(|steps| (WANTED_CLOCK_STEPS / steps).ceil() as usize).max();
    let allowed = steps.iter().map(|steps| (MOST_CLOCK_STEPS / steps) as usize).min();
    wanted.min(allowed).unwrap_or(1).clamp(1, MOST_PASSES)
}

/// Returns whether there was a rest. Cores that other programs use would get none.
pub fn rest_until(
    due: f64,
    next: &mut dyn Workload,
    clock: &mut dyn Clock,
    pace: &Pace,
    core_wait: Option<&mut CoreWait>,
) -> Result<bool, Halt> {
    let rest = Duration::from_secs_f64((due - clock.elapsed()).max(0.0)).saturating_sub(WAKING);
    let is_shared = || core_wait.as_ref().and_then(|wait| wait.share()).is_some_and(|share| share >= SHARED_CORE_WAIT);
    if rest < SPINNING || is_shared() {
        return Ok(false);
    }
    let mut pause = || rest_and_wake(rest, next, clock, pace);
    // Cores that wake wait for the hypervisor, and no sample is the longer for it.
    match core_wait {
        Some(core_wait) => core_wait.leave_out(pause)?,
        None => pause()?,
    }
    Ok(true)
}

pub fn rest_and_wake(
    rest: Duration,
    workload: &mut dyn Workload,
    clock: &mut dyn Clock,
    pace: &Pace,
) -> Result<(), Halt> {
    clock.rest(rest);
    let runs =
        if pace.run_seconds < TURN_SECONDS { (WAKING.as_secs_f64() / pace.run_seconds).ceil() as usize } else { 0 };
    workload.announce(runs.min(MOST_WAKING_RUNS));
    for _ in 0..runs.min(MOST_WAKING_RUNS) {
        run(workload, clock, pace.passes, None)?;
    }
    Ok(())
}
