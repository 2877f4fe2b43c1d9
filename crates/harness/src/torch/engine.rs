//! Calls into the autograd engine.

use std::ptr;

use tch::Tensor;

use super::{ffi, lend, require, take};
use crate::Result;

/// The gradients of `inputs`, given each output with its incoming gradient. An unused input gets none.
pub fn grad(outputs: &[(&Tensor, &Tensor)], inputs: &[&Tensor], keep_graph: bool) -> Result<Vec<Option<Tensor>>> {
    let (outputs, incoming): (Vec<_>, Vec<_>) = outputs.iter().map(|pair| (lend(pair.0), lend(pair.1))).unzip();
    let inputs: Vec<_> = inputs.iter().copied().map(lend).collect();
    let mut found = vec![ptr::null_mut(); inputs.len()];
    let output_count = outputs.len() as i32;
    let input_count = inputs.len() as i32;
    let outputs = outputs.as_ptr();
    let incoming = incoming.as_ptr();
    let inputs = inputs.as_ptr();
    // SAFETY: each array is as long as its count, and the tensors are borrowed for the call.
    require(unsafe {
        ffi::lltm_grad(outputs, incoming, output_count, inputs, input_count, keep_graph, found.as_mut_ptr())
    })?;
    // SAFETY: the bridge has handed each over.
    Ok(found.into_iter().map(|tensor| unsafe { take(tensor) }).collect())
}

/// Drops a leaf's accumulated gradient. tch can only fill it with zeros.
pub fn clear_grad(tensor: &mut Tensor) {
    if tensor.defined() {
        // SAFETY: the tensor is defined, and borrowed for the call.
        unsafe { ffi::lltm_clear_grad(lend(tensor)) }
    }
}
