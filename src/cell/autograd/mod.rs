//! The cell in libtorch's autograd graph, and as a PyTorch operator.
#![allow(unsafe_code)]

mod node;
mod op;

pub(super) use node::apply;
