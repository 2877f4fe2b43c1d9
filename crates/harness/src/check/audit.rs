//! Judges the timed runs themselves, outside the clock.
//!
//! No two runs in a row get the same arguments. Most get the case's, scaled by a random factor, so that no remembered
//! answer fits. Runs drawn at random get one of two sets whose answers are known, and their results are judged.

use std::time::{Duration, Instant};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::{Passes, Reference, Trial, reference::Scope, when};
use crate::{
    Result, interrupt,
    op::{
        Call, Case, Feed, Implementation, Mode, NamedTensors, Role, Signature, TimedCalls, Timetable, holds_fractions,
    },
    report::ClockKind,
    timing::{Stopwatch, Workload},
    torch,
};

/// The share of the runs that is judged.
const DRAWN: f64 = 1.0 / 8.0;
/// Scaled by this much at least, values stay in the op's domain, and take as long.
const LEAST_FACTOR: f64 = 0.9;
/// After the timing, about as many runs again are all judged, within these bounds. They have the same untouched
/// arguments, so that a fault shows which comes on every nth call, or once a call is repeated.
const CLOSING_RUNS: std::ops::RangeInclusive<usize> = 16..=128;
const CLOSING_TIME: Duration = Duration::from_secs(2);
/// A shorter run would feel the caches that judging has disturbed, so an untimed one follows.
const SHORT_RUN: Duration = Duration::from_millis(5);

/// Arguments whose answers are known, for the incoming gradients that a timed run has.
pub(super) struct KnownSet {
    reference: Reference,
    passes: Passes,
    /// The answers of the op's own implementation. It cannot be called while it is being timed.
    own: Option<NamedTensors>,
}

impl KnownSet {
    /// The first has the trial's own case. The second has other arguments, and the same parameters.
    pub(super) fn both(trial: &Trial, mode: Mode) -> Result<Vec<Self>> {
        let signature = trial.op.signature();
        let case = &trial.first.case;
        let other = trial.second.as_ref().map_or(case, |second| &second.case);
        let with_arguments_of = |source: &Case| {
            case.map(|name, tensor| match signature.role(name) {
                Some(Role::Argument) => Ok(source.inputs[name].shallow_clone()),
                None if mode == Mode::Autograd => Ok(tensor.f_ones_like()?),
                _ => Ok(tensor.shallow_clone()),
            })
        };
        // Other values can make a recurrence chaotic, and then the trial's own outputs are all that is known.
        let known = |case| Reference::of(&*trial.op, case).ok().filter(|found| found.why_not_judged().is_none());
        let first = match known(with_arguments_of(case)?) {
            Some(reference) => (reference, Passes::Both),
            None => (Reference::of(&*trial.op, case.shallow_clone())?, Passes::Forward),
        };
        let second = known(with_arguments_of(other)?).map(|reference| (reference, Passes::Both));
        let set = |(reference, passes): (Reference, Passes)| {
            let wanted = if mode.has_backward() { signature.differentiable() } else { Vec::new() };
            let own = trial.op.own_implementation().and_then(|own| {
                let as_timed = if mode == Mode::Autograd {
                    with_gradients_of_sums(&reference.case)
                } else {
                    Ok(reference.case.shallow_clone())
                };
                own.call(&Call::through_autograd(&as_timed.ok()?, &wanted)).ok()
            });
            // A run may have several passes, each of which updates the buffers.
            Self { reference: reference.without(|name| signature.role(name) == Some(Role::State)), passes, own }
        };
        Ok([Some(first), second].into_iter().flatten().map(set).collect())
    }
}

/// The gradient of a sum is one element, expanded.
fn with_gradients_of_sums(case: &Case) -> Result<Case> {
    let expanded = |ones: &tch::Tensor| ones.f_new_ones(&[] as &[i64], (ones.kind(), ones.device()))?.f_expand_as(ones);
    Ok(Case { incoming: case.incoming.map(|_, ones| Ok(expanded(ones)?))?, ..case.shallow_clone() })
}

/// Decides what each run gets.
struct Draws {
    random: Pcg64Mcg,
    sets: usize,
    runs: usize,
    judged: usize,
    is_closing: bool,
}

impl Draws {
    fn next(&mut self) -> Feed {
        self.runs += 1;
        if self.is_closing {
            return Feed::Known { set: 0, rewarms: false };
        }
        // The first runs, which warm up, are of each set.
        if self.judged < self.sets || (self.sets > 0 && self.random.random_bool(DRAWN)) {
            self.judged += 1;
            return Feed::Known { set: self.judged % self.sets, rewarms: true };
        }
        self.scaled()
    }

    fn scaled(&mut self) -> Feed {
        Feed::Scaled(self.random.random_range(LEAST_FACTOR..1.0))
    }
}

/// An implementation's timed calls, as a workload that fails at a wrong result.
pub struct Audited<'a> {
    calls: Box<dyn TimedCalls + 'a>,
    sets: &'a [KnownSet],
    wanted: Vec<&'a str>,
    is_on_gpu: bool,
    draws: Draws,
    /// For each set, the last results that were judged. The same bits need no second look.
    passed: Vec<NamedTensors>,
}

impl<'a> Audited<'a> {
    pub(super) fn new(
        implementation: &'a dyn Implementation,
        signature: &'a Signature,
        case: &Case,
        sets: &'a [KnownSet],
        mode: Mode,
    ) -> Result<Self> {
        let of_role = |role| case.inputs.iter().filter(move |(name, _)| signature.role(name) == Some(role));
        let mut scaled = Vec::new();
        for (name, tensor) in of_role(Role::Argument) {
            scaled.extend(holds_fractions(tensor)?.then_some(name));
        }
        let changing = |case: &Case| {
            let names = of_role(Role::Argument).chain(of_role(Role::State)).map(|(name, _)| name);
            names.map(|name| (name, case.inputs[name].shallow_clone())).collect()
        };
        let others = sets.iter().skip(1).map(|set| &set.reference.case);
        let timetable =
            Timetable { case, sets: [case].into_iter().chain(others).map(changing).collect(), scaled, mode };
        // An implementation must not be able to foresee the draws, so they do not follow --seed.
        let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        Ok(Self {
            calls: implementation.timed_calls(&timetable)?,
            sets,
            wanted: if mode.has_backward() { signature.differentiable() } else { Vec::new() },
            is_on_gpu: implementation.target().is_some(),
            draws: Draws {
                random: Pcg64Mcg::seed_from_u64(seed),
                sets: sets.len(),
                runs: 0,
                judged: 0,
                is_closing: false,
            },
            passed: sets.iter().map(|_| NamedTensors::default()).collect(),
        })
    }

    /// For a yardstick that has no true answers. Its runs are made in the same way, and none is judged.
    pub fn never(
        implementation: &'a dyn Implementation,
        signature: &'a Signature,
        case: &Case,
        mode: Mode,
    ) -> Result<Self> {
        Self::new(implementation, signature, case, &[], mode)
    }

    /// Makes the closing runs. `watch` must file nothing.
    pub fn close(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.close_with((self.draws.runs + CLOSING_RUNS.start()).min(*CLOSING_RUNS.end()), watch)
    }

    /// As many as follow a long timing.
    pub fn close_in_full(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.close_with(*CLOSING_RUNS.end(), watch)
    }

    fn close_with(&mut self, runs: usize, watch: &mut Stopwatch) -> Result<()> {
        let began = Instant::now();
        self.draws.is_closing = true;
        for _ in 0..runs {
            interrupt::check()?;
            self.run(watch).map_err(when("in the runs that follow the timed ones"))?;
            if began.elapsed() > CLOSING_TIME {
                break;
            }
        }
        Ok(())
    }

    fn judge(&mut self, set: usize, results: &NamedTensors) -> Result<()> {
        let KnownSet { reference, passes, own } = &self.sets[set];
        let passed = &self.passed[set];
        let is_known = |(name, tensor): (&str, &tch::Tensor)| {
            results
                .get(name)
                .is_some_and(|found| found.kind() == tensor.kind() && found.f_equal(tensor).unwrap_or(false))
        };
        if !passed.is_empty() && passed.iter().all(is_known) {
            return Ok(());
        }
        let scope = Scope { passes: *passes, wanted: &self.wanted, is_on_gpu: self.is_on_gpu };
        for verdict in reference.judge_beside(results, scope, || own.as_ref().map(NamedTensors::shallow_clone)) {
            verdict?;
        }
        self.passed[set] =
            results.map(|_, tensor| Ok(tensor.f_to_device_(tensor.device(), tensor.kind(), false, true)?))?;
        Ok(())
    }
}

impl Workload for Audited<'_> {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        let began = Instant::now();
        let kept = self.calls.run(&mut || self.draws.next(), watch)?;
        // Another process sees to its own caches.
        let is_sensitive =
            began.elapsed() < SHORT_RUN && watch.clock_kind() == ClockKind::Wall && self.process().is_none();
        let rewarms = is_sensitive && !kept.is_empty() && !self.draws.is_closing;
        torch::on_one_thread(|| kept.into_iter().try_for_each(|(set, results)| self.judge(set, &results)))?;
        if rewarms {
            self.calls.run(&mut || self.draws.scaled(), &mut watch.untimed())?;
        }
        Ok(())
    }

    fn announce(&mut self, runs: usize) {
        self.calls.announce(runs);
    }

    fn process(&self) -> Option<u32> {
        self.calls.process()
    }

    fn suspend(&mut self) {
        self.calls.suspend();
    }
}
