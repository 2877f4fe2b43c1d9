//! Times implementations that have passed a check, side by side.

use tch::{Device, Kind, Tensor};

use crate::{
    Error, Result,
    cell::{Cell, Dtype, Identity, Shape},
    check::{Verified, when},
    gpu,
    report::{ClockKind, Phase, Record},
    timing::{
        Clock, Control, EmptyLaunch, Progress, Sampling, Stopwatch, UNQUEUEABLE, WallClock, Workload, can_time,
        clock_of, measure,
    },
    torch,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    /// As the tutorial does: a loss, and libtorch's engine.
    Autograd,
    /// The forward and backward calls themselves.
    Direct,
}

impl Mode {
    pub fn name(self) -> &'static str {
        if self == Self::Direct { "direct" } else { "autograd" }
    }
}

/// A forward and a backward phase.
pub struct CellWorkload<'a> {
    cell: &'a Cell,
    mode: Mode,
    leaves: [Tensor; 5],
    incoming: [Tensor; 2],
    has_failed: bool,
}

impl<'a> CellWorkload<'a> {
    pub fn new(verified: &Verified<'a>, mode: Mode) -> Result<Self> {
        let (cell, case) = (verified.cell(), verified.case());
        let [grad_h, grad_cell] = case.incoming.each_ref().map(|gradient| {
            let missing = || Error::Invalid("a timed case needs both incoming gradients".into());
            Ok::<_, Error>(gradient.as_ref().ok_or_else(missing)?.f_to_device(cell.device())?)
        });
        Ok(Self { cell, mode, leaves: case.leaves(cell.device())?, incoming: [grad_h?, grad_cell?], has_failed: false })
    }
}

impl CellWorkload<'_> {
    fn run_passes(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.leaves[1..3].iter_mut().for_each(torch::clear_grad);
        let (inputs, [grad_h, grad_cell]) = (self.leaves.each_ref(), &self.incoming);
        if let Some(direct) = self.cell.direct(None).filter(|_| self.mode == Mode::Direct) {
            let forwards = watch.time_passes("forward", |_| direct.forward(inputs, true))?;
            let incoming = [Some(grad_h), Some(grad_cell)];
            let backward = |pass: usize| direct.backward(inputs, &forwards[pass], incoming, [true; 5]);
            return watch.time_passes("backward", backward).map(drop);
        }
        let outputs = watch.time_passes("forward", |_| self.cell.forward(inputs))?;
        if self.mode == Mode::Direct {
            let backward = |pass: usize| {
                let (new_h, new_cell) = &outputs[pass];
                torch::grad(&[(new_h, grad_h), (new_cell, grad_cell)], &inputs, false)
            };
            return watch.time_passes("backward", backward).map(drop);
        }
        let backward = |pass: usize| {
            if pass > 0 {
                // Only a GPU's events time several passes, and they do not see this work of the host.
                self.leaves[1..3].iter_mut().for_each(torch::clear_grad);
            }
            let (new_h, new_cell) = &outputs[pass];
            Ok(new_h.f_sum(None::<Kind>)?.f_add(&new_cell.f_sum(None::<Kind>)?)?.f_backward()?)
        };
        watch.time_passes("backward", backward).map(drop)
    }
}

impl Workload for CellWorkload<'_> {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        let outcome = self.run_passes(watch).map_err(|error| gpu::blame_fault(self.cell.device(), error));
        self.has_failed |= outcome.is_err();
        outcome.map_err(when("during timing"))
    }
}

/// What every record says about where it ran.
pub fn describe_device(device: Device) -> Record {
    Record {
        device: gpu::device_name(device),
        threads: tch::get_num_threads() as usize,
        emulated: gpu::is_emulated(device),
        tf32: device.is_cuda().then(torch::allows_tf32),
        ..Record::default()
    }
}

/// A record with no times yet.
pub fn describe(cell: &Cell, shape: Shape, dtype: Dtype, mode: Mode) -> Record {
    let Identity { name, emulated, instruction_set, kernel_hash, settings, .. } = cell.identity().clone();
    Record {
        workload: "cell".into(),
        name,
        shape: shape.label(),
        steps: shape.steps,
        dtype: dtype.to_string(),
        mode: mode.name().into(),
        emulated,
        instruction_set: instruction_set.map(String::from),
        kernel_hash,
        configuration: Some(settings.to_string()).filter(|text| !text.is_empty()),
        ..describe_device(cell.device())
    }
}

/// The operations and the fewest bytes of forward, and then of backward. Gate maths is not counted.
pub fn costs(shape: Shape, dtype: Dtype) -> [(f64, f64); 2] {
    let [rows, batch, features, state] =
        [shape.rows(), shape.batch, shape.features, shape.state].map(|size| size as f64);
    let weights = 3.0 * state * (state + features);
    let inputs = weights + 3.0 * state + rows * features + 2.0 * batch * state;
    let outputs_and_saved = (rows + batch) * state + 4.0 * rows * state;
    let bytes = dtype.bytes() as f64;
    [
        (2.0 * rows * weights, bytes * (inputs + outputs_and_saved)),
        (4.0 * rows * weights, bytes * (2.0 * inputs + outputs_and_saved)),
    ]
}

/// Where a cell's work is queued; nowhere for one that runs on the CPU itself.
pub fn target_of(cell: &Cell) -> Option<gpu::Target> {
    match cell.device() {
        Device::Cuda(index) => Some(gpu::Target::Gpu(index)),
        _ => cell.identity().emulated.then(|| gpu::Target::emulator(false)),
    }
}

/// A clock of this kind that can time this cell.
pub fn clock_for(cell: &Cell, kind: ClockKind) -> Result<Box<dyn Clock>> {
    match target_of(cell) {
        Some(target) => clock_of(kind, target),
        None if kind == ClockKind::Wall => Ok(Box::new(WallClock::new(Device::Cpu))),
        None => Err(Error::Invalid(format!(
            "--clock {} reads a GPU's events, and `{}` would run on the CPU; add --cuda, or run `cuda --emulate`",
            kind.name(),
            cell.identity().name
        ))),
    }
}

/// Why this clock cannot time the cell, if it cannot.
pub fn obstacle(verified: &Verified, mode: Mode, clock: &mut dyn Clock) -> Result<Option<&'static str>> {
    let is_fine = clock.kind() == ClockKind::Wall || can_time(&mut CellWorkload::new(verified, mode)?, clock)?;
    Ok((!is_fine).then_some(UNQUEUEABLE))
}

/// Why nothing more can run on the cell's device, if a fault has made it unusable.
pub fn lost_device(cell: &Cell) -> Option<String> {
    gpu::known_fault(cell.device()).map(|fault| format!("the GPU cannot be used, since {fault}"))
}

/// One record for each, timed in turns with a control on the same device. One that fails while it is timed, or fails
/// its check afterwards, has that as its `failed`, and no times. Those that its failure cut short are `skipped`.
pub fn time(
    verified: &[Verified],
    mode: Mode,
    clock: &mut dyn Clock,
    sampling: &Sampling,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<Record>> {
    let Some(first) = verified.first() else { return Ok(Vec::new()) };
    let (target, kind) = (target_of(first.cell()), clock.kind());
    let untimed = |verified: &Verified| {
        let case = verified.case();
        Record { clock: kind, ..describe(verified.cell(), case.shape, case.dtype, mode) }
    };
    let mut cells = verified.iter().map(|verified| CellWorkload::new(verified, mode)).collect::<Result<Vec<_>>>()?;
    // The emulator has no device tensors, so its events do not see libtorch's operations.
    let events_on_gpu = target.filter(|target| kind != ClockKind::Wall && target.device().is_cuda());
    let has_control = kind == ClockKind::Wall || events_on_gpu.is_some();
    let mut control = has_control.then(|| Control::new(first.cell().device())).transpose()?;
    let mut empty_launch = events_on_gpu.map(EmptyLaunch::new).transpose()?;
    let mut workloads: Vec<&mut dyn Workload> = cells.iter_mut().map(|cell| cell as _).collect();
    workloads.extend(control.as_mut().map(|control| control as &mut dyn Workload));
    workloads.extend(empty_launch.as_mut().map(|launch| launch as &mut dyn Workload));
    let mut throttle = target.and_then(gpu::Throttle::of);
    let measured = measure(&mut workloads, clock, sampling, &mut |done| {
        throttle.iter_mut().for_each(gpu::Throttle::take_reading);
        progress(done);
    });
    let mut measured = match (measured, cells.iter().position(|cell| cell.has_failed)) {
        (Err(Error::Failed(cause)), Some(culprit)) => {
            let cut_short = format!("{} failed while they were timed in turns", cells[culprit].cell.identity().name);
            let record = |(place, verified)| match place == culprit {
                true => Record { failed: Some(cause.clone()), ..untimed(verified) },
                false => Record { skipped: Some(cut_short.clone()), ..untimed(verified) },
            };
            return Ok(verified.iter().enumerate().map(record).collect());
        }
        (other, _) => other?,
    };
    drop(cells);
    let mut beside = measured.split_off(verified.len()).into_iter().flatten();
    let (control, empty_kernel) = (beside.next(), beside.next());
    let throttled = throttle.is_some_and(|throttle| throttle.clock_dropped());

    let record = |(verified, mut phases): (&Verified, Vec<Phase>)| {
        let record = untimed(verified);
        if let Some(reason) = lost_device(verified.cell()) {
            return Ok(Record { skipped: Some(reason), ..record });
        }
        match verified.check_again() {
            Err(Error::Failed(cause)) => return Ok(Record { failed: Some(cause), ..record }),
            other => other?,
        }
        for (phase, (flops, bytes)) in phases.iter_mut().zip(costs(verified.case().shape, verified.case().dtype)) {
            (phase.flops, phase.bytes) = (Some(flops), Some(bytes));
        }
        let (control, empty_kernel) = (control.clone(), empty_kernel.clone());
        Ok(Record { numerical_error: Some(verified.error()), phases, control, empty_kernel, throttled, ..record })
    };
    verified.iter().zip(measured).map(record).collect()
}
