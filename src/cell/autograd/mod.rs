//! The bridge to libtorch's C++ side: a custom autograd node, and the few calls that tch lacks.
#![allow(unsafe_code)]

mod node;
mod runtime;

use std::{ffi::CStr, ptr};

pub(super) use node::apply;
pub use node::{clear_grad, grad};
pub(super) use runtime::{TorchStream, View, empty, grad_is_enabled, parallel, threads};
pub use runtime::{current_stream, libtorch_version};
use tch::Tensor;

use crate::{Error, Result};

mod ffi {
    include!(concat!(env!("OUT_DIR"), "/bridge.rs"));
}

fn lend(tensor: &Tensor) -> *const ffi::LltmTensor {
    tensor.as_ptr().cast()
}

/// # Safety
/// `tensor` is null, or a heap-allocated `at::Tensor` that nothing else owns.
unsafe fn take(tensor: *mut ffi::LltmTensor) -> Option<Tensor> {
    // SAFETY: the caller gives up the tensor, and tch frees it with `delete`, as the bridge would.
    (!tensor.is_null()).then(|| unsafe { Tensor::from_ptr(tensor.cast()) })
}

fn give(tensor: Option<Tensor>) -> *mut ffi::LltmTensor {
    tensor.map_or(ptr::null_mut(), |tensor| std::mem::ManuallyDrop::new(tensor).as_mut_ptr().cast())
}

fn last_error() -> Error {
    // SAFETY: the string is this thread's own, and lives until its next bridge call.
    Error::from_libtorch(&unsafe { CStr::from_ptr(ffi::lltm_last_error()) }.to_string_lossy())
}

fn require(succeeded: bool) -> Result<()> {
    if succeeded { Ok(()) } else { Err(last_error()) }
}
