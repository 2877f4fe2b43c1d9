//! Times implementations that have passed a check, side by side.

use tch::{Device, Kind, Tensor};

use crate::{
    Result,
    cell::{Cell, Dtype, Identity, Shape},
    check::Verified,
    gpu,
    report::{ClockKind, Record},
    timing::{
        Clock, Control, Progress, Sampling, Stopwatch, UNQUEUEABLE, WallClock, Workload, can_time, clock_of, measure,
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
}

impl<'a> CellWorkload<'a> {
    pub fn new(verified: &Verified<'a>, mode: Mode) -> Result<Self> {
        let (cell, case) = (verified.cell(), verified.case());
        let [grad_h, grad_cell] = case.incoming.each_ref().map(|gradient| {
            let missing = || crate::Error::Invalid("a timed case needs both incoming gradients".into());
            Ok::<_, crate::Error>(gradient.as_ref().ok_or_else(missing)?.f_to_device(cell.device())?)
        });
        Ok(Self { cell, mode, leaves: case.leaves(cell.device())?, incoming: [grad_h?, grad_cell?] })
    }
}

impl Workload for CellWorkload<'_> {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.leaves[1..3].iter_mut().for_each(torch::clear_grad);
        let (inputs, [grad_h, grad_cell]) = (self.leaves.each_ref(), &self.incoming);
        if let Some(direct) = self.cell.direct(None).filter(|_| self.mode == Mode::Direct) {
            let forward = watch.time("forward", || direct.forward(inputs, true))?;
            let incoming = [Some(grad_h), Some(grad_cell)];
            return watch.time("backward", || direct.backward(inputs, &forward, incoming, [true; 5])).map(drop);
        }
        let (new_h, new_cell) = watch.time("forward", || self.cell.forward(inputs))?;
        if self.mode == Mode::Direct {
            let outputs = [(&new_h, grad_h), (&new_cell, grad_cell)];
            return watch.time("backward", || torch::grad(&outputs, &inputs, false)).map(drop);
        }
        watch.time("backward", || Ok(new_h.f_sum(None::<Kind>)?.f_add(&new_cell.f_sum(None::<Kind>)?)?.f_backward()?))
    }
}

/// A record with no times yet.
pub fn describe(cell: &Cell, shape: Shape, dtype: Dtype, mode: Mode) -> Record {
    let Identity { name, emulated, instruction_set, kernel_hash, settings } = cell.identity().clone();
    Record {
        workload: "cell".into(),
        name,
        shape: shape.label(),
        steps: shape.steps,
        dtype: dtype.to_string(),
        device: gpu::device_name(cell.device()),
        threads: tch::get_num_threads() as usize,
        mode: mode.name().into(),
        emulated,
        instruction_set: instruction_set.map(String::from),
        kernel_hash,
        configuration: Some(settings.to_string()).filter(|text| !text.is_empty()),
        ..Record::default()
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
        None => Err(crate::Error::Invalid(format!(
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

/// One record for each, timed in turns with a control on the same device. One that fails its
/// check afterwards has that as its `failed`, and no times.
pub fn time(
    verified: &[Verified],
    mode: Mode,
    clock: &mut dyn Clock,
    sampling: &Sampling,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<Record>> {
    let Some(first) = verified.first() else { return Ok(Vec::new()) };
    let mut cells = verified.iter().map(|verified| CellWorkload::new(verified, mode)).collect::<Result<Vec<_>>>()?;
    let mut control = Control::new(first.cell().device())?;
    let mut workloads: Vec<&mut dyn Workload> = cells.iter_mut().map(|cell| cell as _).collect();
    // The emulator's events do not see libtorch's operations.
    if clock.kind() == ClockKind::Wall || !first.cell().identity().emulated {
        workloads.push(&mut control);
    }
    let (throttle, mut throttled) = (target_of(first.cell()).and_then(gpu::Throttle::of), false);
    let mut measured = measure(&mut workloads, clock, sampling, &mut |done| {
        throttled = throttled || throttle.as_ref().is_some_and(gpu::Throttle::is_active);
        progress(done);
    })?;
    let control = measured.drain(verified.len()..).flatten().next();
    drop(cells);

    let record = |(verified, mut phases): (&Verified, Vec<crate::report::Phase>)| {
        let (shape, dtype) = (verified.case().shape, verified.case().dtype);
        let record = Record { clock: clock.kind(), ..describe(verified.cell(), shape, dtype, mode) };
        match verified.check_again() {
            Err(crate::Error::Failed(cause)) => return Ok(Record { failed: Some(cause), ..record }),
            other => other?,
        }
        for (phase, (flops, bytes)) in phases.iter_mut().zip(costs(shape, dtype)) {
            (phase.flops, phase.bytes) = (Some(flops), Some(bytes));
        }
        Ok(Record { numerical_error: Some(verified.error()), phases, control: control.clone(), throttled, ..record })
    };
    verified.iter().zip(measured).map(record).collect()
}
