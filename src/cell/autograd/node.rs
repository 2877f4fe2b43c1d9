//! A [`Fused`] operation as an autograd node.

use std::{ffi::c_void, ptr, sync::Arc};

use tch::Tensor;

use super::ffi;
use crate::{
    Result,
    cell::{Backward, Call, Fused, PerInput, Problem},
    torch::{borrow, give, last_error, lend, report, require, take},
};

struct State {
    operation: Arc<dyn Fused>,
    problem: Problem,
}

/// It fails unless `problem` describes `inputs`.
pub fn apply(operation: Arc<dyn Fused>, problem: Problem, inputs: PerInput<&Tensor>) -> Result<(Tensor, Tensor)> {
    let operation = ffi::LltmOperation {
        state: Box::into_raw(Box::new(State { operation, problem })).cast(),
        saves_new_h: problem.shape.step_count() > 1,
        forward: Some(forward),
        backward: Some(backward),
        release: Some(release),
    };
    let mut outputs = [ptr::null_mut(); 2];
    let inputs = inputs.map(lend).into_array();
    // SAFETY: the arrays have the lengths that bridge.h states, and the bridge now owns the state.
    require(unsafe { ffi::lltm_apply(operation, inputs.as_ptr(), outputs.as_mut_ptr()) })?;
    // SAFETY: the bridge has handed both over.
    let [new_h, new_cell] = outputs.map(|tensor| unsafe { take(tensor) });
    new_h.zip(new_cell).ok_or_else(last_error)
}

/// # Safety
/// `state` is the one that [`apply`] made, `inputs` points to five live tensors, and `outputs` to room for three.
unsafe extern "C" fn forward(
    state: *mut c_void,
    inputs: *const *const ffi::LltmTensor,
    outputs: *mut *mut ffi::LltmTensor,
) -> bool {
    // SAFETY: the bridge passes the state that `apply` made, and five tensors that it keeps alive.
    let (state, inputs) = unsafe { (&*state.cast::<State>(), borrow::<5>(inputs)) };
    report(|| {
        let [input, weights, bias, old_h, old_cell] = inputs.each_ref().map(Option::as_deref);
        let inputs = PerInput { input: input?, weights: weights?, bias: bias?, old_h: old_h?, old_cell: old_cell? };
        Some(Call::new(state.problem).forward(&*state.operation, inputs, true).map(|found| {
            let found = [Some(found.new_h), Some(found.new_cell), found.saved];
            // SAFETY: there is room for three outputs.
            unsafe { outputs.cast::<[_; 3]>().write(found.map(give)) }
        }))
    })
}

/// # Safety
/// `state` is the one that [`apply`] made, `kept` points to seven tensors that are live or null, `wanted` to five
/// flags, and `gradients` to room for five tensors.
unsafe extern "C" fn backward(
    state: *mut c_void,
    kept: *const *const ffi::LltmTensor,
    wanted: *const bool,
    gradients: *mut *mut ffi::LltmTensor,
) -> bool {
    // SAFETY: the bridge passes the state that `apply` made, seven tensors that it keeps alive, and five flags.
    let (state, kept, wanted) = unsafe { (&*state.cast::<State>(), borrow::<7>(kept), *wanted.cast::<[bool; 5]>()) };
    report(|| {
        let [input, weights, old_h, saved, new_h, grad_h, grad_cell] = kept.each_ref().map(Option::as_deref);
        let input = input?;
        let weights = weights?;
        let old_h = old_h?;
        let saved = saved?;
        let pass = Backward { input, weights, old_h, saved, new_h, grad_h, grad_cell, wanted: wanted.into() };
        Some(Call::new(state.problem).backward(&*state.operation, pass).map(|found| {
            // SAFETY: there is room for five gradients.
            unsafe { gradients.cast::<[_; 5]>().write(found.map(give).into_array()) }
        }))
    })
}

/// # Safety
/// `state` is the one that [`apply`] made, and is not used again.
unsafe extern "C" fn release(state: *mut c_void) {
    // SAFETY: this is the box that `apply` leaked, and the bridge releases it once.
    drop(unsafe { Box::from_raw(state.cast::<State>()) });
}
