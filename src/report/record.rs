//! The one result record that every command fills and every exporter reads.

use serde::{Deserialize, Serialize};

/// One thing measured at one shape, or the reason why it was not.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// `cell`, `model` or `mlp`.
    pub workload: String,
    /// An implementation, a kernel file or a model. May be the user's text.
    pub name: String,
    /// Sizes joined by `x`: `BxFxS` for the cell, the input's shape for a model.
    pub shape: String,
    pub steps: Option<usize>,
    /// `f32` or `f64`.
    pub dtype: String,
    /// `cpu`, or the GPU's name.
    pub device: String,
    pub threads: usize,
    /// What was timed: `autograd`, `direct`, `channels-last`.
    pub mode: String,
    pub clock: ClockKind,
    /// The times are those of CUDA kernels run on the CPU.
    pub emulated: bool,
    pub instruction_set: Option<String>,
    pub kernel_hash: Option<String>,
    /// Settings that differ from the defaults, as `NAME=VALUE,...`.
    pub configuration: Option<String>,
    /// The largest error against f64 over all tensors, each relative to its largest value.
    pub numerical_error: Option<f64>,
    pub peak_memory_bytes: Option<f64>,
    /// Why it was not timed, when that is no fault.
    pub skipped: Option<String>,
    /// What went wrong.
    pub failed: Option<String>,
    pub phases: Vec<Phase>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClockKind {
    /// The host's clock, with the device synchronised at both ends.
    #[default]
    Wall,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    /// Seconds, in the order taken.
    pub samples: Vec<f64>,
    /// Floating-point operations in one run.
    pub flops: Option<f64>,
    /// The fewest bytes that one run must read and write.
    pub bytes: Option<f64>,
}

impl Record {
    /// The samples of a phase; none if it was not timed.
    pub fn samples(&self, phase: &str) -> &[f64] {
        self.phases.iter().find(|found| found.name == phase).map_or(&[], |found| &found.samples)
    }
}
