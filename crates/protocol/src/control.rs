//! What the virtual GPU and the program that uses it say to each other.

use std::{ffi::c_char, path::PathBuf, str::FromStr};

use glob::Pattern;
use serde::{Deserialize, Serialize};

use super::{
    card::Card,
    fault::{Fault, FaultKind},
    launch::{Approximation, Options},
    profile::Profile,
};

/// The environment variable through which `emulate` gives every process its [`Session`], as JSON.
pub const SESSION_VARIABLE: &str = "LLTM_EMULATE";

/// The name of the library's [`EntryPoint`].
pub const ENTRY_POINT: &str = "lltm_emulator_control";
/// Takes a [`Request`] and gives a [`Reply`], both as JSON. The reply lives until this thread's next request.
pub type EntryPoint = unsafe extern "C" fn(request: *const c_char) -> *const c_char;

/// One run of `emulate`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    /// The model of each device.
    pub card: Card,
    /// How many devices there are.
    pub devices: usize,
    /// How launches are run.
    pub options: Options,
    /// The folder in which each process leaves its faults and counts.
    pub journal: PathBuf,
    /// Absent without a toolkit.
    pub assembler: Option<Assembler>,
    /// The findings that are to be left out.
    pub ignored: Vec<IgnoreRule>,
    /// For a process that loads libtorch.
    pub hooks: Hooks,
}

/// The tools that make and list machine code.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Assembler {
    /// The folder of ptxas and nvdisasm.
    pub tools: PathBuf,
    /// The folder in which their results are kept.
    pub cache: PathBuf,
}

/// One `--ignore KIND[@KERNEL]`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IgnoreRule {
    /// The kind of finding.
    pub kind: FaultKind,
    /// A glob for the kernel's name.
    pub kernel: Option<String>,
}

impl IgnoreRule {
    /// The glob may match the kernel's whole name, or the part before its template arguments.
    pub fn matches(&self, fault: &Fault) -> bool {
        let whole = fault.kernel.as_str();
        let plain = whole.split(['<', '(']).next().unwrap_or(whole);
        let fits = |glob: &String| Pattern::new(glob).is_ok_and(|glob| glob.matches(whole) || glob.matches(plain));
        self.kind == fault.kind && self.kernel.as_ref().is_none_or(fits)
    }
}

impl FromStr for IgnoreRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, kernel) = text.split_once('@').map_or((text, None), |(kind, kernel)| (kind, Some(kernel)));
        kernel.map(Pattern::new).transpose().map_err(|cause| cause.to_string())?;
        Ok(Self { kind: kind.parse()?, kernel: kernel.map(Into::into) })
    }
}

/// What is needed to compile the library that does libtorch's device work, whose kernels have no PTX.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Hooks {
    /// The folder of its source. What is built is kept there too.
    pub sources: PathBuf,
    /// The `include` folder of nvcc's toolkit.
    pub cuda_headers: Option<PathBuf>,
}

/// Each request is about the thread that makes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Holds for every later launch, module load and device query, until the next `Declare` or `Forget`.
    Declare(Declaration),
    /// Drops the declaration.
    Forget,
    /// Answered by [`Reply::Findings`], with all that was found since the last time.
    TakeFindings,
    /// Answered by [`Reply::Fault`]. The other findings stay.
    TakeFault,
    /// Takes the findings' warnings, and leaves the rest.
    TakeWarnings,
    /// Answered by [`Reply::Totals`].
    Totals,
    /// Adds an estimate to the findings' profile, for work that did not go through the driver.
    EstimateLibrary(Card, LibraryWork),
    /// Every launch of any thread fails from now on, as at its time limit.
    Abandon,
}

/// One launch by a library, whose machine code is not known.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LibraryWork {
    /// What a profile calls it.
    pub name: String,
    /// Those of its matrix products.
    pub flops: f64,
    /// Of their factors.
    pub precision: Precision,
    /// All that it reads and writes.
    pub bytes: f64,
}

/// How the factors of a product are rounded.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Precision {
    /// Double precision.
    F64,
    /// Single precision.
    F32,
    /// Ten bits of single precision's fraction.
    Tf32,
    /// Half precision.
    F16,
    /// Seven bits of single precision's fraction.
    Bf16,
}

/// The answer to a [`Request`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// The request has no other answer.
    Done,
    /// See [`Request::TakeFindings`].
    Findings(Box<Findings>),
    /// See [`Request::TakeFault`].
    Fault(Option<Fault>),
    /// See [`Request::Totals`].
    Totals(Totals),
    /// What was wrong with the request.
    Refused(String),
}

/// How one thread's launches are run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Declaration {
    /// In place of the session's.
    pub options: Option<Options>,
    /// In place of the session's, which is an H100 where there is no session.
    pub card: Option<Card>,
    /// In place of the session's.
    pub assembler: Option<Assembler>,
    /// All the global memory that launches may touch, in place of the device's allocations. Those that overlap are
    /// joined. What a launch writes stays written until the next declaration.
    pub extents: Option<Vec<Extent>>,
    /// Whether the extents are host memory that the CPU also works on. Launches and fills then run at once, and
    /// streams and graphs get only their durations. A fault fails its launch and goes into the findings, but it is
    /// not printed, does not outlast the launch, and does not count in `emulate`'s exit code.
    pub host_tensors: bool,
}

/// A range of host memory that launches may touch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    /// What a report calls it.
    pub name: String,
    /// Its first address.
    pub start: u64,
    /// Its size.
    pub bytes: u64,
    /// What it holds.
    pub contents: ExtentContents,
}

/// The executor's `Contents`, as data.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ExtentContents {
    /// Reading a byte before it is written is a fault.
    Uninitialised,
    /// Every byte counts as written.
    Initialised,
    /// A write is a fault.
    ReadOnly,
    /// Addresses with no memory behind them: loads give zero, and stores are dropped.
    Sparse,
}

/// What a thread's launches and module loads have come to. Work that is still queued has not been added.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// The first.
    pub fault: Option<Fault>,
    /// Each one once.
    pub survived: Vec<Fault>,
    /// Each one once, coarsest first.
    pub approximations: Vec<Approximation>,
    /// Each one once.
    pub warnings: Vec<Fault>,
    /// Counted once a warp.
    pub instructions: u64,
    /// With [`Options::profiling`].
    pub profile: Profile,
}

/// What a thread has asked for since it started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// Of kernels.
    pub launches: u64,
    /// By `memset` calls.
    pub filled_bytes: u64,
}
