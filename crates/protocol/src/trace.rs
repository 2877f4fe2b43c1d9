//! What the warps of a few blocks did, in order. Machine instructions are counted, and times estimated, from this.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::Range,
};

use crate::{Access, Counters, KernelProfile, LineProfile};

/// The unit in which the caches move data.
pub const SECTOR_BYTES: u64 = 32;

/// What is to be traced of one launch.
#[derive(Debug, Clone, Default)]
pub struct Tracing {
    /// By their places in the grid, counted along x first.
    pub blocks: BTreeSet<u64>,
    /// Whether the other blocks are left out. Whole clusters run.
    pub skips_others: bool,
    /// By line of the PTX, the bytes that each lane moves in the machine code's access to shared memory.
    pub shared_widths: HashMap<u32, u32>,
}

/// A profiled launch.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Trace {
    /// The kernel's and its callees'. Basic blocks come after those that lead to them, except round a loop.
    pub operations: Vec<Operation>,
    /// The blocks that were traced, by their places in the grid, each with its warps.
    pub blocks: BTreeMap<u64, Vec<WarpTrace>>,
    /// How many blocks the counts are of.
    pub counted_blocks: u64,
}

/// One PTX instruction.
#[derive(Debug, Clone, PartialEq)]
pub struct Operation {
    /// From 1. Absent for one that the kernel's own module does not have.
    pub ptx_line: Option<u32>,
    /// The first operation of its basic block.
    pub leader: u32,
    /// What it does.
    pub role: Role,
    /// The source file's name, without its folder.
    pub file: String,
    /// Its line in that file.
    pub line: u32,
    /// Over all blocks that ran.
    pub counters: Counters,
}

/// As much of an instruction's meaning as is needed to find it in the machine code.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    /// A plain load of so many bytes a lane, from global or shared memory.
    Load(u32),
    /// Likewise.
    Store(u32),
    /// An atomic, an asynchronous copy, a transfer of a matrix's tiles, or a barrier.
    Effect,
    /// Floating-point arithmetic, a matrix product or a shuffle, which is one machine instruction.
    Computation,
    /// Arithmetic on integers and bits, much of which ptxas folds into addresses.
    Integer,
    /// A branch.
    Branch,
    /// A correctly rounded division in f32, which calls a routine for unusual operands.
    Division,
    /// Anything else.
    Other,
}

/// What one warp did. A loop that only waits for memory to change is there once.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct WarpTrace {
    /// The basic blocks that it entered.
    pub path: Vec<Entry>,
    /// In order.
    pub events: Vec<Event>,
    /// What [`Effect::Global`] refers to.
    pub lines: Vec<Line>,
    /// The PTX instructions that the trace covers.
    pub instructions: u64,
    /// Those of the passes that only waited.
    pub dropped_instructions: u64,
    /// Those that came after the trace was full.
    pub untraced_instructions: u64,
}

/// Some lanes enter a basic block.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Entry {
    /// Its first operation.
    pub leader: u32,
    /// Whether they are other lanes than those that ran last.
    pub has_diverged: bool,
}

/// Something that an operation did, which its timing depends on.
#[derive(Debug, Clone, PartialEq)]
pub struct Event {
    /// An index into [`Trace::operations`].
    pub operation: u32,
    /// An index into [`WarpTrace::path`].
    pub entry: u32,
    /// What it was.
    pub effect: Effect,
}

/// The kinds of [`Event`].
#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    /// An access to shared memory.
    Shared {
        /// Passes through the banks.
        wavefronts: u16,
        /// The sectors that lie in another block of the cluster.
        remote_sectors: u16,
    },
    /// An access to global memory.
    Global {
        /// Indices into [`WarpTrace::lines`].
        lines: Range<u32>,
        /// Passes through the L1 cache's banks, which are shared memory's.
        wavefronts: u16,
        /// What was done.
        access: Access,
        /// Whether it never stays in L1.
        skips_l1: bool,
        /// Whether it is atomic or volatile.
        is_strong: bool,
    },
    /// The warp does its part of a phase.
    Arrive(Phase),
    /// The warp waits for all parts of a phase.
    Wait(Phase),
    /// Of [`Role::Division`].
    Division {
        /// Whether a lane's operands need the routine.
        is_slow: bool,
    },
}

/// One round of a barrier.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Phase {
    /// Which barrier.
    pub barrier: Barrier,
    /// From 0.
    pub round: u32,
}

/// Something at which warps meet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Barrier {
    /// One of a block's sixteen.
    Named(u8),
    /// The cluster's.
    Cluster,
    /// An mbarrier, by its offset in shared memory.
    InMemory(u32),
}

/// Some of the four sectors of a 128-byte line.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Line(u64);

impl Line {
    /// Appends the sectors of these addresses, which must not begin before those appended since `first`.
    pub fn cover(lines: &mut Vec<Self>, first: usize, addresses: Range<u64>) {
        for sector in addresses.start / SECTOR_BYTES..addresses.end.div_ceil(SECTOR_BYTES) {
            match lines[first..].last_mut() {
                Some(last) if last.number() == sector / 4 => last.0 |= 1 << (sector % 4),
                _ => lines.push(Self((sector / 4) << 4 | 1 << (sector % 4))),
            }
        }
    }

    /// Its address over its size.
    pub fn number(self) -> u64 {
        self.0 >> 4
    }

    /// A bit for each.
    pub fn sectors(self) -> u8 {
        self.0 as u8 & 0xf
    }
}

impl WarpTrace {
    /// The PTX instructions that the warp ran.
    pub fn all_instructions(&self) -> u64 {
        self.instructions + self.dropped_instructions + self.untraced_instructions
    }
}

impl Trace {
    /// The PTX instructions of all the blocks that ran.
    pub fn instructions(&self) -> u64 {
        self.operations.iter().map(|operation| operation.counters.instructions).sum()
    }

    /// The counts by source line.
    pub fn profile(&self, name: &str) -> KernelProfile {
        let mut total = Counters::default();
        let mut lines = BTreeMap::<_, Counters>::new();
        for operation in self.operations.iter().filter(|operation| operation.counters != Counters::default()) {
            total += operation.counters;
            *lines.entry((&operation.file, operation.line)).or_default() += operation.counters;
        }
        let line = |((file, line), counters): ((&String, _), _)| LineProfile {
            file: file.clone(),
            line,
            counters,
            limiting_seconds: None,
        };
        KernelProfile { counters: total, lines: lines.into_iter().map(line).collect(), ..KernelProfile::new(name) }
    }
}
