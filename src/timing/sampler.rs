//! Warms workloads up, then samples them in turns.

use super::{Clock, Stopwatch};
use crate::{
    Result, interrupt,
    report::{Phase, statistics::Estimate},
};

/// A turn is long enough to run with warm caches, and short enough to share the machine's moods.
const RUNS_PER_TURN: usize = 10;
const TURN_SECONDS: f64 = 0.02;
/// Fewer samples than this can look tight by luck.
const LEAST_RUNS_TO_JUDGE: usize = 30;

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
                workloads[index].run(&mut Stopwatch { clock, phases: None })?;
            }
            for _ in 0..runs {
                workloads[index].run(&mut Stopwatch { clock, phases: Some(&mut results[index]) })?;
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

fn is_tight(phase: &Phase, precision: f64) -> bool {
    Estimate::of_median(&phase.samples).relative_margin() <= precision
}

/// Returns the seconds that the last run took.
fn warm_up(workload: &mut dyn Workload, clock: &mut dyn Clock, seconds: f64) -> Result<f64> {
    let began = clock.elapsed();
    loop {
        interrupt::check()?;
        let before = clock.elapsed();
        workload.run(&mut Stopwatch { clock, phases: None })?;
        if clock.elapsed() - began >= seconds {
            return Ok(clock.elapsed() - before);
        }
    }
}
