//! `cuda`: kernel files, their launches, and the choice between launch plans.

mod declarations;
mod expression;
mod geometry;
mod image;
mod launcher;
mod resources;
mod source;
mod sparse;

pub use expression::Expression;
pub use geometry::Launch;
use launcher::Launcher;
pub use resources::{KernelResources, Multiprocessor, USUAL_THREADS, resources};
pub use source::Source;
use tch::Tensor;

use super::{
    Backward, Call, Forward, Fused, Parameter, PerInput, Settings, Shape,
    stepwise::{self, Step, WithLibrary},
};
use crate::{
    Result,
    gpu::{self, Target},
};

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
    forward_plan: Plan,
    backward_plan: Plan,
}

impl Kernels {
    pub fn load(target: Target, source: &Source, settings: &Settings) -> Result<Self> {
        settings.require_known(&parameters(source))?;
        let [forward, backward] = PLAN_NAMES.map(|name| settings.choice(name, &PLANS));
        let (forward_plan, backward_plan) = (forward?, backward?);
        let fused = Launcher::load(target, &source.with(settings)?)?;
        let pointwise = source.path().is_none().then(|| Launcher::load_pointwise(target, settings));
        Ok(Self { fused, pointwise: pointwise.transpose()?, forward_plan, backward_plan })
    }

    pub fn is_substitute(&self) -> bool {
        self.fused.is_substitute
    }

    fn with_plan<R>(&self, plan: Plan, shape: Shape, run: impl FnOnce(&dyn Step) -> R) -> R {
        gpu::announce_work(shape.products());
        match &self.pointwise {
            Some(pointwise) if plan == Plan::Library || (plan == Plan::Auto && has_large_steps(shape)) => {
                run(&WithLibrary(pointwise))
            }
            _ => run(&self.fused),
        }
    }
}

/// Whether the library plan is the faster one.
fn has_large_steps(shape: Shape) -> bool {
    // A sequence projects its input beforehand and sums the weights' gradient afterwards, so its steps do neither.
    let (depth, sums_batch) = if shape.steps.is_some() { (shape.state, false) } else { (shape.depth(), true) };
    (sums_batch && shape.batch > MOST_FUSED_BATCH) || shape.batch * 3 * shape.state * depth > MOST_FUSED_PRODUCTS
}

impl Fused for Kernels {
    fn forward(&self, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
        self.with_plan(self.forward_plan, call.problem.shape, |step| stepwise::forward(step, call, inputs, save))
    }

    fn backward(&self, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
        self.with_plan(self.backward_plan, call.problem.shape, |step| stepwise::backward(step, call, pass))
    }

    fn check_addresses(&self, shape: Shape) -> Result<bool> {
        let mut launchers = [&self.fused].into_iter().chain(&self.pointwise);
        launchers.try_fold(false, |has_run, launcher| Ok(launcher.check_addresses(shape)? | has_run))
    }
}

#[cfg(test)]
mod tests {
    use super::{Shape, has_large_steps};

    #[test]
    fn the_plan_of_a_sequence_follows_the_size_of_one_step() {
        let [single, sequence] = [None, Some(128)].map(|steps| {
            let shapes = [(16, 32, 128), (256, 1024, 1024), (16, 1 << 16, 128), (300, 2, 2)];
            shapes.map(|(batch, features, state)| has_large_steps(Shape::new(batch, features, state).over(steps)))
        });
        assert_eq!(single, [false, true, true, true]);
        assert_eq!(sequence, [false, true, false, false]);
    }
}
