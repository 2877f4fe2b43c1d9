//! Whole networks: seven torchvision architectures, users' TorchScript modules and the MLP grid.

mod architectures;
mod builder;
pub mod examples;
mod heap;
mod layer;
mod mlp;
mod network;
mod script;
mod workload;

pub use architectures::{ARCHITECTURES, Architecture};
pub use heap::keep_freed_memory;
pub use mlp::MlpWorkload;
pub use network::Network;
pub use script::Script;
pub use workload::{BACKWARD, FORWARD, INFERENCE, Model, ModelWorkload, TRAIN};
pub mod timed;
