//! The cell in libtorch's autograd graph, and as a PyTorch operator.
#![allow(unsafe_code)]

mod node;
mod op;

pub(super) use node::apply;

#[allow(clippy::undocumented_unsafe_blocks, reason = "bindgen writes it")]
mod ffi {
    pub use crate::torch::ffi::LltmTensor;

    include!(concat!(env!("OUT_DIR"), "/autograd.rs"));
}
