//! The runner against a mock op, whose implementations err on demand and claim their times.

use std::{cell::Cell, rc::Rc, sync::Mutex};

use tch::{Device, Tensor};

use super::*;
use crate::{
    Error, Result,
    check::{Passes, Rigour, Trial, tolerance::Tolerance, values},
    gpu::Target,
    op::*,
    report::{ClockKind, Record},
    timing::Stopwatch,
};

/// `y = 2 x`, with no gradient.
struct Doubling(Signature);

impl Op for Doubling {
    fn name(&self) -> String {
        "doubling".into()
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn solve(&self, case: &Case) -> Result<Solution> {
        let truth = case.inputs["x"].to_kind(tch::Kind::Double) * 2;
        let mut tolerance = Tolerance::new(values(&truth)?, &[], 0.0, Precision::F32);
        tolerance.allow_absolute(1e-5);
        Ok(Solution::Answers(vec![tolerance.finish("y", Part::Forward, &truth, tch::Kind::Float, &[])]))
    }

    fn other_values(&self, case: &Case) -> Result<Case> {
        case.map(|_, tensor| Ok(tensor + 1))
    }
}

fn trial() -> Result<Trial> {
    let input = Input { name: "x".into(), role: Role::Argument, is_differentiable: false };
    let signature = Signature { inputs: vec![input], outputs: vec![Output { name: "y".into(), incoming: None }] };
    let inputs = [("x", Tensor::from_slice(&[1.5_f32, 2.5, 3.5]))].into_iter().collect();
    let case =
        Case::new(inputs, NamedTensors::default(), Dimensions { sizes: vec![("length".into(), 3)], steps: None });
    Trial::new(Rc::new(Doubling(signature)), case, Rigour::Timing, Passes::Both)
}

#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    Right,
    Wrong,
    WrongOnceTimed,
    /// Only in timed runs, so that no check before or after them sees it.
    WrongOnEveryNthRun(usize),
}

struct Mock {
    identity: Identity,
    behaviour: Behaviour,
    timed_runs: Cell<usize>,
}

impl Mock {
    fn new(name: &str, behaviour: Behaviour) -> Self {
        Self { identity: Identity { name: name.into(), ..Identity::default() }, behaviour, timed_runs: Cell::new(0) }
    }
}

impl Implementation for Mock {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn device(&self) -> Device {
        Device::Cpu
    }

    fn target(&self) -> Option<Target> {
        None
    }

    fn has_backward(&self) -> bool {
        false
    }

    fn call(&self, call: &Call) -> Attempt<NamedTensors> {
        let is_wrong = match self.behaviour {
            Behaviour::Right | Behaviour::WrongOnEveryNthRun(_) => false,
            Behaviour::Wrong => true,
            Behaviour::WrongOnceTimed => self.timed_runs.get() > 0,
        };
        Ok([("y", &call.case.inputs["x"] * if is_wrong { 3 } else { 2 })].into_iter().collect())
    }

    fn timed_calls(&self, timetable: &Timetable) -> Result<Box<dyn TimedCalls + '_>> {
        Ok(Box::new(MockCalls { mock: self, sets: timetable.sets.iter().map(NamedTensors::shallow_clone).collect() }))
    }
}

struct MockCalls<'a> {
    mock: &'a Mock,
    sets: Vec<NamedTensors>,
}

impl TimedCalls for MockCalls<'_> {
    fn run(&mut self, feeds: &mut dyn FnMut() -> Feed, watch: &mut Stopwatch) -> Result<Vec<(usize, NamedTensors)>> {
        let runs = self.mock.timed_runs.get() + 1;
        self.mock.timed_runs.set(runs);
        watch.accept("forward", Some(0.25));
        let Feed::Known { set, .. } = feeds() else { return Ok(Vec::new()) };
        let is_wrong = matches!(self.mock.behaviour, Behaviour::WrongOnEveryNthRun(nth) if runs.is_multiple_of(nth));
        Ok(vec![(set, [("y", &self.sets[set]["x"] * if is_wrong { 3 } else { 2 })].into_iter().collect())])
    }
}

#[derive(Default)]
struct Transcript(Mutex<Vec<String>>);

impl Observer for Transcript {
    fn note(&self, text: &str) {
        self.0.lock().unwrap().push(text.into());
    }

    fn warn(&self, text: &str) {
        self.note(text);
    }

    fn still_busy(&self, _: &str, _: u64) {}

    fn begin(&self, _: &str, _: usize) -> Box<dyn Steps> {
        Box::new(Self::default())
    }

    fn fatal(&self, error: &Error) {
        panic!("{error}");
    }
}

impl Steps for Transcript {
    fn reach(&self, _: usize, _: usize) {}
}

fn timing(pacing: Pacing, observer: &Transcript) -> Timing<'_> {
    let runs = RunCount::Exactly(5);
    Timing { runs, pacing, mode: Mode::Direct, clock: ClockKind::Wall, is_repeat: false, has_controls: true, observer }
}

fn time(mocks: &[Mock], timing: Timing) -> Vec<Record> {
    let all: Vec<&dyn Implementation> = mocks.iter().map(|mock| mock as _).collect();
    timing.check_and_time(&all, trial, Purpose::Table).unwrap()
}

#[test]
fn a_wrong_implementation_is_never_run_by_the_clock_and_the_others_are() {
    let mocks = [Mock::new("wrong", Behaviour::Wrong), Mock::new("right", Behaviour::Right)];
    let records = time(&mocks, timing(Pacing::Burst, &Transcript::default()));
    assert_eq!(mocks[0].timed_runs.get(), 0);
    assert!(records[0].failed.is_some() && records[0].phases.is_empty());
    assert_eq!(records[1].samples("forward"), [0.25; 5]);
    assert!(matches!(require_right(&records), Err(Error::Failed(text)) if text.starts_with("wrong at 3 f32")));
}

#[test]
fn one_that_goes_wrong_while_it_is_timed_keeps_no_times() {
    let mocks = [Mock::new("late", Behaviour::WrongOnceTimed)];
    let records = time(&mocks, timing(Pacing::Burst, &Transcript::default()));
    assert!(mocks[0].timed_runs.get() > 0);
    assert!(records[0].failed.is_some() && records[0].phases.is_empty());
}

#[test]
fn one_that_is_wrong_only_in_some_timed_runs_keeps_no_times() {
    for nth in [2, 64, 100] {
        let mocks = [Mock::new("rare", Behaviour::WrongOnEveryNthRun(nth))];
        let transcript = Transcript::default();
        let records = time(&mocks, Timing { runs: RunCount::Exactly(100), ..timing(Pacing::Burst, &transcript) });
        assert!(records[0].failed.as_ref().is_some_and(|cause| cause.contains("`y` is wrong")), "{records:?}");
        assert!(records[0].phases.is_empty());
    }
}

#[test]
fn controls_run_only_if_they_are_wanted() {
    for has_controls in [false, true] {
        let transcript = Transcript::default();
        let timing = Timing { has_controls, ..timing(Pacing::Burst, &transcript) };
        assert_eq!(time(&[Mock::new("right", Behaviour::Right)], timing)[0].control.is_some(), has_controls);
    }
}

#[test]
fn spread_runs_are_announced() {
    let notes = |pacing| {
        let transcript = Transcript::default();
        time(&[Mock::new("right", Behaviour::Right)], timing(pacing, &transcript));
        transcript.0.into_inner().unwrap().concat()
    };
    assert!(!notes(Pacing::Burst).contains("--pacing"));
    assert!(notes(Pacing::Spread).contains("--pacing burst"));
}

#[test]
fn an_examination_reports_a_defect_once_and_goes_on_with_the_others() {
    let mocks = [Mock::new("wrong", Behaviour::Wrong), Mock::new("right", Behaviour::Right)];
    let mut failures = Vec::new();
    let mut listener = |event: Event| {
        if let Event::Failed { name, label, .. } = event {
            failures.push(format!("{name} at {label}"));
        }
        Ok(())
    };
    let mut examination = Examination::new(Policy::default(), &mut listener);
    for mock in &mocks {
        examination.enter(mock.identity.name.clone(), mock, Settings::default());
    }
    for label in ["first", "second"] {
        examination.put(&trial().unwrap(), label).unwrap();
    }
    let verdicts = examination.verdicts();
    assert_eq!(failures, ["wrong at first"]);
    assert_eq!((verdicts[1].outcome(), verdicts[1].cases_passed()), (Outcome::Ok, 2));
    assert_eq!(require_passed(&verdicts).unwrap_err().to_string(), "wrong failed the check");
}
