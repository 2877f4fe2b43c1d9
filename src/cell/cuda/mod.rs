//! `cuda`: kernel files, their launches, and the choice between launch plans.

mod declarations;
mod expression;
mod geometry;
mod launcher;
mod resources;
pub(crate) mod source;
pub(crate) mod subset;

pub use expression::Expression;
pub use geometry::Launch;
use launcher::Launcher;
pub use resources::{KernelResources, Multiprocessor, resources};
pub use source::Source;

use super::{
    Backward, Call, Forward, Fused, Gradients, Inputs, Parameter, Settings, Shape,
    stepwise::{self, Step, WithLibrary},
};
use crate::{Result, gpu::Target};

/// The architectures in the embedded fatbin, separated by spaces; none if the build had no nvcc.
pub const ARCHITECTURES: &str = env!("LLTM_ARCHITECTURES");

/// Multiply-adds in a step, up to which it is bound by latency and one launch beats cuBLAS's three.
/// An estimate from the bytes that the fused kernels read; `tune cuda` measures it on a real card.
const MOST_FUSED_PRODUCTS: usize = 1 << 24;
/// A thread of the fused backward sums over the whole batch alone.
const MOST_FUSED_BATCH: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Plan {
    Auto,
    Fused,
    Library,
}

const PLANS: [(&str, Plan); 3] = [("auto", Plan::Auto), ("fused", Plan::Fused), ("library", Plan::Library)];
const PLAN_NAMES: [&str; 2] = ["FORWARD_PLAN", "BACKWARD_PLAN"];

/// What can be set. The user's kernels have no other plan: they are what runs.
pub fn parameters(source: &Source) -> Vec<Parameter> {
    let plans = PLAN_NAMES.map(|name| Parameter::new(name, PLANS.map(|plan| plan.0)));
    plans.into_iter().filter(|_| source.path().is_none()).chain(source.parameters()).collect()
}

pub(super) struct Kernels {
    fused: Launcher,
    /// For the built-in kernels only.
    pointwise: Option<Launcher>,
    plans: [Plan; 2],
}

impl Kernels {
    pub fn load(target: Target, source: &Source, settings: &Settings) -> Result<Self> {
        settings.require_known(&parameters(source))?;
        let [forward, backward] = PLAN_NAMES.map(|name| settings.choice(name, &PLANS));
        let plans = [forward?, backward?];
        let fused = Launcher::load(target, &source.with(settings)?)?;
        let pointwise = source.path().is_none().then(|| Launcher::load(target, &Source::pointwise().with(settings)?));
        Ok(Self { fused, pointwise: pointwise.transpose()?, plans })
    }

    fn with_plan<R>(&self, plan: Plan, shape: Shape, run: impl FnOnce(&dyn Step) -> R) -> R {
        // A sequence is bound by its launches, and the fused plan has half as many.
        let is_large = shape.step_count() == 1
            && (shape.batch > MOST_FUSED_BATCH || shape.batch * 3 * shape.state * shape.depth() > MOST_FUSED_PRODUCTS);
        match &self.pointwise {
            Some(pointwise) if plan == Plan::Library || (plan == Plan::Auto && is_large) => {
                run(&WithLibrary(pointwise))
            }
            _ => run(&self.fused),
        }
    }
}

impl Fused for Kernels {
    fn forward(&self, call: &Call, inputs: Inputs, save: bool) -> Result<Forward> {
        self.with_plan(self.plans[0], call.problem.shape, |step| stepwise::forward(step, call, inputs, save))
    }

    fn backward(&self, call: &Call, pass: Backward) -> Result<Gradients> {
        self.with_plan(self.plans[1], call.problem.shape, |step| stepwise::backward(step, call, pass))
    }
}
