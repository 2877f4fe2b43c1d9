//! The worker's side: it checks and times what it is told to, and is the only process that runs candidates.

use std::cell::OnceCell;

use tch::Device;

use super::{
    Estimated, Fault, Pass, Subject,
    protocol::{Effort, Job, Measured, Opened, Order, Verdict},
};
use crate::{
    Error, Result,
    check::{Trial, Verified, when},
    gpu::{self, Target, virtual_gpu::FaultKind},
    op::{Attempt, Mode, Settings, Stop},
    report::{
        Phase, profile,
        statistics::{median, minimum},
    },
    timing::{Clock, Halt, Runs, Sampling, Stopwatch, Workload, measure},
    worker::Line,
};

const GLANCE: Sampling = Sampling { warm_up_seconds: 0.001, runs: Runs::Budget { seconds: 0.006, least: 3, most: 50 } };
const SCREEN: Sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Budget { seconds: 0.04, least: 7, most: 500 } };
/// As many as an interval has blocks.
const FINAL_ROUNDS: usize = 10;
const MOST_RUNS_IN_A_ROUND: usize = 2000;

/// Answers the search that holds the other end of stdin.
pub fn serve(subjects: &[impl Subject], seed: u64) -> Result<()> {
    let line = Line::connect()?;
    let mut next = line.next_order();
    while let Some(subject) =
        next.and_then(|order| if let Order::Open(place) = order { subjects.get(place) } else { None })
    {
        next = serve_shape(&line, subject, seed).unwrap_or_else(|error| {
            line.answer(Attempt::<Opened>::Err(Stop::Error(error)));
            line.next_order()
        });
    }
    Ok(())
}

/// Returns the order that is not for this shape.
fn serve_shape(line: &Line<Order>, subject: &impl Subject, seed: u64) -> Result<Option<Order>> {
    let key = subject.key()?;
    let trial = subject.trial(seed)?;
    let built_default = OnceCell::new();
    let default = OnceCell::new();
    let bench = Bench { line, subject, trial: &trial, built_default: &built_default, default: &default };
    line.answer(Ok(Opened { key: key.clone(), architecture: subject.target().map(Target::architecture).transpose()? }));
    loop {
        let job = match line.next_order() {
            Some(Order::Run(job)) => job,
            other => return Ok(other),
        };
        let verdict: Attempt<Verdict> = match bench.run(&job) {
            Ok(measured) => Ok(Ok(measured)),
            Err(Halt::Error(error)) => match gpu::blame_unseen_fault(error) {
                lack @ (Error::Unavailable(_) | Error::NotJudged(_)) => Err(Stop::Error(lack)),
                error if line.is_running() => Ok(Err((classify(&error, subject.device()), error.to_string()))),
                error => Ok(Err((Fault::Compile, error.to_string()))),
            },
            Err(unqueueable) => Err(Stop::Error(unqueueable.into())),
        };
        // The verdict would be logged as one on the headers that the search began with.
        if subject.may_be_edited() && subject.key()? != key {
            return Err(Error::Invalid(format!("a header of {} changed during the search", key.name)));
        }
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

struct Bench<'a, 'b, S: Subject> {
    line: &'a Line<Order>,
    subject: &'a S,
    trial: &'a Trial,
    /// The default runs beside every candidate, but is built and checked once.
    built_default: &'a OnceCell<Result<S::Candidate>>,
    default: &'b OnceCell<Result<Verified<'a>>>,
}

impl<S: Subject> Bench<'_, '_, S> {
    fn run(&self, job: &Job) -> Result<Measured, Halt> {
        let build = |settings: &Settings| self.subject.build(settings, self.trial);
        let others = job.settings.iter().filter(|settings| !settings.is_empty());
        let built = others.map(build).collect::<Result<Vec<_>>>()?;
        let built_default = (job.settings.first().is_some_and(Settings::is_empty))
            .then(|| self.built_default.get_or_init(|| build(&Settings::default())).as_ref().map_err(Clone::clone))
            .transpose()?;
        self.line.start_running();

        let default = built_default
            .map(|one| self.default.get_or_init(|| Verified::new(one, self.trial)).as_ref().map_err(Clone::clone))
            .transpose()?;
        let others = built.iter().map(|one| Verified::new(one, self.trial)).collect::<Result<Vec<_>>>()?;
        let verified: Vec<&Verified> = default.into_iter().chain(&others).collect();
        let mode = self.subject.mode();
        let clock = || self.subject.clock(job.clock);
        match job.effort {
            Effort::Confirm => {
                for (verified, settings) in verified.iter().zip(&job.settings) {
                    if !self.subject.is_on_emulator() {
                        verified.audited(mode)?.close_in_full(&mut Stopwatch::idle(&mut *clock()?, 1))?;
                    }
                    self.subject.check_beyond_its_trial(settings)?;
                }
                Ok(Measured::default())
            }
            Effort::Count => {
                let candidate = built.last().or(built_default);
                let count = |candidate| self.subject.count(candidate, &self.trial.first.case, job.pass);
                let counted = candidate.map(count).transpose()?;
                let estimate = counted.as_ref().and_then(Estimated::of);
                Ok(Measured { counters: counted.as_ref().map(profile::counts::total), estimate, ..Measured::default() })
            }
            Effort::Screen { cutoff } => screen(workloads(&verified, mode)?, job.pass, &mut *clock()?, cutoff),
            Effort::Final { seconds } => {
                let measured = final_rounds(&verified, (job.pass, mode), &mut *clock()?, seconds)?;
                for finalist in &verified {
                    finalist.check_again().map_err(when(&finalist.implementation().identity().settings.to_string()))?;
                }
                Ok(measured)
            }
        }
    }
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
        return Ok(Measured { samples, stopped_early: true, ..Measured::default() });
    }
    Ok(Measured { samples: sample(&mut workloads, pass, clock, &SCREEN)?, ..Measured::default() })
}

/// Where tensors lie in memory changes a time by a few percent, so each round places them afresh in another order.
fn final_rounds(
    verified: &[&Verified],
    (pass, mode): (Pass, Mode),
    clock: &mut dyn Clock,
    seconds: f64,
) -> Result<Measured, Halt> {
    // A GPU's events leave out most of the time that a run takes, so the first round goes by a budget of real time.
    let budget = Runs::Budget { seconds: seconds / FINAL_ROUNDS as f64, least: 2, most: MOST_RUNS_IN_A_ROUND };
    let mut sampling = Sampling { warm_up_seconds: 0.01, runs: budget };
    let mut order = verified.to_vec();
    let mut samples = vec![Vec::new(); verified.len()];
    for round in 0..FINAL_ROUNDS {
        for (place, found) in sample(&mut workloads(&order, mode)?, pass, clock, &sampling)?.into_iter().enumerate() {
            sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Exactly(found.len()) };
            samples[(place + round) % verified.len()].extend(found);
        }
        order.rotate_left(1);
    }
    Ok(Measured { samples, ..Measured::default() })
}

fn workloads<'a>(verified: &[&Verified<'a>], mode: Mode) -> Result<Vec<Box<dyn Workload + 'a>>> {
    verified.iter().map(|verified| verified.workload(mode)).collect()
}

fn sample(
    boxed: &mut [Box<dyn Workload + '_>],
    pass: Pass,
    clock: &mut dyn Clock,
    sampling: &Sampling,
) -> Result<Vec<Vec<f64>>, Halt> {
    let mut workloads: Vec<&mut dyn Workload> = boxed.iter_mut().map(|workload| &mut **workload as _).collect();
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
    use crate::timing::WallClock;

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
