//! The worker's side: it checks and times what it is told to, and is the only process that runs candidates.

use std::cell::OnceCell;

use tch::Device;

use super::{
    Fault, Pass, Subject,
    protocol::{Effort, Job, Measured, Opened, Order, Verdict},
};
use crate::{
    Error, Result,
    cell::{
        Cell, Dtype, Shape,
        op::{Counts, Recipe},
    },
    check::{Passes, Rigour, Trial, Verified, when},
    gpu::{
        self,
        virtual_gpu::{Counters, FaultKind},
    },
    op::{Attempt, Case, Mode, Settings, Stop},
    report::{
        Phase, profile,
        statistics::{median, minimum},
    },
    timing::{Clock, Halt, Runs, Sampling, Workload, measure},
    worker::Line,
};

const GLANCE: Sampling = Sampling { warm_up_seconds: 0.001, runs: Runs::Budget { seconds: 0.006, least: 3, most: 50 } };
const SCREEN: Sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Budget { seconds: 0.04, least: 7, most: 500 } };
/// As many as an interval has blocks.
const FINAL_ROUNDS: usize = 10;
const MOST_RUNS_IN_A_ROUND: usize = 2000;

/// Answers the search that holds the other end of stdin.
pub fn serve(subject: &Subject, shapes: &[Shape], dtype: Dtype, seed: u64) -> Result<()> {
    let line = Line::connect()?;
    let mut next = line.next_order();
    while let Some(&shape) =
        next.and_then(|order| if let Order::Open(place) = order { shapes.get(place) } else { None })
    {
        next = serve_shape(&line, subject, shape, dtype, seed).unwrap_or_else(|error| {
            line.answer(Attempt::<Opened>::Err(Stop::Error(error)));
            line.next_order()
        });
    }
    Ok(())
}

/// Returns the order that is not for this shape.
fn serve_shape(line: &Line<Order>, subject: &Subject, shape: Shape, dtype: Dtype, seed: u64) -> Result<Option<Order>> {
    let key = subject.key(shape, dtype)?;
    let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(seed, Passes::Both)?;
    if subject.device() != Device::Cpu {
        // Loading cuBLAS takes seconds, which must not count against the first candidate.
        trial.run(&Cell::naive(subject.device()))?;
    }
    let (default_cell, default) = (OnceCell::new(), OnceCell::new());
    let bench = Bench { line, subject, trial: &trial, default_cell: &default_cell, default: &default };
    line.answer(Ok(Opened { key, architecture: subject.architecture()? }));
    loop {
        let job = match line.next_order() {
            Some(Order::Run(job)) => job,
            other => return Ok(other),
        };
        let verdict: Attempt<Verdict> = match bench.run(&job) {
            Ok(measured) => Ok(Ok(measured)),
            Err(Halt::Error(error)) => match gpu::blame_unseen_fault(error) {
                lack @ Error::Unavailable(_) => Err(Stop::Error(lack)),
                error if line.is_running() => Ok(Err((classify(&error, subject.device()), error.to_string()))),
                error => Ok(Err((Fault::Compile, error.to_string()))),
            },
            Err(unqueueable) => Err(Stop::Error(unqueueable.into())),
        };
        line.answer(verdict);
    }
}

fn classify(error: &Error, device: Device) -> Fault {
    let (Error::Failed(_), None) = (error, gpu::known_fault(device)) else { return Fault::Crash };
    match gpu::emulator::last_fault().map(|fault| fault.kind) {
        Some(FaultKind::TimeLimit | FaultKind::Deadlock) => Fault::Hang,
        Some(FaultKind::Crash | FaultKind::Assertion) => Fault::Crash,
        _ => Fault::Wrong,
    }
}

struct Bench<'a, 'b> {
    line: &'a Line<Order>,
    subject: &'a Subject,
    trial: &'a Trial,
    /// The default runs beside every candidate, but is built and checked once.
    default_cell: &'a OnceCell<Result<Cell>>,
    default: &'b OnceCell<Result<Verified<'a>>>,
}

impl Bench<'_, '_> {
    fn run(&self, job: &Job) -> Result<Measured, Halt> {
        let build = |settings: &Settings| self.subject.cell(settings);
        let others = job.settings.iter().filter(|settings| !settings.is_empty());
        let cells = others.map(build).collect::<Result<Vec<_>>>()?;
        let default_cell = (job.settings.first().is_some_and(Settings::is_empty))
            .then(|| self.default_cell.get_or_init(|| build(&Settings::default())).as_ref().map_err(Clone::clone))
            .transpose()?;
        self.line.start_running();

        let default = default_cell
            .map(|cell| self.default.get_or_init(|| Verified::new(cell, self.trial)).as_ref().map_err(Clone::clone))
            .transpose()?;
        let others = cells.iter().map(|cell| Verified::new(cell, self.trial)).collect::<Result<Vec<_>>>()?;
        let verified: Vec<&Verified> = default.into_iter().chain(&others).collect();
        let clock = || self.subject.clock(job.clock);
        match job.effort {
            Effort::CheckOnly => Ok(Measured::default()),
            Effort::Count => {
                let candidate = cells.last().or(default_cell);
                let counters = candidate.map(|cell| count(cell, &self.trial.first.case, job.pass)).transpose()?;
                Ok(Measured { counters, ..Measured::default() })
            }
            Effort::Screen { cutoff } => screen(workloads(&verified)?, job.pass, &mut *clock()?, cutoff),
            Effort::Final { seconds } => {
                let measured = final_rounds(&verified, job.pass, &mut *clock()?, seconds)?;
                for finalist in &verified {
                    finalist.check_again().map_err(when(&finalist.implementation().identity().settings.to_string()))?;
                }
                Ok(measured)
            }
        }
    }
}

fn count(cell: &Cell, case: &Case, pass: Pass) -> Result<Counters> {
    let counts = Counts::of(cell, case)?;
    Ok(profile::total(&match pass {
        Pass::Forward => counts.forward,
        Pass::Backward => counts.backward,
        Pass::Both => counts.both(),
    }))
}

fn screen(
    mut workloads: Vec<Box<dyn Workload + '_>>,
    pass: Pass,
    clock: &mut dyn Clock,
    cutoff: Option<f64>,
) -> Result<Measured, Halt> {
    let samples = sample(&mut workloads, pass, clock, &GLANCE)?;
    if let (Some(cutoff), [default, candidate]) = (cutoff, &samples[..])
        && median(default) / minimum(candidate) < cutoff
    {
        return Ok(Measured { samples, stopped_early: true, counters: None });
    }
    Ok(Measured { samples: sample(&mut workloads, pass, clock, &SCREEN)?, stopped_early: false, counters: None })
}

/// Where tensors lie in memory changes a time by a few percent, so each round places them afresh in another order.
fn final_rounds(verified: &[&Verified], pass: Pass, clock: &mut dyn Clock, seconds: f64) -> Result<Measured, Halt> {
    // A GPU's events leave out most of the time that a run takes, so the first round goes by a budget of real time.
    let budget = Runs::Budget { seconds: seconds / FINAL_ROUNDS as f64, least: 2, most: MOST_RUNS_IN_A_ROUND };
    let mut sampling = Sampling { warm_up_seconds: 0.01, runs: budget };
    let (mut order, mut samples) = (verified.to_vec(), vec![Vec::new(); verified.len()]);
    for round in 0..FINAL_ROUNDS {
        for (place, found) in sample(&mut workloads(&order)?, pass, clock, &sampling)?.into_iter().enumerate() {
            sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Exactly(found.len()) };
            samples[(place + round) % verified.len()].extend(found);
        }
        order.rotate_left(1);
    }
    Ok(Measured { samples, stopped_early: false, counters: None })
}

fn workloads<'a>(verified: &[&Verified<'a>]) -> Result<Vec<Box<dyn Workload + 'a>>> {
    verified.iter().map(|verified| verified.workload(Mode::Direct)).collect()
}

fn sample(
    cells: &mut [Box<dyn Workload + '_>],
    pass: Pass,
    clock: &mut dyn Clock,
    sampling: &Sampling,
) -> Result<Vec<Vec<f64>>, Halt> {
    let mut workloads: Vec<&mut dyn Workload> = cells.iter_mut().map(|cell| &mut **cell as _).collect();
    let total = |phases: Vec<Phase>| {
        let counted = phases.into_iter().filter(|phase| pass == Pass::Both || phase.name == pass.name());
        let add = |one: Vec<f64>, other: Vec<f64>| one.iter().zip(other).map(|(one, other)| one + other).collect();
        counted.map(|phase| phase.samples).reduce(add).unwrap_or_default()
    };
    Ok(measure(&mut workloads, clock, sampling, &mut |_| {})?.into_iter().map(total).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timing::{Stopwatch, WallClock};

    /// It reports this time, and takes none.
    struct Claimed(f64);

    impl Workload for Claimed {
        fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
            watch.accept("forward", Some(self.0));
            Ok(())
        }
    }

    #[test]
    fn only_a_candidate_below_the_cutoff_is_stopped_early() {
        let is_stopped = |seconds, cutoff| {
            let workloads: Vec<Box<dyn Workload>> = vec![Box::new(Claimed(1.0)), Box::new(Claimed(seconds))];
            screen(workloads, Pass::Forward, &mut WallClock::new(tch::Device::Cpu), cutoff).unwrap().stopped_early
        };
        assert!(is_stopped(1.3, Some(0.8)) && is_stopped(0.9, Some(1.2)));
        assert!(!is_stopped(1.2, Some(0.8)) && !is_stopped(9.0, None));
    }
}
