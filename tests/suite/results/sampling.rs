use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use lltm::{
    Result,
    unstable::timing::{Clock, Control, Runs, Sampling, Stopwatch, WallClock, Workload, measure},
};
use tch::Device;

/// Time moves only when a workload says so.
struct ScriptedClock {
    now: Rc<Cell<f64>>,
    started: f64,
}

impl Clock for ScriptedClock {
    fn start(&mut self) -> Result<()> {
        self.started = self.now.get();
        Ok(())
    }

    fn stop(&mut self) -> Result<f64> {
        Ok(self.now.get() - self.started)
    }

    fn elapsed(&self) -> f64 {
        self.now.get()
    }

    fn rest(&mut self, time: Duration) {
        self.now.set(self.now.get() + time.as_secs_f64());
    }
}

struct Scripted {
    now: Rc<Cell<f64>>,
    runs: usize,
    seconds: fn(usize) -> f64,
}

impl Workload for Scripted {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.runs += 1;
        watch.time("work", || {
            self.now.set(self.now.get() + (self.seconds)(self.runs));
            Ok(())
        })
    }
}

fn sample_until_tight(seconds: fn(usize) -> f64, most: usize) -> Vec<f64> {
    let now = Rc::new(Cell::new(0.0));
    let mut clock = ScriptedClock { now: now.clone(), started: 0.0 };
    let sampling = Sampling::new(Runs::UntilTight { precision: 0.01, seconds: 5.0, most });
    let mut workload = Scripted { now, runs: 0, seconds };
    measure(&mut [&mut workload], &mut clock, &sampling, &mut |_| {}).unwrap().remove(0).remove(0).samples
}

#[test]
fn steady_work_stops_early_and_drifting_work_at_a_limit() {
    assert_eq!(sample_until_tight(|_| 1e-3, usize::MAX).len(), 30);
    let drifting = |run| 1e-3 + run as f64 * 1e-5;
    let spent: f64 = sample_until_tight(drifting, usize::MAX).iter().sum();
    assert!((4.999..5.2).contains(&spent), "{spent}");
    assert_eq!(sample_until_tight(drifting, 77).len(), 77);
}

/// The samples of 100 spread runs, and how long it took to get them.
fn spread(seconds: fn(usize) -> f64) -> (Vec<f64>, f64) {
    let now = Rc::new(Cell::new(0.0));
    let mut clock = ScriptedClock { now: now.clone(), started: 0.0 };
    let sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Spread(100) };
    let mut phases =
        measure(&mut [&mut Scripted { now, runs: 0, seconds }], &mut clock, &sampling, &mut |_| {}).unwrap();
    (phases.remove(0).remove(0).samples, clock.elapsed())
}

#[test]
fn spread_runs_rest_between_stretches_unless_those_are_long() {
    // Each run's time gives its number away, and with that the runs that were not kept.
    let (samples, seconds) = spread(|run| 1e-3 + run as f64 * 1e-9);
    let gaps = samples.array_windows().map(|[one, next]| ((next - one) * 1e9).round() as usize - 1);
    let wakings: Vec<(usize, usize)> = (1..).zip(gaps).filter(|&(_, dropped)| dropped > 0).collect();
    assert_eq!(wakings, (5..100).step_by(5).map(|run| (run, 25)).collect::<Vec<_>>());
    assert!(samples.len() == 100 && (3.8..3.82).contains(&seconds), "{seconds}");
    assert_eq!(spread(|_| 0.25).1, 101.0 * 0.25);
}

#[test]
fn the_control_gives_one_sample_a_run() {
    let sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Exactly(3) };
    let mut control = Control::new(Device::Cpu).unwrap();
    let phases = measure(&mut [&mut control], &mut WallClock::new(Device::Cpu), &sampling, &mut |_| {}).unwrap();
    let [phase] = &phases[0][..] else { panic!("{phases:?}") };
    assert_eq!((phase.name.as_str(), phase.samples.len()), ("dense-layer-1", 3));
}

/// Writes its letter for each run, and a dot when it is suspended.
struct Logged<'a> {
    letter: char,
    log: &'a RefCell<String>,
    work: Scripted,
    process: Option<u32>,
}

impl Workload for Logged<'_> {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.log.borrow_mut().push(self.letter);
        self.work.run(watch)
    }

    fn process(&self) -> Option<u32> {
        self.process
    }

    fn suspend(&mut self) {
        self.log.borrow_mut().push('.');
    }
}

/// The order of calls, and how many of each workload's were kept.
fn turns(seconds: fn(usize) -> f64, runs: usize, processes: [Option<u32>; 2]) -> (String, Vec<usize>) {
    let now = Rc::new(Cell::new(0.0));
    let log = RefCell::default();
    let logged =
        |letter, process| Logged { letter, log: &log, work: Scripted { now: now.clone(), runs: 0, seconds }, process };
    let mut first = logged('a', processes[0]);
    let mut second = logged('b', processes[1]);
    let clock = &mut ScriptedClock { now: now.clone(), started: 0.0 };
    let sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Exactly(runs) };
    let phases = measure(&mut [&mut first, &mut second], clock, &sampling, &mut |_| {}).unwrap();
    (log.take(), phases.iter().map(|phases| phases[0].samples.len()).collect())
}

#[test]
fn workloads_take_turns_in_an_order_that_reverses_every_round() {
    assert_eq!(turns(|_| 1.0, 4, [None; 2]), (["ab", "ab", "ba", "ab", "ba"].concat(), vec![4, 4]));
    // A turn of several short runs starts with one that is not kept.
    assert_eq!(turns(|_| 0.004, 5, [None; 2]), (["ab", "aaabbb", "bbbaaa", "aabb"].concat(), vec![5, 5]));
    assert_eq!(turns(|_| 1.0, 2, [Some(1), Some(2)]), (["ab..", "a.b.", "b.a."].concat(), vec![2, 2]));
}
