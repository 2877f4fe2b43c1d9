//! What the executor is asked to run, and what it answers.

use serde::{Deserialize, Serialize};

use super::{
    Card, Fault, Touched,
    trace::{Trace, Tracing},
};

/// The sizes must be within the card's limits. Refusing others is the API's job.
#[derive(Debug, Clone)]
pub struct Launch {
    /// The card whose limits and rounding apply.
    pub card: Card,
    /// Blocks in each dimension.
    pub grid: [u32; 3],
    /// Threads in each dimension.
    pub block: [u32; 3],
    /// Blocks in a cluster; all ones without clusters.
    pub cluster: [u32; 3],
    /// For each block, beside the kernel's own arrays.
    pub dynamic_shared_bytes: u32,
    /// Whether all blocks are resident together, so that they may wait for each other.
    pub cooperative: bool,
    /// Whether it may start before the kernel before it has ended, and so must wait for that by itself.
    pub may_start_early: bool,
    /// Laid out as `Kernel::parameters` says.
    pub parameters: Vec<u8>,
    /// How it is run.
    pub options: Options,
    /// What a profiled launch traces.
    pub tracing: Tracing,
}

impl Launch {
    /// Without clusters, each block is one.
    pub fn clusters(&self) -> u64 {
        (0..3).map(|axis| u64::from(self.grid[axis] / self.cluster[axis])).product()
    }
}

/// How a launch is run.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// Also look for races and reads of uninitialised memory. Bounds and alignment are always checked.
    pub checked: bool,
    /// CPU seconds for one launch.
    pub time_limit: f64,
    /// What is counted.
    pub profiling: Profiling,
    /// Run only a few blocks of a large launch, and scale the counts. It needs [`Profiling::MachineCode`] or more.
    pub skips_blocks: bool,
    /// Make approximate instructions exact, to find out whether they are the cause of an error.
    pub exact: bool,
    /// Go on from a bad address too, which would end the launch on a card, so that one fault does not hide the next.
    pub keeps_going: bool,
    /// Run only a few blocks of the grid.
    pub sampled: Option<Sample>,
    /// The most cores to run blocks on; 0 for all. Results and findings do not depend on it.
    pub threads: usize,
}

/// How much a launch's profile holds. Each includes those before it.
#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Profiling {
    /// There is none.
    #[default]
    Off,
    /// What each source line does in the PTX.
    Ptx,
    /// And in the machine code, where the toolkit is there to make and list that.
    MachineCode,
    /// And a time on the card.
    Estimate,
}

/// The last block, and others that are spread evenly from the first.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// How many there are beside the last.
    pub other_blocks: u64,
    /// For all of them together. A launch that counts this many was cut short.
    pub instructions: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            checked: true,
            time_limit: 60.0,
            profiling: Profiling::Off,
            skips_blocks: false,
            exact: false,
            keeps_going: false,
            sampled: None,
            threads: 0,
        }
    }
}

/// What a launch came to.
#[derive(Debug, Clone, Default)]
pub struct Outcome {
    /// What ended it early.
    pub fault: Option<Fault>,
    /// What it went on from, of any severity. Each defect is there once, with its count.
    pub survived: Vec<Fault>,
    /// With [`Options::checked`], the global memory that it touched.
    pub footprint: Vec<Touched>,
    /// Whether it released its writes by a fence and then a flag, which the host or another kernel may poll.
    pub has_released: bool,
    /// Counted once a warp.
    pub instructions: u64,
    /// With [`Options::profiling`].
    pub trace: Option<Trace>,
    /// What `printf` and failed assertions wrote.
    pub printed: Vec<u8>,
    /// Each approximate instruction that ran, coarsest first.
    pub approximations: Vec<Approximation>,
}

/// An instruction whose result is not correctly rounded.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Approximation {
    /// With its modifiers, as in `ex2.approx.f32`.
    pub instruction: String,
    /// `FILE:LINE`.
    pub place: String,
    /// The largest relative error.
    pub bound: f64,
}
