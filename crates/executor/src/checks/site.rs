//! The places in a program that touch memory.

use super::{Access, Provenance};
use crate::ptx::Space;

/// The threads that an atomic or a fence is meant for. For ordering, a cluster counts as the device.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scope {
    Block,
    Cluster,
    Device,
}

/// The cache that a load goes through.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cache {
    /// The multiprocessor's, which only an acquire brings up to date with other blocks' writes.
    Local,
    /// The device's alone, as with `__ldcg`.
    Shared,
    /// As with `__ldg`. Nothing brings it up to date during a launch.
    ReadOnly,
}

/// What makes an access.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Engine {
    Lanes,
    /// `ldmatrix` and its like, for which each lane names a row.
    Matrix,
    /// `cp.async`.
    LaneCopy,
    /// `cp.async.bulk`. It and the next work through PTX's async proxy.
    BulkCopy,
    /// `wgmma`.
    Product,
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
    pub cache: Cache,
    pub engine: Engine,
    pub provenance: Provenance,
}

impl Site {
    pub fn may_be_global(&self) -> bool {
        matches!(self.space, Space::Generic | Space::Global)
    }

    /// What a report calls its access.
    pub fn name(&self) -> String {
        match self.engine {
            Engine::Lanes | Engine::Matrix => self.access.name().into(),
            Engine::LaneCopy => format!("cp.async's {}", self.access.name()),
            Engine::BulkCopy => format!("bulk copy's {}", self.access.name()),
            Engine::Product => format!("wgmma's {}", self.access.name()),
        }
    }
}
