//! The places in a program that touch memory.

use super::Provenance;
use crate::ptx::Space;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
    Atomic,
}

impl Access {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Atomic => "atomic update",
        }
    }
}

/// The threads that an atomic or a fence is meant for. A cluster counts as the device.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scope {
    Block,
    Device,
}

/// One operation's access to memory.
#[derive(Debug, Clone, Copy)]
pub struct Site {
    pub pc: usize,
    pub space: Space,
    pub access: Access,
    /// For each lane, and the alignment that this needs.
    pub bytes: u32,
    /// Absent for a plain access, which is not meant for other threads to see unordered.
    pub scope: Option<Scope>,
    pub is_volatile: bool,
    pub releases: bool,
    pub provenance: Provenance,
}
