//! The forward pass: which kernel runs, and how threads share the work.

use fearless_simd::Simd;
use tch::Tensor;

use super::{
    batch_lanes, dense, dense_if_any, dot,
    gates::ForwardGates,
    matrix::Matrix,
    panel::Panel,
    plan::{Plan, Split},
    scratch::with_scratch,
    simd::{Real, lanes},
};
use crate::{
    Result,
    cell::{Call, Forward, PerInput, Shape},
    torch::parallel,
};

/// This many rows of input are multiplied by every panel before the next rows are, so that they stay in cache.
const PROJECTION_ROWS: usize = 16;

/// What one step multiplies.
#[derive(Clone, Copy)]
pub struct Operands<T> {
    pub old_h: Matrix<T>,
    pub input: Matrix<T>,
    pub features: usize,
    pub weights: Matrix<T>,
}

/// It fails unless the inputs are contiguous tensors of `T` that fit the call's shape.
pub fn run<T: Real, S: Simd>(
    simd: S,
    plan: Plan,
    split: Split,
    call: &Call,
    inputs: PerInput<&Tensor>,
    save: bool,
) -> Result<Forward> {
    let PerInput { input, weights, bias, old_h, old_cell } = inputs;
    let shape = call.problem.shape;
    let (Shape { batch, features, state, .. }, rows) = (shape, shape.rows());
    let outputs = call.empty_outputs(save)?;
    let (panel_count, panel_elements) = (state.div_ceil(lanes::<T, S>()), Panel::<T>::elements::<S>(shape.depth()));
    // An allocator may do anything to any tensor, so no address is taken until all are allocated.
    let (mut panels, mut projection) = (None, None);
    if shape.step_count() != 1 {
        panels = Some(call.empty("the packed weights", &[panel_count, panel_elements])?);
        projection = (!save).then(|| call.empty("the projection", &shape.per_step(3 * state))).transpose()?;
    }
    let operands = Operands::<T> {
        old_h: dense("old_h", old_h, batch, state)?,
        input: dense("input", input, rows, features)?,
        features,
        weights: dense("weights", weights, 3 * state, shape.depth())?,
    };
    let gates = ForwardGates {
        state,
        bias: dense("bias", bias, 1, 3 * state)?.with_stride(0),
        old_cell: dense("old_cell", old_cell, batch, state)?,
        new_h: dense("new_h", &outputs.new_h, rows, state)?,
        new_cell: dense("new_cell", &outputs.new_cell, batch, state)?,
        saved: dense_if_any("saved", outputs.saved.as_ref(), rows, 4 * state)?,
    };
    let Some(panels) = &panels else {
        // SAFETY: `dense` has checked every size, and the outputs are new.
        unsafe { step(simd, plan, split, shape, operands, gates) };
        return Ok(outputs);
    };
    // With `save`, the projection is written into `saved`, and each step overwrites its own rows with slopes.
    let projected = dense_if_any("the projection", projection.as_ref(), rows, 3 * state)?.or(gates.saved);
    let sequence = Sequence {
        shape,
        operands,
        gates,
        panels: dense("the packed weights", panels, panel_count, panel_elements)?,
        projected: projected.expect("one of the two is allocated"),
    };
    // SAFETY: as above, and the two working tensors are new too.
    unsafe { sequence.run(simd, split) };
    Ok(outputs)
}

/// # Safety
/// The operands and gates have the sizes of one step of `shape`, and nothing else uses the outputs.
unsafe fn step<T: Real, S: Simd>(
    simd: S,
    plan: Plan,
    split: Split,
    shape: Shape,
    operands: Operands<T>,
    gates: ForwardGates<T>,
) {
    parallel(split.parts, |part| {
        let (rows, columns) = split.share(part, shape, lanes::<T, S>());
        if plan == Plan::Dot {
            // SAFETY: the shares do not overlap.
            return unsafe { dot::step(simd, &operands, &gates, rows, columns) };
        }
        if plan == Plan::Lanes {
            // SAFETY: as above.
            return unsafe { batch_lanes::step(simd, &operands, &gates, rows, columns) };
        }
        with_scratch(1, Panel::<T>::elements::<S>(shape.depth()), |scratch| {
            for column in columns.clone().step_by(lanes::<T, S>()) {
                let panel = Panel::new::<S>(scratch, shape.state, column);
                // SAFETY: the scratch is this thread's and holds one panel, and the shares do not overlap.
                unsafe {
                    panel.pack(simd, operands.weights, shape.depth());
                    panel.step(simd, &operands, &gates, rows.clone(), column + lanes::<T, S>() < columns.end);
                }
            }
        })
    })
}

struct Sequence<T> {
    shape: Shape,
    /// These two point at the first step's rows.
    operands: Operands<T>,
    gates: ForwardGates<T>,
    /// One panel a row.
    panels: Matrix<T>,
    projected: Matrix<T>,
}

impl<T: Real> Sequence<T> {
    fn panels<S: Simd>(&self, columns: std::ops::Range<usize>) -> impl Iterator<Item = Panel<T>> {
        let lanes = lanes::<T, S>();
        columns
            .step_by(lanes)
            .map(move |column| Panel::new::<S>(self.panels.at(column / lanes, 0), self.shape.state, column))
    }

    /// # Safety
    /// Every matrix has the size that `shape` gives it, and nothing else uses those that are written.
    unsafe fn run<S: Simd>(&self, simd: S, split: Split) {
        let (shape, lanes) = (self.shape, lanes::<T, S>());
        parallel(split.parts, |part| {
            for panel in self.panels::<S>(split.columns(part, shape.state, lanes)) {
                // SAFETY: each panel has one thread.
                unsafe { panel.pack(simd, self.operands.weights, shape.depth()) }
            }
        });
        parallel(split.parts, |part| {
            let rows = split.rows(part, shape.rows());
            for first in rows.clone().step_by(PROJECTION_ROWS) {
                for panel in self.panels::<S>(0..shape.state) {
                    let rows = first..rows.end.min(first + PROJECTION_ROWS);
                    // SAFETY: every panel is packed, and each row has one thread.
                    unsafe { panel.project(simd, &self.operands, self.gates.bias, self.projected, rows) }
                }
            }
        });
        split.through_time(0..shape.step_count(), |time, part| {
            // SAFETY: the shares do not overlap, and all that this share reads of the step before is finished.
            unsafe { self.step(simd, time, split, part) }
        });
    }

    /// # Safety
    /// The panels are packed, the input is projected, and the rows of the step before that this part reads are
    /// finished. No other thread runs this part.
    unsafe fn step<S: Simd>(&self, simd: S, time: usize, split: Split, part: usize) {
        let first_row = time * self.shape.batch;
        let mut operands = Operands { features: 0, ..self.operands };
        let mut gates = ForwardGates {
            bias: self.projected.at(first_row, 0),
            new_h: self.gates.new_h.at(first_row, 0),
            saved: self.gates.saved.map(|saved| saved.at(first_row, 0)),
            ..self.gates
        };
        if time > 0 {
            operands.old_h = self.gates.new_h.at(first_row - self.shape.batch, 0);
            gates.old_cell = gates.new_cell;
        }
        let (rows, columns) = split.share(part, self.shape, lanes::<T, S>());
        for panel in self.panels::<S>(columns) {
            // SAFETY: the caller's promise is passed on.
            unsafe { panel.step(simd, &operands, &gates, rows.clone(), false) }
        }
    }
}
