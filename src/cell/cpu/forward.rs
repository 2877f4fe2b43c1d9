//! The forward pass: which kernel runs, and how threads share the work.

use fearless_simd::Simd;

use super::{
    batch_lanes, dot,
    gates::ForwardGates,
    matrix,
    panel::Panel,
    plan::{Plan, Split},
    scratch::with_scratch,
    simd::{Matrix, Real, lanes},
};
use crate::{
    Result,
    cell::{Call, Forward, Inputs, Shape},
    torch::parallel,
};

/// Rows of input that meet every panel before the next ones do, so that they stay in cache.
const PROJECTION_ROWS: usize = 16;

/// What one step multiplies.
#[derive(Clone, Copy)]
pub struct Operands<T> {
    pub old_h: Matrix<T>,
    pub input: Matrix<T>,
    pub features: usize,
    pub weights: Matrix<T>,
}

/// `T` is the call's dtype.
pub fn run<T: Real, S: Simd>(
    simd: S,
    plan: Plan,
    split: Split,
    call: &Call,
    inputs: Inputs,
    save: bool,
) -> Result<Forward> {
    let [input, weights, bias, old_h, old_cell] = inputs;
    let shape = call.problem.shape;
    let Shape { features, state, .. } = shape;
    let outputs = call.empty_outputs(save)?;
    let operands = Operands::<T> {
        old_h: matrix(old_h, state)?,
        input: matrix(input, features)?,
        features,
        weights: matrix(weights, shape.depth())?,
    };
    let gates = ForwardGates {
        state,
        bias: matrix(bias, 0)?,
        old_cell: matrix(old_cell, state)?,
        new_h: matrix(&outputs.new_h, state)?,
        new_cell: matrix(&outputs.new_cell, state)?,
        saved: outputs.saved.as_ref().map(|saved| matrix(saved, 4 * state)).transpose()?,
    };
    if shape.step_count() == 1 {
        // SAFETY: `Fused` promises contiguous tensors of this shape, and the outputs are new.
        unsafe { step(simd, plan, split, shape, operands, gates) };
        return Ok(outputs);
    }
    let panel_count = state.div_ceil(lanes::<T, S>());
    let panel_elements = Panel::<T>::elements::<S>(shape.depth());
    let panels = call.empty("the packed weights", &[panel_count, panel_elements])?;
    // The projection is written where the slopes will go, and each step replaces its own rows.
    let spare = (!save).then(|| call.empty("the projection", &shape.per_step(3 * state))).transpose()?;
    let projected = spare.as_ref().map(|spare| matrix(spare, 3 * state)).transpose()?.or(gates.saved);
    let sequence = Sequence {
        shape,
        operands,
        gates,
        panels: matrix(&panels, panel_elements)?,
        projected: projected.expect("saved or spare"),
    };
    // SAFETY: as above, and the two working tensors are new and have the stated sizes.
    unsafe { sequence.run(simd, split) };
    Ok(outputs)
}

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
        with_scratch(Panel::<T>::elements::<S>(shape.depth()), |scratch| {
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
    /// These two start at the first step.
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
            .map(move |column| Panel::new::<S>(self.panels.at(column / lanes, 0).start, self.shape.state, column))
    }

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
