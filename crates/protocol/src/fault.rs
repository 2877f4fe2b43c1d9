//! Why a kernel did not run to its end.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum FaultKind {
    /// Out of bounds, freed or read-only.
    IllegalAddress,
    Misaligned,
    Uninitialised,
    Race,
    /// A barrier or a warp operation that not all of its threads reach.
    Divergence,
    Deadlock,
    TimeLimit,
    Assertion,
    /// A trap, a stack overflow or a division by zero.
    Crash,
    /// Valid CUDA that the emulator lacks.
    Unsupported,
    /// PTX that cannot be read.
    Malformed,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
    /// The source lines, which two reports of one defect share.
    pub origin: String,
}

impl Fault {
    pub fn new(kind: FaultKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), origin: String::new() }
    }

    /// Whether the emulator is at fault, and not the kernel.
    pub fn is_limitation(&self) -> bool {
        matches!(self.kind, FaultKind::Unsupported | FaultKind::Malformed)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}
