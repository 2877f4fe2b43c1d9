//! Exact counts of what kernels did, as `--json` and `emulate --profile` write them.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    /// PTX instructions, counted once a warp.
    pub instructions: u64,
    /// The same, counted once for each lane that took part.
    pub thread_instructions: u64,
    /// Branches at which a warp's lanes went different ways.
    pub divergent_branches: u64,
    pub global_requests: u64,
    pub global_sectors: u64,
    pub ideal_global_sectors: u64,
    /// The part of `global_sectors` that stores and atomics made.
    pub written_global_sectors: u64,
    pub shared_wavefronts: u64,
    pub ideal_shared_wavefronts: u64,
    /// Arrivals at a block's or a cluster's barrier, counted once a warp.
    pub barriers: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LineProfile {
    pub file: String,
    pub line: u32,
    #[serde(flatten)]
    pub counters: Counters,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KernelProfile {
    pub name: String,
    pub launches: u64,
    #[serde(flatten)]
    pub counters: Counters,
    /// By file, then by line.
    pub lines: Vec<LineProfile>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub format: String,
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
