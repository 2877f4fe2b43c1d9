//! What a search needs to know of the thing that it tunes.

use tch::Device;

use super::{Key, Outcome, Pass, Resources};
use crate::{
    Result,
    check::Trial,
    gpu::{
        self, Target,
        virtual_gpu::{Card, Profile},
    },
    op::{Case, Implementation, Mode, Parameter, Settings, Value},
    report::ClockKind,
    timing::{Clock, WallClock, clock_of},
};

/// A candidate that is ready to run, or the outcome that it has without running.
pub type Prepared = Result<Option<Resources>, Outcome>;

/// What a [`Key`] calls a target. `estimated` is the card that times are estimated for.
pub fn device_name(target: Target, estimated: Option<Card>) -> String {
    let Target::Emulator { checked, card, .. } = target else { return gpu::device_name(target.device()) };
    let kind = if checked { "checked" } else { "unchecked" };
    match estimated {
        Some(card) => format!("the {kind} emulator, with estimates for {}", card.name),
        None => format!("the {kind} emulator, with resources for sm_{}", card.architecture),
    }
}

/// An implementation with parameters, at one size and dtype.
pub trait Subject: Sync {
    type Candidate: Implementation;

    /// Where candidates run; nowhere if on the CPU itself.
    fn target(&self) -> Option<Target>;

    /// As messages name it.
    fn size(&self) -> String;

    /// The sizes that a condition may name.
    fn variables(&self) -> Vec<(String, i64)>;

    /// Seconds that a call may take beside the time limit.
    fn allowance(&self) -> f64;

    fn clock_kind(&self) -> ClockKind;

    fn key(&self) -> Result<Key>;

    fn source_hash(&self) -> String;

    /// Whether its key depends on the user's files.
    fn may_be_edited(&self) -> bool;

    /// Whether all that its speed depends on is in its key, so that a final in the log still holds.
    fn has_complete_key(&self) -> bool {
        true
    }

    /// Each with its default first.
    fn settable(&self) -> Vec<Parameter>;

    /// What is searched unless the user says otherwise.
    fn tunable(&self) -> Vec<Parameter> {
        Vec::new()
    }

    /// What must be set for the searched parameters to have an effect.
    fn implied_by(&self, _searched: &[Parameter]) -> Vec<Parameter> {
        Vec::new()
    }

    /// Removes what has no effect, so that one candidate is not measured under many names.
    fn remove_idle(&self, _settings: &mut Settings) {}

    fn validate(&self, name: &str, value: &Value) -> Result<()>;

    /// Drops a candidate that cannot launch, and compiles any other into the cache. It runs none of its code.
    fn prepare(&self, settings: &Settings, pass: Pass, architecture: Option<u32>) -> Result<Prepared>;

    /// What every candidate must pass before it is timed. Libraries that load on first use have loaded.
    fn trial(&self, seed: u64) -> Result<Trial>;

    fn build(&self, settings: &Settings, trial: &Trial) -> Result<Self::Candidate>;

    /// What a winner must also pass, if it is to be used at other sizes too.
    fn check_beyond_its_trial(&self, _settings: &Settings) -> Result<()> {
        Ok(())
    }

    /// The emulator's counts.
    fn count(&self, candidate: &Self::Candidate, case: &Case, pass: Pass) -> Result<Profile>;

    fn mode(&self) -> Mode {
        Mode::Direct
    }

    fn device(&self) -> Device {
        self.target().map_or(Device::Cpu, Target::device)
    }

    /// Whether candidates are only checked.
    fn is_on_emulator(&self) -> bool {
        matches!(self.target(), Some(Target::Emulator { .. }))
    }

    /// Whether its times say nothing about a GPU, and so must not be ranked, shown or stored.
    fn is_emulated(&self) -> bool {
        self.is_on_emulator() || gpu::is_emulated(self.device())
    }

    fn clock(&self, kind: ClockKind) -> Result<Box<dyn Clock>> {
        match self.target() {
            Some(target) => clock_of(kind, target),
            None => Ok(Box::new(WallClock::new(Device::Cpu))),
        }
    }
}
