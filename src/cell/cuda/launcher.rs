//! Fills the contract's structs with a pass's tensors, and launches.
#![allow(unsafe_code)]

use tch::Tensor;

use super::{
    addresses::Addresses,
    contract::{LltmBackward, LltmForward, LltmSequenceBackward, LltmSequenceForward},
    file::KernelFile,
    geometry::{Direction, Scope},
};
use crate::{
    Result,
    cell::{
        Call, PerInput, Shape, misfit,
        slab::Slab,
        stepwise::{self, Step, StepBackward, StepForward},
    },
};

/// A file's kernels for whole steps, or for their gates alone.
pub struct StepLauncher<'a> {
    pub file: &'a KernelFile,
    pub scope: Scope,
}

impl StepLauncher<'_> {
    fn addresses(&self, call: &Call, shape: Shape, input: Option<Slab>) -> Result<Addresses> {
        // The gates' kernels do no products, and so never read `input`.
        if input.is_none() && shape.features > 0 && self.scope == Scope::Step {
            return Err(misfit("input"));
        }
        Ok(Addresses::new(shape, call.problem.dtype, self.file.target.device()))
    }

    /// The gates' kernels get none in a sequence, where no dense copy of the recurrent part is made for them.
    fn weights<'a>(&self, weights: Slab<'a>, input: Option<Slab>) -> Option<Slab<'a>> {
        (self.scope == Scope::Step || input.is_some()).then_some(weights)
    }
}

impl Step for StepLauncher<'_> {
    fn joins(&self) -> bool {
        self.scope == Scope::Gates && self.file.version >= 3
    }

    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        let mut tensors = self.addresses(call, step.shape, step.input)?;
        let Shape { batch, features, state, .. } = step.shape;
        let (bias_rows, bias_stride) = if step.input.is_some() { (1, 0) } else { (batch, 3 * state) };
        let (old_cell, wide_old_cell) = tensors.by_width(step.old_cell)?;
        let (new_cell, wide_new_cell) = tensors.by_width(step.new_cell)?;
        let arguments = LltmForward {
            input: tensors.input("input", step.input, batch * features)?,
            weights: tensors.input(
                "weights",
                self.weights(step.weights, step.input),
                3 * state * step.shape.depth(),
            )?,
            bias: tensors.input("bias", step.bias, bias_rows * 3 * state)?,
            old_h: tensors.input("old_h", step.old_h, batch * state)?,
            old_cell: tensors.input("old_cell", old_cell, batch * state)?,
            new_h: tensors.output("new_h", step.new_h, batch * state)?,
            new_cell: tensors.output("new_cell", new_cell, batch * state)?,
            saved: tensors.wide_output("saved", step.saved, batch * 4 * state)?,
            bias_stride: bias_stride as i64,
            batch: batch as i32,
            features: features as i32,
            state: state as i32,
            wide_old_cell: tensors.wide_input("wide_old_cell", wide_old_cell, batch * state)?,
            wide_new_cell: tensors.wide_output("wide_new_cell", wide_new_cell, batch * state)?,
            ..LltmForward::default()
        };
        let launches =
            self.file.launches((self.scope, Direction::Forward), step.shape, tensors.dtype, PerInput::all(false))?;
        // SAFETY: forward kernels take this struct, and its addresses come from `tensors`.
        unsafe { launches.run_all(call, &tensors, |scratch| LltmForward { scratch, ..arguments }) }
    }

    fn backward(&self, call: &Call, step: StepBackward) -> Result<()> {
        let mut tensors = self.addresses(call, step.shape, step.input)?;
        let Shape { batch, features, state, .. } = step.shape;
        let weight_count = 3 * state * step.shape.depth();
        let gradients = PerInput { input: step.gradients.input.filter(|_| features > 0), ..step.gradients };
        let (grad_cell, wide_grad_cell) = tensors.by_width(step.grad_cell)?;
        let (d_old_cell, wide_d_old_cell) = tensors.by_width(gradients.old_cell)?;
        let arguments = LltmBackward {
            input: tensors.input("input", step.input, batch * features)?,
            weights: tensors.input("weights", self.weights(step.weights, step.input), weight_count)?,
            old_h: tensors.input("old_h", step.old_h, batch * state)?,
            saved: tensors.wide_input("saved", Some(step.saved), batch * 4 * state)?,
            grad_h: tensors.gradient("grad_h", step.grad_h)?,
            grad_h_later: tensors.gradient("grad_h_later", step.grad_h_later)?,
            grad_cell: tensors.gradient("grad_cell", grad_cell)?,
            d_gates: tensors.output("d_gates", step.d_gates, batch * 3 * state)?,
            d_input: tensors.output("d_input", gradients.input, batch * features)?,
            d_weights: tensors.output("d_weights", gradients.weights, weight_count)?,
            d_bias: tensors.output("d_bias", gradients.bias, 3 * state)?,
            d_old_h: tensors.output("d_old_h", gradients.old_h, batch * state)?,
            d_old_cell: tensors.output("d_old_cell", d_old_cell, batch * state)?,
            batch: batch as i32,
            features: features as i32,
            state: state as i32,
            wide_grad_cell: tensors.wide_input("wide_grad_cell", wide_grad_cell, batch * state)?,
            wide_d_old_cell: tensors.wide_output("wide_d_old_cell", wide_d_old_cell, batch * state)?,
            joined: tensors.output("joined", step.joined, batch * step.shape.depth())?,
            ..LltmBackward::default()
        };
        let mut wanted = gradients.map(|gradient| gradient.is_some());
        wanted.weights |= step.joined.is_some();
        let launches = self.file.launches((self.scope, Direction::Backward), step.shape, tensors.dtype, wanted)?;
        // SAFETY: backward kernels take this struct, and its addresses come from `tensors`.
        unsafe { launches.run_all(call, &tensors, |scratch| LltmBackward { scratch, ..arguments }) }
    }
}

/// What `LltmPacking` points to, on the device.
fn packing_counts(call: &Call) -> Result<Option<Tensor>> {
    let timeline = call.timeline();
    let starts = (0..=timeline.steps).map(|time| timeline.first_row(time));
    let counts = starts.chain((0..timeline.batch).map(|row| timeline.length(row)));
    timeline.is_packed().then(|| Ok(stepwise::upload(call, counts)?.f_view_dtype(Addresses::COUNT_KIND)?)).transpose()
}

/// These return whether a kernel has run all the steps.
impl KernelFile {
    pub(super) fn forward_sequence(&self, call: &Call, whole: StepForward) -> Result<bool> {
        let shape @ Shape { batch, features, state, .. } = whole.shape;
        let dtype = call.problem.dtype;
        let rows = call.timeline().rows();
        let counts = packing_counts(call)?;
        let mut tensors = Addresses::new(shape, dtype, self.target.device());
        let arguments = LltmSequenceForward {
            projected: tensors.input("projected", whole.bias, rows * 3 * state)?,
            weights: tensors.input("weights", whole.weights, 3 * state * shape.depth())?,
            old_h: tensors.input("old_h", whole.old_h, batch * state)?,
            old_cell: tensors.input("old_cell", whole.old_cell, batch * state)?,
            new_h: tensors.output("new_h", whole.new_h, rows * state)?,
            new_cell: tensors.output("new_cell", whole.new_cell, batch * state)?,
            saved: tensors.wide_output("saved", whole.saved, rows * 4 * state)?,
            steps: shape.step_count() as i32,
            batch: batch as i32,
            features: features as i32,
            state: state as i32,
            packing: tensors.packing(counts.as_ref())?,
            ..LltmSequenceForward::default()
        };
        let launches = self.launches((Scope::Sequence, Direction::Forward), shape, dtype, PerInput::all(false))?;
        // SAFETY: these kernels take this struct, and its addresses come from `tensors`.
        unsafe { launches.run_first(call, &tensors, |scratch| LltmSequenceForward { scratch, ..arguments }) }
    }

    pub(super) fn backward_sequence(&self, call: &Call, whole: StepBackward) -> Result<bool> {
        let shape @ Shape { batch, features, state, .. } = whole.shape;
        let dtype = call.problem.dtype;
        let rows = call.timeline().rows();
        let counts = packing_counts(call)?;
        let mut tensors = Addresses::new(shape, dtype, self.target.device());
        let (grad_h, step_stride) = tensors.strided("grad_h", whole.grad_h, &call.per_step(state))?;
        let arguments = LltmSequenceBackward {
            weights: tensors.input("weights", whole.weights, 3 * state * shape.depth())?,
            saved: tensors.wide_input("saved", Some(whole.saved), rows * 4 * state)?,
            grad_h,
            step_stride,
            grad_cell: tensors.gradient("grad_cell", whole.grad_cell)?,
            d_gates: tensors.output("d_gates", whole.d_gates, rows * 3 * state)?,
            d_old_h: tensors.output("d_old_h", whole.gradients.old_h, batch * state)?,
            d_old_cell: tensors.output("d_old_cell", whole.gradients.old_cell, batch * state)?,
            steps: shape.step_count() as i32,
            batch: batch as i32,
            features: features as i32,
            state: state as i32,
            packing: tensors.packing(counts.as_ref())?,
            ..LltmSequenceBackward::default()
        };
        let wanted = whole.gradients.map(|gradient| gradient.is_some());
        let launches = self.launches((Scope::Sequence, Direction::Backward), shape, dtype, wanted)?;
        // SAFETY: these kernels take this struct, and its addresses come from `tensors`.
        unsafe { launches.run_first(call, &tensors, |scratch| LltmSequenceBackward { scratch, ..arguments }) }
    }
}
