//! Counts of what kernels did, and their estimated times, as `--json` and `emulate --profile` write them.

use std::{
    collections::BTreeMap,
    ops::{Add, AddAssign},
};

use serde::{Deserialize, Serialize};

use crate::Card;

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
    /// Machine instructions, counted once a warp; 0 where the machine code was not at hand.
    #[serde(default)]
    pub machine_instructions: u64,
    /// Those of them that load or store local memory, where spills go.
    #[serde(default)]
    pub local_accesses: u64,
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
    /// Its part of the kernel's estimate, by its use of what limits the kernel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limiting_seconds: Option<f64>,
}

/// What a kernel's machine code needs, in the launch that had the least occupancy.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    /// For each thread.
    pub registers: u32,
    /// For each thread: spills, and arrays that registers cannot hold.
    pub local_bytes: u32,
    /// The share of a multiprocessor's warps that can be resident.
    pub occupancy: f64,
}

/// What a launch's time is spent on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Limiter {
    /// Each scheduler issues one instruction a cycle.
    Issue,
    /// Arithmetic in f32, and integer products.
    FloatPipe,
    /// Integer sums, logic, comparisons and moves.
    IntegerPipe,
    /// Arithmetic in f64.
    DoublePipe,
    /// Arithmetic in 16 bits.
    HalfPipe,
    /// Transcendental functions and conversions.
    SpecialPipe,
    /// Matrix products.
    TensorPipe,
    /// Wavefronts and shuffles.
    SharedMemory,
    /// Requests for global and local memory.
    L1,
    /// The sectors that miss L1.
    L2,
    /// The sectors that miss L2.
    Dram,
    /// No unit is busy: warps wait for results and for each other.
    Latency,
    /// Most multiprocessors have no block.
    TooFewBlocks,
    /// Starting the kernel takes longer than running it.
    Launch,
}

impl Limiter {
    /// For a person.
    pub fn name(self) -> &'static str {
        match self {
            Self::Issue => "issue",
            Self::FloatPipe => "f32 pipe",
            Self::IntegerPipe => "integer pipe",
            Self::DoublePipe => "f64 pipe",
            Self::HalfPipe => "f16 pipe",
            Self::SpecialPipe => "special-function pipe",
            Self::TensorPipe => "tensor cores",
            Self::SharedMemory => "shared memory",
            Self::L1 => "L1",
            Self::L2 => "L2",
            Self::Dram => "DRAM",
            Self::Latency => "latency",
            Self::TooFewBlocks => "too few blocks",
            Self::Launch => "the launch",
        }
    }
}

/// A time on the profile's card. It is never a measurement.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    /// Summed over the launches.
    pub estimated_seconds: f64,
    /// What limits most of that time.
    pub limiter: Limiter,
    /// That time, by what limits each launch.
    pub seconds_by_limiter: BTreeMap<Limiter, f64>,
    /// Whether it is a library's work, of which only the arithmetic and the bytes are known.
    pub is_roofline: bool,
    /// Floating-point operations, for all of a warp's lanes.
    pub flops: f64,
    /// Those of the distinct data that it touches.
    pub bytes: f64,
}

impl AddAssign for Estimate {
    fn add_assign(&mut self, other: Self) {
        self.estimated_seconds += other.estimated_seconds;
        self.flops += other.flops;
        self.bytes += other.bytes;
        for (limiter, seconds) in other.seconds_by_limiter {
            *self.seconds_by_limiter.entry(limiter).or_default() += seconds;
        }
        let longest = self.seconds_by_limiter.iter().max_by(|first, second| first.1.total_cmp(second.1));
        self.limiter = longest.map_or(self.limiter, |(&limiter, _)| limiter);
    }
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
    /// Whether the counts were scaled up from a few blocks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_sampled: bool,
    /// Where the machine code was at hand.
    #[serde(flatten)]
    pub resources: Option<Resources>,
    /// With a card.
    #[serde(flatten)]
    pub estimate: Option<Estimate>,
    /// By file, then by line.
    pub lines: Vec<LineProfile>,
}

impl KernelProfile {
    /// One launch that did nothing.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            launches: 1,
            counters: Counters::default(),
            is_sampled: false,
            resources: None,
            estimate: None,
            lines: Vec::new(),
        }
    }

    /// Whether it stands for a library's call, which has no counts.
    pub fn is_library(&self) -> bool {
        self.estimate.as_ref().is_some_and(|estimate| estimate.is_roofline)
    }
}

/// The counts of every kernel that ran.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// Always `lltm-profile`.
    pub format: String,
    /// Of the format.
    pub version: u32,
    /// The card that the estimates are for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub card: Option<Card>,
    /// Why the run failed on the virtual GPU, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
    /// In the order of their first launches.
    pub kernels: Vec<KernelProfile>,
}

impl Default for Profile {
    fn default() -> Self {
        Self { format: Self::FORMAT.into(), version: 1, card: None, failure: None, kernels: Vec::new() }
    }
}

impl Profile {
    /// The name of the format.
    pub const FORMAT: &str = "lltm-profile";

    /// Of all kernels, one after another.
    pub fn estimated_seconds(&self) -> f64 {
        self.kernels.iter().flat_map(|kernel| &kernel.estimate).map(|estimate| estimate.estimated_seconds).sum()
    }

    /// Leaves only the counts, since a run that fails is never given a time.
    pub fn fail(&mut self, cause: String) {
        (self.card, self.failure) = (None, Some(cause));
        self.kernels.retain(|kernel| !kernel.is_library());
        for kernel in &mut self.kernels {
            kernel.estimate = None;
            kernel.lines.iter_mut().for_each(|line| line.limiting_seconds = None);
        }
    }

    /// Sums it into the kernel of the same name.
    pub fn add(&mut self, added: KernelProfile) {
        let Some(kernel) = self.kernels.iter_mut().find(|kernel| kernel.name == added.name) else {
            return self.kernels.push(added);
        };
        kernel.launches += added.launches;
        kernel.counters += added.counters;
        kernel.is_sampled |= added.is_sampled;
        let resources = kernel.resources.into_iter().chain(added.resources);
        kernel.resources = resources.min_by(|first, second| first.occupancy.total_cmp(&second.occupancy));
        match (&mut kernel.estimate, added.estimate) {
            (Some(sum), Some(added)) => *sum += added,
            (sum, added) => *sum = sum.take().or(added),
        }
        for line in added.lines {
            match kernel.lines.binary_search_by(|known| (&known.file, known.line).cmp(&(&line.file, line.line))) {
                Ok(index) => {
                    let known = &mut kernel.lines[index];
                    known.counters += line.counters;
                    known.limiting_seconds =
                        known.limiting_seconds.into_iter().chain(line.limiting_seconds).reduce(f64::add);
                }
                Err(index) => kernel.lines.insert(index, line),
            }
        }
    }
}

impl Counters {
    /// Combines each count with the other's.
    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            instructions: combine(self.instructions, other.instructions),
            thread_instructions: combine(self.thread_instructions, other.thread_instructions),
            divergent_branches: combine(self.divergent_branches, other.divergent_branches),
            global_requests: combine(self.global_requests, other.global_requests),
            global_sectors: combine(self.global_sectors, other.global_sectors),
            ideal_global_sectors: combine(self.ideal_global_sectors, other.ideal_global_sectors),
            written_global_sectors: combine(self.written_global_sectors, other.written_global_sectors),
            shared_wavefronts: combine(self.shared_wavefronts, other.shared_wavefronts),
            ideal_shared_wavefronts: combine(self.ideal_shared_wavefronts, other.ideal_shared_wavefronts),
            barriers: combine(self.barriers, other.barriers),
            machine_instructions: combine(self.machine_instructions, other.machine_instructions),
            local_accesses: combine(self.local_accesses, other.local_accesses),
        }
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        *self = self.zip(other, u64::add);
    }
}
