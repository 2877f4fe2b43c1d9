//! The backward pass. Each file is one way for threads to share its GEMMs.

mod by_gates;
mod by_gradients;
mod by_rows;

use std::ops::Range;

use tch::Tensor;

use super::{
    kernels::{
        gates::{BackwardGates, GATES, Incoming, SLOPES},
        gemm::{Gemm, OperandA, OperandB, sum_rows},
        matrix::{Matrix, spread_stride},
        simd::{Real, Simd},
    },
    plan::{BackwardPlan, Sharing},
    tensors::{Element, dense, dense_if_any, incoming, incoming_step},
};
use crate::{
    Result,
    cell::{Backward, Call, PerInput, Shape, Timeline, misfit},
};

/// It fails unless the tensors are of type `T` and fit the call's shape, for which the plan was made.
pub fn run<T: Element, S: Simd>(
    simd: S,
    plan: BackwardPlan,
    call: &Call,
    given: Backward,
) -> Result<PerInput<Option<Tensor>>> {
    let shape = call.problem.shape;
    let timeline = call.timeline();
    let Shape { batch, features, state, .. } = shape;
    let rows = timeline.rows();
    let is_sequence = shape.step_count() > 1;
    let needed = if is_sequence { PerInput { old_h: true, old_cell: true, ..given.wanted } } else { given.wanted };
    let gradients = call.empty_gradients(needed)?;
    if timeline.is_packed() && is_sequence {
        start_carries(gradients.each_ref(), given.grad_cell)?;
    }
    let elements = workspace_elements::<T, S>(shape, timeline, plan);
    let workspace = call.empty("the workspace", &[elements])?;
    let found = gradients.each_ref().map(Option::as_ref);
    let new_h = is_sequence.then(|| given.new_h.ok_or_else(|| misfit("new_h"))).transpose()?;
    let of_new_h = if timeline.is_packed() { Shape::new(rows, features, state) } else { shape };
    let pass = Pass::<T> {
        shape,
        timeline,
        plan,
        input: dense("input", given.input, rows, features)?,
        weights: dense("weights", given.weights, GATES * state, shape.depth())?,
        old_h: dense("old_h", given.old_h, batch, state)?,
        new_h: dense_if_any("new_h", new_h, rows, state)?,
        saved: dense("saved", given.saved, rows, SLOPES * state)?,
        grad_h: given.grad_h.map(|grad_h| incoming("grad_h", grad_h, of_new_h)).transpose()?,
        grad_cell: incoming_step("grad_cell", given.grad_cell, shape)?,
        d_input: dense_if_any("d_input", found.input, rows, features)?,
        d_weights: dense_if_any("d_weights", found.weights, GATES * state, shape.depth())?,
        d_bias: dense_if_any("d_bias", found.bias, 1, GATES * state)?,
        d_old_h: dense_if_any("d_old_h", found.old_h, batch, state)?,
        d_old_cell: dense_if_any("d_old_cell", found.old_cell, batch, state)?,
    };
    // SAFETY: every size has been checked, and the gradients and the workspace are new.
    unsafe { pass.run(simd, dense("the workspace", &workspace, 1, elements)?) };
    Ok(gradients.zip(given.wanted).map(|(gradient, wanted)| gradient.filter(|_| wanted)))
}

/// A row that ends early takes these as the gradients from its next step.
fn start_carries(gradients: PerInput<&Option<Tensor>>, grad_cell: Option<&Tensor>) -> Result<()> {
    for (carry, start) in [(gradients.old_h, None), (gradients.old_cell, grad_cell)] {
        let Some(mut carry) = carry.as_ref().map(Tensor::shallow_clone) else { continue };
        match start {
            Some(start) => carry.f_copy_(start)?,
            None => drop(carry.f_zero_()?),
        }
    }
    Ok(())
}

struct Pass<'a, T> {
    shape: Shape,
    timeline: Timeline<'a>,
    plan: BackwardPlan,
    input: Matrix<T>,
    weights: Matrix<T>,
    old_h: Matrix<T>,
    /// Present for two steps or more.
    new_h: Option<Matrix<T>>,
    saved: Matrix<T>,
    /// With the stride between steps, unless they are packed.
    grad_h: Option<(Incoming<T>, usize)>,
    grad_cell: Option<Incoming<T>>,
    d_input: Option<Matrix<T>>,
    d_weights: Option<Matrix<T>>,
    d_bias: Option<Matrix<T>>,
    /// In a sequence, these two carry the gradients from step to step.
    d_old_h: Option<Matrix<T>>,
    d_old_cell: Option<Matrix<T>>,
}

fn workspace_elements<T: Real, S: Simd>(shape: Shape, timeline: Timeline, plan: BackwardPlan) -> usize {
    let d_gates = timeline.rows() * d_gates_stride::<T>(shape);
    match plan.sharing {
        Sharing::Rows { .. } => by_rows::workspace_elements(shape, plan),
        Sharing::Gates => d_gates,
        Sharing::Gradients => d_gates + by_gradients::workspace_elements::<T, S>(shape, timeline, plan),
    }
}

fn d_gates_stride<T>(shape: Shape) -> usize {
    spread_stride::<T>(GATES * shape.state)
}

impl<T: Real> Pass<'_, T> {
    /// # Safety
    /// Every matrix has the size that `shape` and `timeline` give it, and `workspace` has [`workspace_elements`].
    /// Nothing else uses it or the gradients. The plan is the planner's for this shape, type and instruction set, and
    /// a sequence has the matrices that its fields say.
    unsafe fn run<S: Simd>(&self, simd: S, workspace: Matrix<T>) {
        let d_gates = workspace.with_stride(d_gates_stride::<T>(self.shape));
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self.plan.sharing {
                Sharing::Rows { chunk_rows } => self.by_rows(simd, chunk_rows, workspace),
                Sharing::Gates => self.by_gates(simd, d_gates),
                Sharing::Gradients => self.by_gradients(simd, d_gates, d_gates.at(self.timeline.rows(), 0)),
            }
        }
    }

    fn gates(&self, time: usize) -> BackwardGates<T> {
        let is_last = time + 1 == self.timeline.steps;
        let first_row = self.timeline.first_row(time);
        let of_step = |rows: Matrix<T>, stride| {
            if self.timeline.is_packed() { rows.at(first_row, 0) } else { rows.at(0, time * stride) }
        };
        BackwardGates {
            state: self.shape.state,
            saved: self.saved.at(first_row, 0),
            grad_h: self.grad_h.map(|(first, stride)| Incoming { rows: of_step(first.rows, stride), ..first }),
            grad_h_later: self.d_old_h.filter(|_| !is_last).map(Incoming::dense),
            grad_cell: if is_last { self.grad_cell } else { self.d_old_cell.map(Incoming::dense) },
            d_old_cell: self.d_old_cell,
        }
    }

    /// `c = d_gates * b`, where `b` is `n` columns of the weights.
    fn data_gradient(&self, d_gates: Matrix<T>, m: usize, b: OperandB<T>, n: usize, c: Matrix<T>) -> Gemm<T> {
        Gemm { m, n, k: GATES * self.shape.state, a: OperandA::row_major(d_gates), b, c, accumulate: false }
    }

    /// Some rows of `d_weights` and `d_bias`, over all steps at once. `later_old_h` is the `old_h` of every step but the
    /// first.
    ///
    /// # Safety
    /// `d_gates` is finished in these gates at every step, and no other thread has those rows.
    unsafe fn parameter_gradients<S: Simd>(
        &self,
        simd: S,
        d_gates: Matrix<T>,
        later_old_h: Option<Matrix<T>>,
        gates: Range<usize>,
    ) {
        let Shape { batch, features, state, .. } = self.shape;
        let rows = self.timeline.rows();
        let d_gates = d_gates.at(0, gates.start);
        if let Some(d_weights) = self.d_weights {
            let a = OperandA::transposed(d_gates);
            let c = d_weights.at(gates.start, 0);
            let in_place = OperandB::in_place::<S>;
            let first = Gemm { m: gates.len(), n: state, k: batch, a, b: in_place(self.old_h), c, accumulate: false };
            let later = |b| Gemm { k: rows - batch, a: a.at(0, batch), b: in_place(b), accumulate: true, ..first };
            let input = Gemm { n: features, k: rows, b: in_place(self.input), c: c.at(0, state), ..first };
            for gemm in [Some(first), later_old_h.map(later), Some(input)].into_iter().flatten() {
                // SAFETY: the caller vouches for these gates and rows.
                unsafe { gemm.run(simd, self.plan.blocking) }
            }
        }
        if let Some(d_bias) = self.d_bias {
            // SAFETY: as above.
            unsafe { sum_rows(simd, d_bias.at(0, gates.start), d_gates, rows, gates.len(), false) }
        }
    }
}
