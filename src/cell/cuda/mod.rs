//! `cuda`: kernel files, their launches, and the choice between launch plans.

mod addresses;
mod declarations;
mod file;
mod geometry;
mod huge;
mod image;
mod ladder;
mod launcher;
mod plan;
mod resources;
mod source;

#[allow(dead_code, unsafe_code, clippy::undocumented_unsafe_blocks, reason = "bindgen writes it")]
mod contract {
    include!(concat!(env!("OUT_DIR"), "/contract.rs"));
}

use file::KernelFile;
pub use geometry::{Direction, Launch, Scope};
pub use ladder::{Rung, built_in_text};
use launcher::StepLauncher;
pub use resources::{KernelResources, Multiprocessor, USUAL_THREADS, resources};
pub use source::Source;
use tch::Tensor;

use super::{
    Backward, Call, Dtype, Forward, Fused, Parameter, PerInput, Problem, Settings, Shape,
    stepwise::{self, Step, StepBackward, StepForward, WithLibrary},
};
use crate::{
    Error, Result,
    gpu::{self, Target},
};

/// The architectures in the embedded fatbin, separated by spaces; none if the build had no nvcc.
pub const ARCHITECTURES: &str = env!("LLTM_ARCHITECTURES");

#[derive(Debug, Clone, Copy, PartialEq)]
enum Plan {
    /// A sequence in one launch where that fits, and otherwise one of the others.
    Auto,
    /// By steps, with our own products.
    Fused,
    /// By steps, with cuBLAS's.
    Library,
}

const PLANS: [(&str, Plan); 3] = [("auto", Plan::Auto), ("fused", Plan::Fused), ("library", Plan::Library)];
const PLAN_NAMES: [&str; 2] = ["FORWARD_PLAN", "BACKWARD_PLAN"];

/// What can be set. The user's kernels have no other plan: they are what runs.
pub fn parameters(source: &Source) -> Vec<Parameter> {
    let plans = PLAN_NAMES.map(|name| Parameter::new(name, PLANS.map(|plan| plan.0)));
    if source.path().is_some() {
        source.parameters()
    } else {
        [plans.into(), source.parameters(), library_parameters()].concat()
    }
}

/// Those of the built-in kernels that only the library plan has.
pub fn library_parameters() -> Vec<Parameter> {
    Rung::Gates.source().parameters()
}

pub(super) struct Kernels {
    name: String,
    is_built_in: bool,
    files: Vec<KernelFile>,
    /// For each file, those in which it can do a step forward.
    dtypes: Vec<Vec<Dtype>>,
    has_backward: bool,
    forward_plan: Plan,
    backward_plan: Plan,
}

impl Kernels {
    pub fn load(target: Target, source: &Source, settings: &Settings) -> Result<Self> {
        settings.require_known(&parameters(source))?;
        let [forward, backward] = PLAN_NAMES.map(|name| settings.choice(name, &PLANS));
        let forward_plan = forward?;
        let backward_plan = backward?;
        let sources = source.files(settings)?;
        Ok(Self {
            name: source.name(),
            is_built_in: source.path().is_none(),
            files: sources.iter().map(|source| KernelFile::load(target, source)).collect::<Result<_>>()?,
            dtypes: sources.iter().map(|source| source.declarations.dtypes(Direction::Forward)).collect(),
            has_backward: source.launches().iter().any(|launch| launch.direction == Direction::Backward),
            forward_plan,
            backward_plan,
        })
    }

    /// Changes with anything that went into compiling a user's file.
    pub fn fingerprint(&self) -> Option<&str> {
        self.files[0].fingerprint.as_deref().filter(|_| !self.is_built_in)
    }

    fn first_with(&self, role: (Scope, Direction), shape: Shape, dtype: Dtype) -> Result<Option<&KernelFile>> {
        for file in &self.files {
            if !file.launches(role, shape, dtype, PerInput::all(true))?.kernels.is_empty() {
                return Ok(Some(file));
            }
        }
        Ok(None)
    }

    fn choose(&self, plan: Plan, direction: Direction, call: &Call) -> Result<Choice<'_>> {
        let Problem { shape, dtype, .. } = call.problem;
        gpu::announce_work(shape.products());
        let is_large = plan == Plan::Auto
            && self.is_built_in
            && plan::is_library_faster(shape, dtype, direction, self.files[0].limits);
        let scopes = if plan == Plan::Library || is_large { &[Scope::Gates][..] } else { &[Scope::Step, Scope::Gates] };
        let step = if shape.steps.is_some() { shape.of_recurrence() } else { shape };
        for &scope in scopes {
            let Some(file) = self.first_with((scope, direction), step, dtype)? else { continue };
            let is_whole = shape.steps.is_some() && plan == Plan::Auto && (self.is_built_in || call.packing.is_none());
            let whole = if is_whole { self.first_with((Scope::Sequence, direction), shape, dtype)? } else { None };
            return Ok(Choice { whole, steps: StepLauncher { file, scope } });
        }
        let names: Vec<String> = self.dtypes().iter().map(Dtype::to_string).collect();
        let remedy = if self.dtypes().contains(&dtype) {
            String::new()
        } else {
            format!("; --dtype may be {}", names.join(" or "))
        };
        let pass = format!("{direction:?}").to_lowercase();
        Err(Error::Invalid(format!("{} has no {pass} launch for a step of {step} {dtype}{remedy}", self.name)))
    }
}

/// What runs one pass.
struct Choice<'a> {
    /// It is tried first, for a sequence.
    whole: Option<&'a KernelFile>,
    steps: StepLauncher<'a>,
}

impl Step for Choice<'_> {
    fn joins(&self) -> bool {
        self.steps.joins()
    }

    fn reads_weights_by_stride(&self) -> bool {
        self.steps.scope == Scope::Gates
    }

    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        match self.steps.scope {
            Scope::Gates => WithLibrary(&self.steps).forward(call, step),
            _ => self.steps.forward(call, step),
        }
    }

    fn backward(&self, call: &Call, step: StepBackward) -> Result<()> {
        match self.steps.scope {
            Scope::Gates => WithLibrary(&self.steps).backward(call, step),
            _ => self.steps.backward(call, step),
        }
    }

    fn forward_sequence(&self, call: &Call, whole: StepForward) -> Result<bool> {
        self.whole.map_or(Ok(false), |file| file.forward_sequence(call, whole))
    }

    fn backward_sequence(&self, call: &Call, whole: StepBackward) -> Result<bool> {
        self.whole.map_or(Ok(false), |file| file.backward_sequence(call, whole))
    }
}

impl Fused for Kernels {
    fn forward(&self, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
        stepwise::forward(&self.choose(self.forward_plan, Direction::Forward, call)?, call, inputs, save)
    }

    fn backward(&self, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
        stepwise::backward(&self.choose(self.backward_plan, Direction::Backward, call)?, call, pass)
    }

    fn has_backward(&self) -> bool {
        self.has_backward
    }

    fn dtypes(&self) -> Vec<Dtype> {
        Dtype::ALL.into_iter().filter(|dtype| self.dtypes.concat().contains(dtype)).collect()
    }

    /// Each file's kernels for a step, in its first dtype.
    fn check_addresses(&self, shape: Shape) -> Result<bool> {
        let mut has_run = false;
        for (file, dtypes) in self.files.iter().zip(&self.dtypes) {
            for (scope, &dtype) in [Scope::Step, Scope::Gates].into_iter().zip(dtypes.first().into_iter().cycle()) {
                has_run |= file.check_addresses(shape, dtype, scope)?;
            }
        }
        Ok(has_run)
    }
}
