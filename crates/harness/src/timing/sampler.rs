//! Warms workloads up, then samples them in turns.

use super::{
    Clock, Stopwatch,
    core_wait::CoreWait,
    pace::{SPINNING, rest_and_wake, rest_until, warm_up},
};
use crate::{
    Error, Result, interrupt,
    report::{
        Phase,
        statistics::{Estimate, stretches},
    },
};

/// A turn is long enough to run with warm caches, and short enough that every workload meets the same
/// background load.
const RUNS_PER_TURN: usize = 10;
pub const TURN_SECONDS: f64 = 0.02;
/// A change of process costs 50 ms, so those turns are longer, as far as the runs are enough for several.
const TURN_SECONDS_ACROSS_PROCESSES: f64 = 0.1;
const LEAST_TURNS: usize = 10;
/// Fewer samples than this can look tight by luck.
const LEAST_RUNS_TO_JUDGE: usize = 30;
/// One spoiled run can be bad luck, such as an allocation that waited for the device.
const ATTEMPTS: usize = 3;
/// From the start of one stretch of spread runs to that of the next.
const STRETCH_SECONDS: f64 = 0.2;

/// Why sampling ended early.
#[derive(Debug, thiserror::Error)]
pub enum Halt {
    #[error(
        "the work cannot all be queued before it starts: it has too many launches, or waits for the device; use \
         --clock graph-replay or wall"
    )]
    Unqueueable,
    #[error(transparent)]
    Error(#[from] Error),
}

impl From<Halt> for Error {
    fn from(halt: Halt) -> Self {
        if let Halt::Error(error) = halt { error } else { Self::Invalid(halt.to_string()) }
    }
}

pub trait Workload {
    /// One run, each phase of it inside [`Stopwatch::time`] or [`Stopwatch::time_passes`].
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()>;

    /// The next calls of [`run`](Self::run) are this many in a row, so that another process can make them in one go.
    fn announce(&mut self, _runs: usize) {}

    /// The other process that does the work, if one does.
    fn process(&self) -> Option<u32> {
        None
    }

    /// Freezes that process until its next run, so that its threads leave the cores at once.
    fn suspend(&mut self) {}
}

#[derive(Debug, Clone, Copy)]
pub enum Runs {
    Exactly(usize),
    /// As many, in stretches with rests between them. A virtual machine can keep one speed for as long as its cores
    /// stay busy, and get another when they wake.
    Spread(usize),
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

#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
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
) -> Result<Vec<Vec<Phase>>, Halt> {
    sample(workloads, clock, sampling, progress, None)
}

/// Also the share of their time that the threads waited for a core, if the system tells.
pub fn measure_with_core_wait(
    workloads: &mut [&mut dyn Workload],
    clock: &mut dyn Clock,
    sampling: &Sampling,
    progress: &mut dyn FnMut(Progress),
) -> Result<(Vec<Vec<Phase>>, Option<f64>), Halt> {
    let mut core_wait = CoreWait::start(workloads);
    Ok((sample(workloads, clock, sampling, progress, Some(&mut core_wait))?, core_wait.share()))
}

fn sample(
    workloads: &mut [&mut dyn Workload],
    clock: &mut dyn Clock,
    sampling: &Sampling,
    progress: &mut dyn FnMut(Progress),
    mut core_wait: Option<&mut CoreWait>,
) -> Result<Vec<Vec<Phase>>, Halt> {
    let warm_up = |workload: &mut &mut dyn Workload| warm_up(*workload, clock, sampling.warm_up_seconds);
    let paces = workloads.iter_mut().map(warm_up).collect::<Result<Vec<_>, _>>()?;
    let mut last_process = workloads.last().and_then(|workload| workload.process());
    let round_seconds: f64 = paces.iter().map(|pace| pace.run_seconds).sum();
    let runs_planned = match sampling.runs {
        Runs::Exactly(runs) | Runs::Spread(runs) => runs,
        Runs::Budget { seconds, least, most } => ((seconds / round_seconds) as usize).clamp(least, most.max(least)),
        Runs::UntilTight { most, .. } => most,
    };
    // This process cannot freeze its own threads, so it must have no part in the work.
    let is_suspending = workloads.len() > 1 && workloads.iter().all(|workload| workload.process().is_some());
    if is_suspending {
        workloads.iter_mut().for_each(|workload| workload.suspend());
    }
    let turn = match !is_suspending && workloads.iter().any(|workload| workload.process().is_some()) {
        true => ((TURN_SECONDS_ACROSS_PROCESSES / round_seconds) as usize)
            .clamp(1, RUNS_PER_TURN.max(runs_planned / LEAST_TURNS)),
        false => ((TURN_SECONDS / round_seconds) as usize).clamp(1, RUNS_PER_TURN),
    };
    let mut results = vec![Vec::new(); workloads.len()];
    let mut order: Vec<usize> = (0..workloads.len()).collect();
    let mut runs_done = 0;
    let mut next_look = LEAST_RUNS_TO_JUDGE;
    let began = clock.elapsed();
    let mut stretch_began = began;
    while runs_done < runs_planned {
        let mut runs = turn.min(runs_planned - runs_done);
        if let Runs::Spread(_) = sampling.runs {
            let stretch = stretches(runs_planned).find(|stretch| stretch.contains(&runs_done)).expect("they cover all");
            if runs_done > 0 && runs_done == stretch.start {
                let first = order[0];
                let due = stretch_began + STRETCH_SECONDS;
                if rest_until(due, workloads[first], clock, &paces[first], core_wait.as_deref_mut())? {
                    last_process = workloads[first].process();
                }
                stretch_began = clock.elapsed();
            }
            runs = runs.min(stretch.end - runs_done);
        }
        for &index in &order {
            interrupt::check()?;
            let process = workloads[index].process();
            let has_switched = std::mem::replace(&mut last_process, process) != process;
            if has_switched && !is_suspending {
                rest_and_wake(SPINNING, workloads[index], clock, &paces[index])?;
            }
            // The workload before has pushed this one out of the caches, and another process has been idle.
            let is_cold = (order.len() > 1 || process.is_some()) && turn > 1;
            workloads[index].announce(runs + usize::from(is_cold));
            if is_cold {
                run(workloads[index], clock, paces[index].passes, None)?;
            }
            for _ in 0..runs {
                run(workloads[index], clock, paces[index].passes, Some(&mut results[index]))?;
            }
            if is_suspending {
                workloads[index].suspend();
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
    clock.rehearse(workload, 1)?;
    try_to_run(workload, clock, 1, None)
}

pub fn run(
    workload: &mut dyn Workload,
    clock: &mut dyn Clock,
    passes: usize,
    phases: Option<&mut Vec<Phase>>,
) -> Result<(), Halt> {
    if try_to_run(workload, clock, passes, phases)? { Ok(()) } else { Err(Halt::Unqueueable) }
}

/// A run with a spoiled reading is taken back whole, so that the phases keep in step, and is tried again.
fn try_to_run(
    workload: &mut dyn Workload,
    clock: &mut dyn Clock,
    passes: usize,
    mut phases: Option<&mut Vec<Phase>>,
) -> Result<bool> {
    for _ in 0..ATTEMPTS {
        let mut watch = Stopwatch::new(clock, phases.as_deref_mut(), passes);
        workload.run(&mut watch)?;
        let was_spoiled_elsewhere = watch.is_spoiled;
        if !clock.take_spoiled() && !was_spoiled_elsewhere {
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
