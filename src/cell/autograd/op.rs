//! The passes behind `torch.ops.lltm`. Python can hand them anything, so they check every tensor.

use tch::Tensor;

use super::ffi;
use crate::{
    Error, Result,
    cell::{Backward, Call, Cell, Fused, Packing, PerInput, Problem},
    torch::{View, borrow, give, report},
};

/// `torch.ops.load_library` calls nothing but a library's constructors. This one is in Rust because
/// the linker would drop a C++ file that nothing refers to.
#[used]
// SAFETY: the loader calls each entry once, after libtorch's own, and `register` cannot unwind.
#[unsafe(link_section = ".init_array")]
static REGISTER: extern "C" fn() = register;

extern "C" fn register() {
    // SAFETY: this is the only call, and both functions live as long as the library.
    unsafe { ffi::lltm_register_op(ffi::LltmPasses { forward: Some(forward), backward: Some(backward) }) }
}

fn prepare<'a>(inputs: PerInput<&Tensor>, packing: Option<&'a Packing>) -> Result<(Call<'a>, &'static dyn Fused)> {
    let problem = Problem::packed_as(inputs, packing)?;
    let kernels = Cell::fastest(problem.device)?.fused.as_deref().expect("the fastest cell is a fused one");
    // A compiler holds the gradients' strides to those of op_shapes.cpp.
    Ok((Call { packing, needs_dense_gradients: true, ..Call::new(problem) }, kernels))
}

fn required<'a>(tensor: Option<&'a Tensor>, name: &str) -> Result<&'a Tensor> {
    tensor.ok_or_else(|| Error::Invalid(format!("`{name}` is None; expected a tensor")))
}

fn all_required(inputs: PerInput<Option<&Tensor>>) -> Result<PerInput<&Tensor>> {
    inputs.zip(PerInput::NAMES).try_map(|(tensor, name)| required(tensor, name))
}

fn run_forward(given: [Option<&Tensor>; 6], save: bool) -> Result<[Option<Tensor>; 3]> {
    let [input, weights, bias, old_h, old_cell, batch_sizes] = given;
    let inputs = all_required(PerInput { input, weights, bias, old_h, old_cell })?;
    let packing = batch_sizes.map(Packing::new).transpose()?;
    let (call, kernels) = prepare(inputs, packing.as_ref())?;
    call.forward(kernels, inputs, save).map(|found| [Some(found.new_h), Some(found.new_cell), found.saved])
}

fn run_backward(kept: [Option<&Tensor>; 9], wanted: PerInput<bool>) -> Result<PerInput<Option<Tensor>>> {
    let [input, weights, bias, old_h, saved, new_h, grad_h, grad_cell, batch_sizes] = kept;
    // Backward needs only the shape of `old_cell`, which is that of `old_h`.
    let inputs = all_required(PerInput { input, weights, bias, old_h, old_cell: old_h })?;
    let PerInput { input, weights, old_h, .. } = inputs;
    let packing = batch_sizes.map(Packing::new).transpose()?;
    let (call, kernels) = prepare(inputs, packing.as_ref())?;
    let shape = call.problem.shape;
    let from_forward = |tensor, name, width| {
        let tensor = required(tensor, name)?;
        let sizes = call.per_step(width);
        if View::of(tensor)?.sizes() != sizes {
            return Err(Error::Invalid(format!("`{name}` must be what forward gave, with shape {sizes:?}")));
        }
        Ok(tensor)
    };
    let saved = from_forward(saved, "saved", 4 * shape.state)?;
    let new_h = (shape.step_count() > 1).then(|| from_forward(new_h, "new_h", shape.state)).transpose()?;
    call.backward(kernels, Backward { input, weights, old_h, saved, new_h, grad_h, grad_cell, wanted })
}

/// # Safety
/// `inputs` points to six tensors that are live or null, and `outputs` to room for three.
unsafe extern "C" fn forward(
    inputs: *const *const ffi::LltmTensor,
    save: bool,
    outputs: *mut *mut ffi::LltmTensor,
) -> bool {
    // SAFETY: the bridge passes six tensors that it keeps alive.
    let inputs = unsafe { borrow::<6>(inputs) };
    report(|| {
        Some(run_forward(inputs.each_ref().map(Option::as_deref), save).map(|found| {
            // SAFETY: there is room for three outputs.
            unsafe { outputs.cast::<[_; 3]>().write(found.map(give)) }
        }))
    })
}

/// # Safety
/// `kept` points to nine tensors that are live or null, `wanted` to five flags, and `gradients` to room for five
/// tensors.
unsafe extern "C" fn backward(
    kept: *const *const ffi::LltmTensor,
    wanted: *const bool,
    gradients: *mut *mut ffi::LltmTensor,
) -> bool {
    // SAFETY: the bridge passes nine tensors that it keeps alive, and five flags.
    let (kept, wanted) = unsafe { (borrow::<9>(kept), *wanted.cast::<[bool; 5]>()) };
    report(|| {
        Some(run_backward(kept.each_ref().map(Option::as_deref), wanted.into()).map(|found| {
            // SAFETY: there is room for five gradients.
            unsafe { gradients.cast::<[_; 5]>().write(found.map(give).into_array()) }
        }))
    })
}
