//! Warms workloads up, then samples them in turns.

use super::{Clock, Stopwatch};
use crate::{
    Error, Result, interrupt,
    report::{Phase, statistics::Estimate},
};

/// A turn is long enough to run with warm caches, and short enough to share the machine's moods.
const RUNS_PER_TURN: usize = 10;
const TURN_SECONDS: f64 = 0.02;
/// Fewer samples than this can look tight by luck.
const LEAST_RUNS_TO_JUDGE: usize = 30;
/// One spoiled run can be bad luck, such as an allocation that waited for the device.
const ATTEMPTS: usize = 3;

/// Why [`can_time`] says no.
pub const UNQUEUEABLE: &str = "the work cannot all be queued before it starts: it has too many launches, or waits for \
                               the device; use --clock graph-replay or wall";

pub trait Workload {
    /// One run, each phase of it inside [`Stopwatch::time`].
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()>;
}

#[derive(Debug, Clone, Copy)]
pub enum Runs {
    Exactly(usize),
    /// As many as fit in `seconds`, within the bounds.
    Budget {
        seconds: f64,
        least: usize,
        most: usize,
    },
    /// Until every median is known to within `precision` (0.01 is ±1%), `seconds` have passed, or `most` are done.
    UntilTight {
        precision: f64,
        seconds: f64,
        most: usize,
    },
}

#[derive(Debug, Clone, Copy)]
pub struct Sampling {
    /// Each workload runs untimed for this long, and at least once.
    pub warm_up_seconds: f64,
    pub runs: Runs,
}

impl Sampling {
    pub fn new(runs: Runs) -> Self {
        Self { warm_up_seconds: 0.25, runs }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Progress {
    pub runs_done: usize,
    /// An estimate, under a budget.
    pub runs_planned: usize,
}

/// Every sample of every phase, for each workload. All workloads get the same number of runs.
pub fn measure(
    workloads: &mut [&mut dyn Workload],
    clock: &mut dyn Clock,
    sampling: &Sampling,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<Vec<Phase>>> {
    let mut round_seconds = 0.0;
    for workload in workloads.iter_mut() {
        round_seconds += warm_up(*workload, clock, sampling.warm_up_seconds)?;
    }
    let runs_planned = match sampling.runs {
        Runs::Exactly(runs) => runs,
        Runs::Budget { seconds, least, most } => ((seconds / round_seconds) as usize).clamp(least, most.max(least)),
        Runs::UntilTight { most, .. } => most,
    };
    let turn = ((TURN_SECONDS / round_seconds) as usize).clamp(1, RUNS_PER_TURN);
    let mut results = vec![Vec::new(); workloads.len()];
    let mut order: Vec<usize> = (0..workloads.len()).collect();
    let mut runs_done = 0;
    let mut next_look = LEAST_RUNS_TO_JUDGE;
    let began = clock.elapsed();
    while runs_done < runs_planned {
        let runs = turn.min(runs_planned - runs_done);
        for &index in &order {
            interrupt::check()?;
            if order.len() > 1 && turn > 1 {
                // The workload before has pushed this one out of the caches.
                run(workloads[index], clock, None)?;
            }
            for _ in 0..runs {
                run(workloads[index], clock, Some(&mut results[index]))?;
            }
        }
        order.reverse();
        runs_done += runs;
        let Runs::UntilTight { precision, seconds, .. } = sampling.runs else {
            progress(Progress { runs_done, runs_planned });
            continue;
        };
        let spent = clock.elapsed() - began;
        let runs_that_fit = (runs_done as f64 * seconds / spent) as usize;
        progress(Progress { runs_done, runs_planned: runs_that_fit.clamp(runs_done, runs_planned) });
        if spent >= seconds {
            break;
        }
        if runs_done >= next_look {
            if results.iter().flatten().all(|phase| is_tight(phase, precision)) {
                break;
            }
            // Every look is a chance to stop on a fluke, and costs a sort.
            next_look = runs_done + runs_done / 2;
        }
    }
    Ok(results)
}

/// Whether the clock gets a true reading of this work.
pub fn can_time(workload: &mut dyn Workload, clock: &mut dyn Clock) -> Result<bool> {
    clock.rehearse(workload)?;
    try_to_run(workload, clock, None)
}

fn run(workload: &mut dyn Workload, clock: &mut dyn Clock, phases: Option<&mut Vec<Phase>>) -> Result<()> {
    if try_to_run(workload, clock, phases)? { Ok(()) } else { Err(Error::Invalid(UNQUEUEABLE.into())) }
}

/// A run with a spoiled reading is taken back whole, so that the phases keep in step, and is tried again.
fn try_to_run(workload: &mut dyn Workload, clock: &mut dyn Clock, mut phases: Option<&mut Vec<Phase>>) -> Result<bool> {
    for _ in 0..ATTEMPTS {
        workload.run(&mut Stopwatch { clock, phases: phases.as_deref_mut() })?;
        if !clock.take_spoiled() {
            return Ok(true);
        }
        for phase in phases.as_deref_mut().into_iter().flatten() {
            phase.samples.pop();
        }
        interrupt::check()?;
    }
    Ok(false)
}

fn is_tight(phase: &Phase, precision: f64) -> bool {
    Estimate::of_median(&phase.samples).relative_margin() <= precision
}

/// Returns the seconds that the last run took.
fn warm_up(workload: &mut dyn Workload, clock: &mut dyn Clock, seconds: f64) -> Result<f64> {
    clock.rehearse(workload)?;
    let began = clock.elapsed();
    loop {
        interrupt::check()?;
        let before = clock.elapsed();
        run(workload, clock, None)?;
        if clock.elapsed() - began >= seconds {
            return Ok(clock.elapsed() - before);
        }
    }
}
