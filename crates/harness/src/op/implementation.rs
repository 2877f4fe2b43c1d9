//! The thing under test.

use tch::Device;

use super::{Allocator, Attempt, Case, Dimensions, Identity, NamedTensors};
use crate::{
    Result,
    gpu::{self, Target},
    timing::Stopwatch,
};

pub trait Implementation {
    fn identity(&self) -> &Identity;

    fn abilities(&self) -> Abilities {
        Abilities::default()
    }

    /// Where the tensors of a call must be. That is the CPU for the emulator, and for code in another process.
    fn device(&self) -> Device;

    /// Where its work is queued; nowhere if it runs on the CPU itself.
    fn target(&self) -> Option<Target>;

    /// The outputs, and the wanted gradients, by name. All of its work has finished.
    fn call(&self, call: &Call) -> Attempt<NamedTensors>;

    /// A timing reaches it only through [`Verified`](crate::check::Verified).
    fn timed_calls(&self, timetable: &Timetable) -> Result<Box<dyn TimedCalls + '_>>;

    /// One that learns this from its first call says yes until then.
    fn has_backward(&self) -> bool {
        true
    }

    /// What its calls so far have shown, that a verdict should say.
    fn remarks(&self) -> Vec<String> {
        Vec::new()
    }

    /// The user's own kernels that have run, where that can be known.
    fn kernels_run(&self) -> Option<Vec<String>> {
        None
    }

    /// Why nothing more can run, if a fault has ended its device or its process.
    fn why_lost(&self) -> Option<String> {
        gpu::known_fault(self.device()).map(|fault| format!("the GPU cannot be used, since {fault}"))
    }

    /// Runs a few blocks of a problem that is too large to hold, and fails if an access is out of bounds. Returns
    /// whether anything ran.
    fn check_addresses(&self, _dimensions: &Dimensions) -> Attempt<bool> {
        Ok(false)
    }

    /// The device whose clock and ceilings apply.
    fn runs_on(&self) -> Device {
        self.target().map_or(Device::Cpu, Target::device)
    }
}

/// What an implementation can do, which decides the calls that it is put through.
#[derive(Debug, Clone, Copy, Default)]
pub struct Abilities {
    /// [`Route::Direct`] differs from [`Route::Autograd`].
    pub has_direct_calls: bool,
    /// It takes [`Route::Streams`].
    pub holds_streams: bool,
    /// It may answer misaligned or non-contiguous arguments with an exception.
    pub may_refuse_layouts: bool,
    /// Its accesses are checked against each tensor's allocation, so a margin would hide an overrun.
    pub checks_allocations: bool,
    /// It has a process and a clock of its own, and a crash ends only those.
    pub has_own_process: bool,
}

pub struct Call<'a> {
    /// On the implementation's device, in any layout.
    pub case: &'a Case,
    /// The whole allocation around each of the case's tensors, if it is guarded. Another process must mirror these.
    pub allocations: Option<&'a NamedTensors>,
    /// The inputs whose gradients are wanted.
    pub wanted: &'a [&'a str],
    pub route: Route<'a>,
}

impl<'a> Call<'a> {
    pub fn through_autograd(case: &'a Case, wanted: &'a [&'a str]) -> Self {
        Self { case, allocations: None, wanted, route: Route::Autograd }
    }
}

#[derive(Clone, Copy)]
pub enum Route<'a> {
    /// The two passes themselves, with results from this allocator, where the implementation has such calls.
    Direct(&'a dyn Allocator),
    Autograd,
    /// Through autograd, with a forward on other values before the backward, as when a model uses one layer twice.
    Interleaved,
    /// Through autograd, with streams held back.
    Streams(StreamTest),
}

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub enum StreamTest {
    /// Every stream but the current one is held, so work that is left on one is not done.
    OthersHeld,
    /// The inputs are still on their way on the current stream, so work that does not wait for it reads others.
    LateInputs,
    /// The same, with a current stream that is not the default one.
    SideStream,
}

/// What a timed run includes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    /// As the tutorial does: a loss, and libtorch's engine.
    Autograd,
    /// The forward and backward calls themselves.
    Direct,
    /// Forward alone with gradients off, since one of the implementations has no backward.
    NoGrad,
    /// The same, in eval mode and with fixed weights.
    Inference,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Autograd => "autograd",
            Self::Direct => "direct",
            Self::NoGrad => "no-grad",
            Self::Inference => "inference",
        }
    }

    pub fn has_backward(self) -> bool {
        matches!(self, Self::Autograd | Self::Direct)
    }
}

/// What timed calls are made on.
pub struct Timetable<'a> {
    pub case: &'a Case,
    /// Values for the inputs that change from run to run, in the same memory. The first are the case's own.
    pub sets: Vec<NamedTensors>,
    /// Those that [`Feed::Scaled`] scales.
    pub scaled: Vec<&'a str>,
    pub mode: Mode,
}

/// What one timed run gets. It is put in place before the clock starts.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub enum Feed {
    /// The first set, times this.
    Scaled(f64),
    /// The results are kept. With `rewarms`, another process follows a short run with an untimed one.
    Known { set: usize, rewarms: bool },
}

/// A forward and a backward phase, over and over. The other methods are those of a [`Workload`](crate::timing::Workload).
pub trait TimedCalls {
    /// One run. Another process makes all that were announced, and takes a feed for each. Returns the results of
    /// known sets, each with its set. Those that repeat earlier ones bit for bit may be left out.
    fn run(&mut self, feeds: &mut dyn FnMut() -> Feed, watch: &mut Stopwatch) -> Result<Vec<(usize, NamedTensors)>>;

    fn announce(&mut self, _runs: usize) {}

    fn process(&self) -> Option<u32> {
        None
    }

    fn suspend(&mut self) {}
}
