//! Exact counts of what kernels did, as `--json` and `emulate --profile` write them.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// Counts by the rules of Nsight Compute's Profiling Guide.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// PTX instructions, counted once a warp.
    pub instructions: u64,
    /// The same, counted once for each lane that took part.
    pub thread_instructions: u64,
    /// Branches at which a warp's lanes went different ways.
    pub divergent_branches: u64,
    /// Accesses to global memory, counted once a warp.
    pub global_requests: u64,
    /// The 32-byte sectors that those touched.
    pub global_sectors: u64,
    /// The fewest sectors that could hold the same bytes.
    pub ideal_global_sectors: u64,
    /// The part of `global_sectors` that stores and atomics made.
    pub written_global_sectors: u64,
    /// Passes through shared memory's banks.
    pub shared_wavefronts: u64,
    /// The same, had there been no bank conflict.
    pub ideal_shared_wavefronts: u64,
    /// Arrivals at a block's or a cluster's barrier, counted once a warp.
    pub barriers: u64,
}

/// The counts of one source line.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LineProfile {
    /// The file's name, without its folder.
    pub file: String,
    /// From 1.
    pub line: u32,
    /// Summed over the line's instructions.
    #[serde(flatten)]
    pub counters: Counters,
}

/// The counts of one kernel.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KernelProfile {
    /// Demangled.
    pub name: String,
    /// How often it was launched.
    pub launches: u64,
    /// Summed over its launches.
    #[serde(flatten)]
    pub counters: Counters,
    /// By file, then by line.
    pub lines: Vec<LineProfile>,
}

/// The counts of every kernel that ran.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// Always `lltm-profile`.
    pub format: String,
    /// Of the format.
    pub version: u32,
    /// In the order of their first launches.
    pub kernels: Vec<KernelProfile>,
}

impl Default for Profile {
    fn default() -> Self {
        Self { format: "lltm-profile".into(), version: 1, kernels: Vec::new() }
    }
}

impl Profile {
    /// Sums it into the kernel of the same name.
    pub fn add(&mut self, added: KernelProfile) {
        let Some(kernel) = self.kernels.iter_mut().find(|kernel| kernel.name == added.name) else {
            return self.kernels.push(added);
        };
        kernel.launches += added.launches;
        kernel.counters += added.counters;
        for line in added.lines {
            match kernel.lines.binary_search_by(|known| (&known.file, known.line).cmp(&(&line.file, line.line))) {
                Ok(index) => kernel.lines[index].counters += line.counters,
                Err(index) => kernel.lines.insert(index, line),
            }
        }
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.thread_instructions += other.thread_instructions;
        self.divergent_branches += other.divergent_branches;
        self.global_requests += other.global_requests;
        self.global_sectors += other.global_sectors;
        self.ideal_global_sectors += other.ideal_global_sectors;
        self.written_global_sectors += other.written_global_sectors;
        self.shared_wavefronts += other.shared_wavefronts;
        self.ideal_shared_wavefronts += other.ideal_shared_wavefronts;
        self.barriers += other.barriers;
    }
}
