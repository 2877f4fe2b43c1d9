//! The backward pass. Each file is one way for threads to share its GEMMs.

mod by_gates;
mod by_gradients;
mod by_rows;

use std::ops::Range;

use tch::Tensor;

use super::{
    kernels::{
        gates::{BackwardGates, GATES, Incoming, SLOPES},
        gemm::{Gemm, OperandA, OperandB},
        matrix::{Matrix, spread_stride},
        operands::Operands,
        simd::{Real, Simd},
        stored::{Stored, copy},
        sums::sum_rows,
    },
    plan::{BackwardPlan, Sharing},
    tensors::{Element, dense, incoming, incoming_step, stored, stored_if_any},
};
use crate::{
    Result,
    cell::{Backward, Call, PerInput, Problem, Shape, Timeline, misfit},
};

/// It fails unless the tensors fit the call, for whose shape the plan was made, and its sums are `T`s.
pub fn run<T: Element, S: Simd>(
    simd: S,
    plan: BackwardPlan,
    call: &Call,
    given: Backward,
) -> Result<PerInput<Option<Tensor>>> {
    let Problem { shape, dtype, .. } = call.problem;
    let timeline = call.timeline();
    let Shape { batch, features, state, .. } = shape;
    let rows = timeline.rows();
    let is_sequence = shape.step_count() > 1;
    let gradients = call.empty_gradients(given.wanted)?;
    let carries = is_sequence.then(|| carries(call, given.grad_cell)).transpose()?;
    let elements = workspace_elements::<T, S>(call, plan);
    let workspace = call.empty_wide("the workspace", &[elements])?;
    let found = gradients.each_ref().map(Option::as_ref);
    let new_h = is_sequence.then(|| given.new_h.ok_or_else(|| misfit("new_h"))).transpose()?;
    let of_new_h = if timeline.is_packed() { Shape::new(rows, features, state) } else { shape };
    let d_state = [
        stored_if_any(dtype, "d_old_h", found.old_h, batch, state)?,
        stored_if_any(dtype, "d_old_cell", found.old_cell, batch, state)?,
    ];
    let carries = carries.as_ref().map(|both| dense::<T>("the carries", both, 2 * batch, state)).transpose()?;
    let carries = carries.map(|both| [both, both.at(batch, 0)].map(Stored::from));
    let [d_old_h, d_old_cell] = carries.map_or(d_state, |both| both.map(Some));
    let pass = Pass::<T> {
        shape,
        timeline,
        plan,
        input: stored(dtype, "input", given.input, rows, features)?,
        weights: stored(dtype, "weights", given.weights, GATES * state, shape.depth())?,
        old_h: stored(dtype, "old_h", given.old_h, batch, state)?,
        new_h: stored_if_any(dtype, "new_h", new_h, rows, state)?,
        saved: dense("saved", given.saved, rows, SLOPES * state)?,
        grad_h: given.grad_h.map(|grad_h| incoming(dtype, "grad_h", grad_h, of_new_h)).transpose()?,
        grad_cell: incoming_step(dtype, "grad_cell", given.grad_cell, shape)?,
        d_input: stored_if_any(dtype, "d_input", found.input, rows, features)?,
        d_weights: stored_if_any(dtype, "d_weights", found.weights, GATES * state, shape.depth())?,
        d_bias: stored_if_any(dtype, "d_bias", found.bias, 1, GATES * state)?,
        d_old_h,
        d_old_cell,
    };
    // SAFETY: every size has been checked, and the gradients, the carries and the workspace are new.
    unsafe {
        pass.run(simd, dense("the workspace", &workspace, 1, elements)?);
        for (carry, gradient) in carries.into_iter().flatten().zip(d_state) {
            gradient.inspect(|&gradient| copy(simd, carry, gradient, batch, state));
        }
    }
    Ok(gradients)
}

/// For the gradients of `old_h` and of `old_cell` from step to step, in the dtype of sums.
fn carries(call: &Call, grad_cell: Option<&Tensor>) -> Result<Tensor> {
    let Shape { batch, state, .. } = call.problem.shape;
    let mut both = call.empty_wide("the carries", &[2, batch, state])?;
    // A row that ends early takes these as the gradients from its next step.
    if call.timeline().is_packed() {
        let _ = both.f_zero_()?;
        grad_cell.map(|grad_cell| both.f_get(1)?.f_copy_(grad_cell)).transpose()?;
    }
    Ok(both)
}

struct Pass<'a, T> {
    shape: Shape,
    timeline: Timeline<'a>,
    plan: BackwardPlan,
    input: Stored<T>,
    weights: Stored<T>,
    old_h: Stored<T>,
    /// Present for two steps or more.
    new_h: Option<Stored<T>>,
    saved: Matrix<T>,
    /// With the stride between steps, unless they are packed.
    grad_h: Option<(Incoming<T>, usize)>,
    grad_cell: Option<Incoming<T>>,
    d_input: Option<Stored<T>>,
    d_weights: Option<Stored<T>>,
    d_bias: Option<Stored<T>>,
    /// In a sequence, these two carry the gradients from step to step.
    d_old_h: Option<Stored<T>>,
    d_old_cell: Option<Stored<T>>,
}

fn workspace_elements<T: Real, S: Simd>(call: &Call, plan: BackwardPlan) -> usize {
    let d_gates = call.timeline().rows() * d_gates_stride::<T>(call.problem.shape);
    match plan.sharing {
        Sharing::Rows { .. } => by_rows::workspace_elements(call.problem, plan),
        Sharing::Gates => d_gates,
        Sharing::Gradients => d_gates + by_gradients::workspace_elements::<T, S>(call, plan),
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

    /// The operands of a step.
    fn operands(&self, time: usize) -> Operands<T> {
        let Shape { features, state, .. } = self.shape;
        let first_row = |time| self.timeline.first_row(time);
        let old_h = self.new_h.filter(|_| time > 0).map_or(self.old_h, |new_h| new_h.at(first_row(time - 1), 0));
        Operands { state, features, old_h, input: self.input.at(first_row(time), 0), weights: self.weights }
    }

    fn gates(&self, time: usize) -> BackwardGates<T> {
        let is_last = time + 1 == self.timeline.steps;
        let first_row = self.timeline.first_row(time);
        let of_step = |rows: Stored<T>, stride| {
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
    fn data_gradient(&self, d_gates: Matrix<T>, m: usize, b: OperandB<T>, n: usize, c: Stored<T>) -> Gemm<T> {
        Gemm { m, n, k: GATES * self.shape.state, a: OperandA::row_major(d_gates), b, c, addend: None }
    }

    /// Some rows of `d_weights` and `d_bias`, over all steps at once. `every_old_h` is a copy of every step's `old_h`, which a
    /// packed or a 16-bit sequence needs.
    ///
    /// # Safety
    /// `d_gates` is finished in these gates at every step, and no other thread has those rows.
    unsafe fn parameter_gradients<S: Simd>(
        &self,
        simd: S,
        d_gates: Matrix<T>,
        every_old_h: Option<Matrix<T>>,
        gates: Range<usize>,
    ) {
        let Shape { batch, features, state, .. } = self.shape;
        let rows = self.timeline.rows();
        let d_gates = d_gates.at(0, gates.start);
        if let Some(d_weights) = self.d_weights {
            let a = OperandA::transposed(d_gates);
            let c = d_weights.at(gates.start, 0);
            let in_place = OperandB::in_place::<S>;
            let whole = |b, n, c| Gemm { m: gates.len(), n, k: rows, a, b: in_place(b), c, addend: None };
            let recurrent = match every_old_h {
                Some(copy) => [Some(whole(copy.into(), state, c)), None],
                None => {
                    let later =
                        |new_h| Gemm { k: rows - batch, a: a.at(0, batch), addend: c.wide(), ..whole(new_h, state, c) };
                    [Some(Gemm { k: batch, ..whole(self.old_h, state, c) }), self.new_h.map(later)]
                }
            };
            for gemm in recurrent.into_iter().flatten().chain([whole(self.input, features, c.at(0, state))]) {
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
