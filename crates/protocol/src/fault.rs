//! Why a kernel did not run to its end.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum FaultKind {
    /// Out of bounds, freed or read-only.
    IllegalAddress,
    /// An address that is no multiple of the access's size.
    Misaligned,
    /// A read of memory that nothing has written.
    Uninitialised,
    /// Two accesses, of which one writes, that nothing orders.
    Race,
    /// A barrier or a warp operation that not all of its threads reach.
    Divergence,
    /// A barrier that can never complete.
    Deadlock,
    /// The launch ran past [`Options::time_limit`](crate::Options::time_limit).
    TimeLimit,
    /// A failed `assert`.
    Assertion,
    /// A trap, a stack overflow or a division by zero.
    Crash,
    /// Valid CUDA that the emulator lacks.
    Unsupported,
    /// PTX that cannot be read.
    Malformed,
}

/// A defect of a kernel, or something that the emulator lacks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    /// What went wrong.
    pub kind: FaultKind,
    /// The cause on its first line, and then the kernel, thread and source line.
    pub message: String,
    /// The source lines, which two reports of one defect share.
    pub origin: String,
}

impl Fault {
    /// A fault with no source lines.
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
