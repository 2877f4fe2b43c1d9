//! The thing under test.

use tch::Device;

use super::{Allocator, Attempt, Case, Dimensions, Identity, NamedTensors};
use crate::{
    Result,
    gpu::{self, Target},
    timing::Workload,
};

pub trait Implementation {
    fn identity(&self) -> &Identity;

    /// Where the tensors of a call must be. That is the CPU for the emulator, and for code in another process.
    fn device(&self) -> Device;

    /// Where its work is queued; nowhere if it runs on the CPU itself.
    fn target(&self) -> Option<Target>;

    /// The outputs, and the wanted gradients, by name. All of its work has finished.
    fn call(&self, call: &Call) -> Attempt<NamedTensors>;

    /// A forward and a backward phase. A timing reaches it through [`Verified`](crate::check::Verified).
    fn workload(&self, case: &Case, mode: Mode) -> Result<Box<dyn Workload + '_>>;

    fn has_backward(&self) -> bool {
        true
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
    /// Through autograd, while every stream but the current one is held back.
    OneStream,
}

/// What a timed backward includes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    /// As the tutorial does: a loss, and libtorch's engine.
    Autograd,
    /// The forward and backward calls themselves.
    Direct,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Autograd => "autograd",
            Self::Direct => "direct",
        }
    }
}
