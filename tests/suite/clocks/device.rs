//! The device clocks, on the stand-in driver.

use std::{thread::sleep, time::Duration};

use lltm::{
    Result,
    unstable::{
        bench,
        cell::op::Recipe,
        cell::{Cell, Dtype, Settings, Shape, cuda::Source},
        check::{Passes, Rigour, Verified},
        gpu::{self, Method, Target, Timer},
        op::Mode,
        report::ClockKind,
        timing::{Runs, Sampling, Stopwatch, Workload, can_time, clock_of, measure},
    },
};
use tch::{Kind, Tensor};

use super::emulator;
use crate::support::{alone, on_gpu};

const METHODS: [Method; 3] = [Method::Warm, Method::Flushed, Method::Graph];
const THREE_RUNS: Sampling = Sampling { warm_up_seconds: 0.0, runs: Runs::Exactly(3) };

/// Waits for the current stream, on the runs that `when` picks.
struct Waiting {
    target: Target,
    runs: usize,
    when: fn(usize) -> bool,
}

impl Workload for Waiting {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.runs += 1;
        watch.time("first", || Ok(()))?;
        let stream = || self.target.stream(&self.target.context()?);
        watch.time("second", || if (self.when)(self.runs) { Ok(stream()?.synchronize()?) } else { Ok(()) })
    }
}

#[test]
fn neither_the_hosts_time_nor_the_flush_is_counted() {
    let Some(target) = emulator(60.0) else { return };
    for method in METHODS {
        let mut timer = Timer::new(target, method).unwrap();
        let filled = gpu::emulator().unwrap().totals().unwrap().filled_bytes;
        timer.start(false).unwrap();
        sleep(Duration::from_millis(30));
        let seconds = timer.stop().unwrap().unwrap();
        // A graph's short hold may run out on a busy machine.
        assert!(seconds == 0.0 || method == Method::Graph, "{method:?}: {seconds}");
        let flushed = gpu::emulator().unwrap().totals().unwrap().filled_bytes - filled;
        assert_eq!(flushed, if method == Method::Flushed { 2 << 20 } else { 0 });
    }
}

#[test]
fn every_clock_sees_the_kernels_and_labels_its_records() {
    let Some(target) = emulator(60.0) else { return };
    let cell = Cell::cuda(target, &Source::built_in(), &Settings::default()).unwrap();
    let trial = Recipe::new(Shape::new(2, 3, 4), Dtype::F32, Rigour::Timing).trial(1, Passes::Both).unwrap();
    let verified = [Verified::new(&cell, &trial).unwrap()];
    for (kind, mode) in ClockKind::ALL.into_iter().flat_map(|kind| [(kind, Mode::Direct), (kind, Mode::Autograd)]) {
        let mut clock = clock_of(kind, target).unwrap();
        let record = bench::time(&verified, mode, bench::Beside::Control, &mut *clock, &THREE_RUNS, &mut |_| {})
            .unwrap()
            .remove(0);
        assert_eq!((record.clock, record.emulated, &record.failed), (kind, true, &None));
        for samples in [record.samples("forward"), record.samples("backward")] {
            assert!(samples.len() == 3 && samples.iter().all(|&seconds| seconds > 0.0), "{kind:?}: {samples:?}");
        }
    }
}

#[test]
fn work_that_waits_for_the_device_is_refused_and_does_not_hang() {
    let Some(target) = emulator(0.02) else { return };
    let mut always = Waiting { target, runs: 0, when: |_| true };
    assert!(!can_time(&mut always, &mut *clock_of(ClockKind::DeviceWarm, target).unwrap()).unwrap());
    let refusal = can_time(&mut always, &mut *clock_of(ClockKind::GraphReplay, target).unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("CAPTURE"), "{refusal}");
    assert!(target.stream(&target.context().unwrap()).unwrap().cu_stream().is_null(), "the stream is put back");
}

#[test]
fn first_calls_may_wait_and_a_spoiled_run_is_taken_again() {
    let Some(target) = emulator(0.5) else { return };
    let mut first_only = Waiting { target, runs: 0, when: |run| run == 1 };
    assert!(can_time(&mut first_only, &mut *clock_of(ClockKind::GraphReplay, target).unwrap()).unwrap());

    // Two rehearsals and one run to warm up come before the samples.
    let mut once = Waiting { target, runs: 0, when: |run| run == 5 };
    let mut clock = clock_of(ClockKind::DeviceWarm, target).unwrap();
    let phases = measure(&mut [&mut once], &mut *clock, &THREE_RUNS, &mut |_| {}).unwrap().remove(0);
    assert!(once.runs >= 7);
    assert!(phases.iter().all(|phase| phase.samples == [0.0; 3]), "{phases:?}");
}

#[test]
fn a_full_queue_ends_the_hold_and_is_no_limit_for_a_graph() {
    let Some(target) = emulator(0.2) else { return };
    let context = target.context().unwrap();
    let event = context.new_event(None).unwrap();
    for method in METHODS {
        let mut timer = Timer::new(target, method).unwrap();
        timer.start(false).unwrap();
        let stream = target.stream(&context).unwrap();
        (0..2000).for_each(|_| event.record(&stream).unwrap());
        assert_eq!(timer.stop().unwrap().is_some(), method == Method::Graph);
    }
}

#[test]
fn a_dropped_timer_lets_its_stream_go() {
    let Some(target) = emulator(1e6) else { return };
    let context = target.context().unwrap();
    for method in METHODS {
        let mut timer = Timer::new(target, method).unwrap();
        timer.start(false).unwrap();
        assert_eq!(gpu::is_busy(&context.default_stream()), method != Method::Graph);
        drop(timer);
        target.stream(&context).unwrap().synchronize().unwrap();
    }
}

/// Counts its passes on the host and on the GPU.
struct Counting {
    called: i64,
    ran: Tensor,
}

impl Workload for Counting {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        let pass = |_| {
            self.called += 1;
            Ok(self.ran.f_add_scalar_(1).map(drop)?)
        };
        watch.time_passes("forward", pass).map(drop)
    }
}

/// `modules::gpu` holds Python's side to the same rule.
#[test]
fn each_captured_pass_runs_once() {
    if !on_gpu() || !alone() {
        return;
    }
    let target = Target::Gpu(0);
    let mut counting = Counting { called: 0, ran: Tensor::zeros([1], (Kind::Int64, target.device())) };
    let mut clock = clock_of(ClockKind::GraphReplay, target).unwrap();
    measure(&mut [&mut counting], &mut *clock, &THREE_RUNS, &mut |_| {}).unwrap();
    assert!(counting.called >= 3);
    assert_eq!(counting.ran.int64_value(&[0]), counting.called);
}
