//! What the virtual GPU and the program that uses it say to each other.

use std::{ffi::c_char, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::{
    fault::Fault,
    launch::{Approximation, Options},
    profile::Profile,
};

/// The environment variable through which `emulate` gives every process its [`Session`], as JSON.
pub const SESSION_VARIABLE: &str = "LLTM_EMULATE";
/// The file in [`Session::journal`] that gets a line of JSON for each [`Fault`].
pub const FAULTS_FILE: &str = "faults";
/// The file in [`Session::journal`] that says what a process needed and did not find on this machine.
pub const UNAVAILABLE_FILE: &str = "unavailable";
/// The file in [`Session::journal`] on which a process holds a shared lock while it waits for the hooks.
pub const SETUP_FILE: &str = "setup";
/// The extension of the files in [`Session::journal`] that each hold a `KernelProfile`. Their names sort by age.
pub const PROFILE_EXTENSION: &str = "profile";

/// The name of the library's [`EntryPoint`].
pub const ENTRY_POINT: &str = "lltm_emulator_control";
/// Takes a [`Request`] and gives a [`Reply`], both as JSON. The reply lives until this thread's next request.
pub type EntryPoint = unsafe extern "C" fn(request: *const c_char) -> *const c_char;

/// One run of `emulate`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub architecture: u32,
    pub devices: usize,
    pub options: Options,
    /// The folder in which each process leaves its faults and counts.
    pub journal: PathBuf,
    pub hooks: Hooks,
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
    Forget,
    /// Answered by [`Reply::Findings`], with all that was found since the last time.
    TakeFindings,
    /// Answered by [`Reply::Fault`]. The other findings stay.
    TakeFault,
    /// Whether the emulator has every instruction of this PTX. Answered by [`Reply::Supported`].
    Supports(String),
    /// Answered by [`Reply::Totals`].
    Totals,
    /// Every launch of any thread fails from now on, as at its time limit.
    Abandon,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Findings(Findings),
    Fault(Option<Fault>),
    Supported(bool),
    Totals(Totals),
    Refused(String),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Declaration {
    /// In place of the session's.
    pub options: Option<Options>,
    /// In place of the session's, which is 90 where there is no session.
    pub architecture: Option<u32>,
    /// All the global memory that launches may touch, in place of the device's allocations. Those that overlap are
    /// joined. What a launch writes stays written until the next declaration.
    pub extents: Option<Vec<Extent>>,
    /// Whether the extents are host memory that the CPU also works on. Launches and fills then run at once, and
    /// streams and graphs get only their durations. A fault fails its launch and goes into the findings, but it is
    /// not printed, does not outlast the launch, and does not count in `emulate`'s exit code.
    pub host_tensors: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    pub name: String,
    pub start: u64,
    pub bytes: u64,
    pub contents: ExtentContents,
}

/// The executor's `Contents`, as data.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ExtentContents {
    Uninitialised,
    Initialised,
    ReadOnly,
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
    pub warnings: Vec<String>,
    /// Counted once a warp.
    pub instructions: u64,
    pub profile: Profile,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub launches: u64,
    pub filled_bytes: u64,
}
