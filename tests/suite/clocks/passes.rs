//! How many passes make one sample.

use std::{cell, rc::Rc};

use lltm::{
    Result,
    unstable::{
        bench,
        cell::op::Recipe,
        cell::{Cell, Dtype, Settings, Shape, cuda::Source},
        check::{self, Rigour, Verified},
        gpu::Target,
        op::Mode,
        report::{ClockKind, Phase},
        timing::{Clock, Runs, Sampling, Stopwatch, Workload, clock_of, measure},
    },
};

use crate::support::{alone, on_gpu};

const MICROSECOND: f64 = 1e-6;
const RESOLUTION: f64 = 0.5 * MICROSECOND;

#[derive(Default)]
struct Card {
    now: cell::Cell<f64>,
    passes_since_start: cell::Cell<usize>,
    most_passes_in_a_reading: cell::Cell<usize>,
}

/// It reads whole steps of its resolution.
struct Events {
    card: Rc<Card>,
    flushes: bool,
    started: f64,
}

impl Events {
    fn read(&self) -> f64 {
        (self.card.now.get() / RESOLUTION).floor() * RESOLUTION
    }
}

impl Clock for Events {
    fn start(&mut self) -> Result<()> {
        self.card.passes_since_start.set(0);
        self.started = self.read();
        Ok(())
    }

    fn stop(&mut self) -> Result<f64> {
        self.card.most_passes_in_a_reading.update(|most| most.max(self.card.passes_since_start.get()));
        Ok(self.read() - self.started)
    }

    fn elapsed(&self) -> f64 {
        self.card.now.get()
    }

    fn resolution(&self) -> Option<f64> {
        Some(RESOLUTION)
    }

    fn prepares_each_pass(&self) -> bool {
        self.flushes
    }
}

struct Passes {
    card: Rc<Card>,
    microseconds: [f64; 2],
}

impl Workload for Passes {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        for (phase, microseconds) in ["forward", "backward"].into_iter().zip(self.microseconds) {
            watch.time_passes(phase, |_| {
                self.card.now.update(|now| now + microseconds * MICROSECOND);
                self.card.passes_since_start.update(|count| count + 1);
                Ok(())
            })?;
        }
        Ok(())
    }
}

/// The two phases, and the most passes that one reading held.
fn sample(microseconds: [f64; 2], flushes: bool) -> (Vec<Phase>, usize) {
    let card = Rc::new(Card::default());
    let mut clock = Events { card: card.clone(), flushes, started: 0.0 };
    let sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Exactly(5) };
    let phases = measure(&mut [&mut Passes { card: card.clone(), microseconds }], &mut clock, &sampling, &mut |_| {});
    (phases.unwrap().remove(0), card.most_passes_in_a_reading.get())
}

#[test]
fn a_short_pass_is_read_to_half_a_percent() {
    let (phases, together) = sample([5.23, 9.87], false);
    assert_eq!((phases[0].passes, together), (Some(20), 20));
    for (phase, microseconds) in phases.iter().zip([5.23, 9.87]) {
        let is_close = |seconds: &f64| (seconds / MICROSECOND / microseconds - 1.0).abs() < 0.005;
        assert!(phase.samples.len() == 5 && phase.samples.iter().all(is_close), "{phase:?}");
    }
}

#[test]
fn behind_a_flush_each_pass_has_its_own_reading() {
    let (phases, together) = sample([5.23, 9.87], true);
    assert_eq!((phases[0].passes, together, phases[0].samples.len()), (Some(20), 1, 5));
}

#[test]
fn long_passes_are_not_repeated_beyond_what_the_queue_holds() {
    let passes = |microseconds| sample(microseconds, false).1;
    assert_eq!([passes([150.0, 300.0]), passes([5.23, 120.0]), passes([0.0, 0.0])], [1, 4, 32]);
}

/// A GPU's clock that claims to be so coarse that every pass needs repeating.
struct Coarse(Box<dyn Clock>);

impl Clock for Coarse {
    fn start(&mut self) -> Result<()> {
        self.0.start()
    }

    fn stop(&mut self) -> Result<f64> {
        self.0.stop()
    }

    fn elapsed(&self) -> f64 {
        self.0.elapsed()
    }

    fn kind(&self) -> ClockKind {
        self.0.kind()
    }

    fn resolution(&self) -> Option<f64> {
        Some(1e3)
    }

    fn prepares_each_pass(&self) -> bool {
        self.0.prepares_each_pass()
    }

    fn rehearse(&mut self, workload: &mut dyn Workload, passes: usize) -> Result<()> {
        self.0.rehearse(workload, passes)
    }

    fn take_spoiled(&mut self) -> bool {
        self.0.take_spoiled()
    }
}

#[test]
fn the_cell_makes_many_passes_for_each_sample_on_a_gpu() {
    // While it captures a graph, no other thread may wait for the device.
    if !on_gpu() || !alone() {
        return;
    }
    let cell = Cell::cuda(Target::Gpu(0), &Source::built_in(), &Settings::default()).unwrap();
    let trial = Recipe::new(Shape::new(1, 1, 1), Dtype::F32, Rigour::Timing).trial(1, check::Passes::Both).unwrap();
    let verified = [Verified::new(&cell, &trial).unwrap()];
    let sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Exactly(2) };
    for (kind, mode) in ClockKind::ALL[1..].iter().flat_map(|&kind| [(kind, Mode::Direct), (kind, Mode::Autograd)]) {
        let mut clock = Coarse(clock_of(kind, Target::Gpu(0)).unwrap());
        assert_eq!(clock.prepares_each_pass(), kind == ClockKind::DeviceFlushed);
        let record =
            bench::time(&verified, mode, bench::Beside::Control, &mut clock, &sampling, &mut |_| {}).unwrap().remove(0);
        let phases = record.phases.iter().chain(&record.control).chain(&record.empty_kernel);
        let counts: Vec<_> = phases.map(|phase| (phase.passes, phase.samples.len())).collect();
        assert_eq!(counts, [(Some(32), 2); 4], "{record:?}");
    }
}
