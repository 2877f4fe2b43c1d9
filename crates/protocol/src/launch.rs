//! What the executor is asked to run, and what it answers.

use serde::{Deserialize, Serialize};

use super::{Card, Fault, KernelProfile};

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
    /// Laid out as `Kernel::parameters` says.
    pub parameters: Vec<u8>,
    /// How it is run.
    pub options: Options,
}

/// How a launch is run.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// Also look for races and reads of uninitialised memory. Bounds and alignment are always checked.
    pub checked: bool,
    /// CPU seconds for one launch.
    pub time_limit: f64,
    /// Count what each source line does.
    pub profiled: bool,
    /// Make approximate instructions exact, to find out whether they are the cause of an error.
    pub exact: bool,
    /// Note a bad access or barrier in [`Outcome::survived`] and go on, so that one fault does not hide the next.
    pub keeps_going: bool,
    /// Run only a few blocks of the grid.
    pub sampled: Option<Sample>,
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
        Self { checked: true, time_limit: 60.0, profiled: false, exact: false, keeps_going: false, sampled: None }
    }
}

/// What a launch came to.
#[derive(Debug, Clone, Default)]
pub struct Outcome {
    /// What ended it early.
    pub fault: Option<Fault>,
    /// With [`Options::keeps_going`], each instruction's first fault of each kind.
    pub survived: Vec<Fault>,
    /// Counted once a warp.
    pub instructions: u64,
    /// With [`Options::profiled`].
    pub profile: Option<KernelProfile>,
    /// What `printf` and failed assertions wrote.
    pub printed: Vec<u8>,
    /// What the user should know about this launch, such as a check that was cut short.
    pub warnings: Vec<String>,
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
