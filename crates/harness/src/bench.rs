//! Times implementations that have passed a check, side by side.

use tch::Device;

use crate::{
    Error, Result,
    check::{Audited, Verified, when},
    gpu,
    op::{Case, Costs, Identity, Implementation, Mode, Op, kind_name},
    report::{ClockKind, Phase, Record},
    timing::{
        Clock, Control, EmptyLaunch, Halt, ProductControl, Progress, Runs, Sampling, Stopwatch, WallClock, Workload,
        can_time, clock_of, measure_with_core_wait,
    },
    torch,
};

/// A workload that remembers whether it was the one to fail.
struct Watched<'a> {
    workload: Audited<'a>,
    has_failed: bool,
}

impl<'a> Watched<'a> {
    fn new(verified: &Verified<'a>, mode: Mode) -> Result<Self> {
        Ok(Self { workload: verified.audited(mode)?, has_failed: false })
    }

    /// The cause, if a closing run fails.
    fn close(mut self, clock: &mut dyn Clock, passes: usize) -> Result<Option<String>> {
        let closed = self.workload.close(&mut Stopwatch::idle(clock, passes));
        // No closing run is a sample.
        clock.take_spoiled();
        match closed {
            Err(Error::Failed(cause)) => Ok(Some(cause)),
            other => other.map(|()| None),
        }
    }
}

impl Workload for Watched<'_> {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.workload.run(watch).inspect_err(|_| self.has_failed = true).map_err(when("during timing"))
    }

    fn announce(&mut self, runs: usize) {
        self.workload.announce(runs);
    }

    fn process(&self) -> Option<u32> {
        self.workload.process()
    }

    fn suspend(&mut self) {
        self.workload.suspend();
    }
}

/// What every record says about where it ran.
pub fn describe_device(device: Device) -> Record {
    Record {
        device: gpu::device_name(device),
        threads: tch::get_num_threads() as usize,
        emulated: gpu::is_emulated(device),
        tf32: device.is_cuda().then(torch::allows_tf32).or(torch::tf32_is_chosen().then_some(true)),
        ..Record::default()
    }
}

/// A record with no times yet.
pub fn describe(implementation: &dyn Implementation, op: &dyn Op, case: &Case, mode: Mode) -> Record {
    let Identity { name, emulated, instruction_set, kernel_hash, settings, .. } = implementation.identity().clone();
    Record {
        workload: op.name(),
        name,
        shape: case.dimensions.label(),
        steps: case.dimensions.steps,
        dtype: kind_name(case.kind()),
        mode: mode.name().into(),
        emulated,
        instruction_set: instruction_set.map(String::from),
        kernel_hash,
        configuration: (!settings.is_empty()).then(|| settings.to_string()),
        ..describe_device(implementation.runs_on())
    }
}

/// A clock of this kind that can time it.
pub fn clock_for(implementation: &dyn Implementation, kind: ClockKind) -> Result<Box<dyn Clock>> {
    match implementation.target() {
        Some(target) => clock_of(kind, target),
        None if kind == ClockKind::Wall => Ok(Box::new(WallClock::new(Device::Cpu))),
        None => Err(Error::Invalid(format!(
            "--clock {} reads a GPU's events, and `{}` would run on the CPU; add --cuda, or run `cuda --emulate`",
            kind.name(),
            implementation.identity().name
        ))),
    }
}

/// Why this clock cannot time it, if it cannot.
pub fn obstacle(verified: &Verified, mode: Mode, clock: &mut dyn Clock) -> Result<Option<String>> {
    let is_fine = clock.kind() == ClockKind::Wall || can_time(&mut Watched::new(verified, mode)?, clock)?;
    Ok((!is_fine).then(|| Halt::Unqueueable.to_string()))
}

/// What takes turns with the implementations.
#[derive(Clone, Copy, PartialEq)]
pub enum Beside {
    /// On the same device. It shows drift between runs.
    Control,
    Nothing,
}

/// One record for each, timed in turns. One that fails while it is timed, or fails
/// its check afterwards, has that as its `failed`, and no times. The rest are timed again, or are `skipped` if it has
/// ended their device.
pub fn time(
    verified: &[Verified],
    mode: Mode,
    beside: Beside,
    clock: &mut dyn Clock,
    sampling: &Sampling,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<Record>> {
    let Some(first) = verified.first().map(Verified::implementation) else { return Ok(Vec::new()) };
    let target = first.target();
    let kind = clock.kind();
    let untimed = |verified: &Verified| Record {
        clock: kind,
        ..describe(verified.implementation(), verified.op(), verified.case(), mode)
    };
    let mut contestants = verified.iter().map(|verified| Watched::new(verified, mode)).collect::<Result<Vec<_>>>()?;
    // The emulator has no device tensors, so its events do not see libtorch's operations.
    let events_on_gpu = target.filter(|target| kind != ClockKind::Wall && target.device().is_cuda());
    let has_control = beside == Beside::Control && (kind == ClockKind::Wall || events_on_gpu.is_some());
    let mut control = has_control.then(|| Control::new(first.runs_on())).transpose()?;
    let is_spread = matches!(sampling.runs, Runs::Spread(_));
    let mut product = (has_control && is_spread).then(|| ProductControl::new(first.runs_on())).transpose()?;
    let mut empty_launch = events_on_gpu.map(EmptyLaunch::new).transpose()?;
    let mut workloads: Vec<&mut dyn Workload> = contestants.iter_mut().map(|contestant| contestant as _).collect();
    workloads.extend(control.as_mut().map(|control| control as &mut dyn Workload));
    workloads.extend(product.as_mut().map(|product| product as &mut dyn Workload));
    workloads.extend(empty_launch.as_mut().map(|launch| launch as &mut dyn Workload));
    let mut throttle = target.and_then(gpu::Throttle::of);
    let measured = measure_with_core_wait(&mut workloads, clock, sampling, &mut |done| {
        throttle.iter_mut().for_each(gpu::Throttle::take_reading);
        progress(done);
    });
    let (mut measured, core_wait) = match (measured, contestants.iter().position(|contestant| contestant.has_failed)) {
        (Err(Halt::Error(Error::Failed(cause))), Some(culprit)) => {
            drop((contestants, control, product, empty_launch));
            let failed = verified[culprit];
            let rest: Vec<Verified> = [&verified[..culprit], &verified[culprit + 1..]].concat();
            let mut records = if rest.iter().all(|one| one.implementation().why_lost().is_none()) {
                time(&rest, mode, beside, clock, sampling, progress)?
            } else {
                let name = &failed.implementation().identity().name;
                let skipped = Some(format!("{name} failed while they were timed in turns"));
                rest.iter().map(|one| Record { skipped: skipped.clone(), ..untimed(one) }).collect()
            };
            records.insert(culprit, Record { failed: Some(cause), ..untimed(&failed) });
            return Ok(records);
        }
        (other, _) => other?,
    };
    let mut late_faults = Vec::new();
    for ((contestant, verified), phases) in contestants.into_iter().zip(verified).zip(&measured) {
        let passes = phases.first().and_then(|phase| phase.passes).unwrap_or(1);
        // Another's fault may have ended its device.
        let can_run = verified.implementation().why_lost().is_none();
        late_faults.push(if can_run { contestant.close(clock, passes)? } else { None });
    }
    let mut others = measured.split_off(verified.len()).into_iter().flatten();
    let control = control.and_then(|_| others.next());
    let product_control = product.and_then(|_| others.next());
    let empty_kernel = others.next();
    let throttled = throttle.is_some_and(|throttle| throttle.clock_dropped());

    let record = |((verified, mut phases), failed): ((&Verified, Vec<Phase>), Option<String>)| {
        let record = untimed(verified);
        if failed.is_some() {
            return Ok(Record { failed, ..record });
        }
        if let Some(reason) = verified.implementation().why_lost() {
            return Ok(Record { skipped: Some(reason), ..record });
        }
        match verified.check_again() {
            Err(Error::Failed(cause)) => return Ok(Record { failed: Some(cause), ..record }),
            other => other?,
        }
        let costs = verified.op().costs(verified.case()).map(|Costs { forward, backward }| [forward, backward]);
        for (phase, cost) in phases.iter_mut().zip(costs.into_iter().flatten()) {
            (phase.flops, phase.bytes) = (Some(cost.flops), Some(cost.bytes));
        }
        Ok(Record {
            numerical_error: Some(verified.error()),
            phases,
            control: control.clone(),
            product_control: product_control.clone(),
            empty_kernel: empty_kernel.clone(),
            throttled,
            core_wait,
            ..record
        })
    };
    verified.iter().zip(measured).zip(late_faults).map(record).collect()
}
