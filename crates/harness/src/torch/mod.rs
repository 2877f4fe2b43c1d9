//! The bridge to libtorch's C++ side: views, the allocator, threads, streams, and the autograd engine.
#![allow(unsafe_code)]

mod dtype;
mod engine;
mod runtime;
mod view;

use std::{
    ffi::CStr,
    mem::ManuallyDrop,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

pub use dtype::{Dtype, Precision, kind_name};
pub use engine::{clear_grad, grad};
pub use runtime::{
    TorchStream, allows_tf32, current_stream, forward_arguments, grad_is_enabled, library_folder, libtorch_version,
    on_one_thread, parallel, set_tf32, tf32_is_chosen, threads,
};
use tch::Tensor;
pub use view::{View, empty};

use crate::{Error, Result};

#[allow(clippy::undocumented_unsafe_blocks, reason = "bindgen writes it")]
pub mod ffi {
    include!(concat!(env!("OUT_DIR"), "/bridge.rs"));
}

pub fn lend(tensor: &Tensor) -> *const ffi::LltmTensor {
    tensor.as_ptr().cast()
}

/// # Safety
/// `tensor` is null, or a heap-allocated `at::Tensor` that nothing else owns.
pub unsafe fn take(tensor: *mut ffi::LltmTensor) -> Option<Tensor> {
    // SAFETY: the caller gives up the tensor, and tch frees it with `delete`, as the bridge would.
    (!tensor.is_null()).then(|| unsafe { Tensor::from_ptr(tensor.cast()) })
}

pub fn give(tensor: Option<Tensor>) -> *mut ffi::LltmTensor {
    tensor.map_or(ptr::null_mut(), |tensor| ManuallyDrop::new(tensor).as_mut_ptr().cast())
}

/// # Safety
/// `tensors` points to `N` pointers, each null or to a tensor that outlives the result.
pub unsafe fn borrow<const N: usize>(tensors: *const *const ffi::LltmTensor) -> [Option<ManuallyDrop<Tensor>>; N] {
    // SAFETY: the caller vouches for the pointers, and `ManuallyDrop` leaves them to their owner.
    std::array::from_fn(|index| unsafe { take(tensors.add(index).read().cast_mut()) }.map(ManuallyDrop::new))
}

/// Runs a callback's body. Neither an error nor a panic may unwind into C++.
pub fn report(work: impl FnOnce() -> Option<Result<()>>) -> bool {
    let outcome = catch_unwind(AssertUnwindSafe(work)).ok().flatten();
    let Err(error) = outcome.unwrap_or_else(|| Err(Error::Torch("a bug in a fused operation".into()))) else {
        return true;
    };
    let message = error.for_libtorch();
    // SAFETY: the bridge copies that many bytes before it returns.
    unsafe { ffi::lltm_set_error(message.as_ptr().cast(), message.len() as _) };
    false
}

pub fn last_error() -> Error {
    // SAFETY: the string is this thread's own, and lives until its next bridge call.
    Error::from_libtorch(&unsafe { CStr::from_ptr(ffi::lltm_last_error()) }.to_string_lossy())
}

pub fn require(succeeded: bool) -> Result<()> {
    if succeeded { Ok(()) } else { Err(last_error()) }
}
