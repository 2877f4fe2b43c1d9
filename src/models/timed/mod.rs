//! Times networks.

pub mod child;
mod job;
mod mlp;
mod subject;

use std::path::PathBuf;

pub use job::Job;
pub use mlp::time_mlp;
pub use subject::Subject;

use crate::timing::Runs;

/// What all jobs of one command have in common.
pub struct Plan {
    pub runs: Runs,
    pub seed: u64,
    /// Example inputs, in place of one random tensor.
    pub inputs: Option<PathBuf>,
    /// The user chose the shape of a sample.
    pub has_shape: bool,
    /// A torchvision state dict.
    pub weights: Option<PathBuf>,
    pub channels_last: bool,
}

impl Plan {
    /// Whether a model gets example inputs, and not one random tensor.
    pub fn has_examples(&self, subject: &Subject) -> bool {
        self.inputs.is_some() || (matches!(subject, Subject::Exported(_)) && !self.has_shape)
    }
}
