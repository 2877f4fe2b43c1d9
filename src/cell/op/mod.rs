//! The LLTM as a client of the harness: its description, hard cases and tolerances.

mod case;
mod counts;
mod implementation;
mod low_precision;
mod suite;
mod tolerance;
mod tunable;
mod workload;

use std::{rc::Rc, sync::LazyLock};

pub use case::{Values, generate, incoming, inputs, leaves, memory_needed, read};
pub use counts::Counts;
pub use suite::{HUGE_SHAPES, Recipe, sequence_suite, suite};
pub use tunable::{Kernels, Tunable};

use super::{Dtype, PerInput, Shape};
use crate::{
    Result,
    op::{Adapter, Case, Cost, Costs, Dimensions, Input, Op, Output, Role, Signature, Solution},
};

pub const INPUT_NAMES: [&str; 5] = {
    let PerInput { input, weights, bias, old_h, old_cell } = PerInput::NAMES;
    [input, weights, bias, old_h, old_cell]
};
pub const OUTPUT_NAMES: [&str; 2] = ["new_h", "new_cell"];
pub const INCOMING_NAMES: [&str; 2] = ["grad_h", "grad_cell"];
const DIMENSION_NAMES: [&str; 3] = ["batch", "features", "state"];

static SIGNATURE: LazyLock<Signature> = LazyLock::new(|| {
    let input = |name: &str| Input {
        name: name.into(),
        role: if matches!(name, "weights" | "bias") { Role::Parameter } else { Role::Argument },
        is_differentiable: true,
    };
    let output = |(name, incoming): (&str, &str)| Output { name: name.into(), incoming: Some(incoming.into()) };
    Signature {
        inputs: INPUT_NAMES.map(input).into(),
        outputs: OUTPUT_NAMES.into_iter().zip(INCOMING_NAMES).map(output).collect(),
    }
});

pub struct LltmOp;

impl LltmOp {
    pub fn shared() -> Rc<dyn Op> {
        Rc::new(Self)
    }
}

impl Op for LltmOp {
    fn name(&self) -> String {
        "cell".into()
    }

    fn signature(&self) -> &Signature {
        &SIGNATURE
    }

    fn solve(&self, case: &Case) -> Result<Solution> {
        tolerance::solve(case).map(Solution::Answers)
    }

    fn other_values(&self, case: &Case) -> Result<Case> {
        // A long recurrence with large weights may be stable for the given values, and chaotic for others.
        let shape = Shape::from(&case.dimensions);
        let weights = &case.inputs["weights"];
        let gain =
            weights.f_to_kind(tch::Kind::Double)?.f_square()?.f_mean(None)?.f_double_value(&[])? * shape.state as f64;
        let damping = if shape.step_count() > tolerance::MOST_SAFE_STEPS { gain.sqrt().recip().min(1.0) } else { 1.0 };
        case.map(|name, tensor| Ok(tensor.f_mul_scalar(if name == "weights" { -0.75 * damping } else { -0.75 })?))
    }

    fn opening(&self, case: &Case) -> Result<Option<(String, Case)>> {
        let shape = Shape::from(&case.dimensions);
        let is_coarse = low_precision::Rounding::of(case).is_some();
        let steps = if is_coarse { low_precision::MOST_TAME_STEPS } else { tolerance::MOST_TAME_STEPS };
        let opening = || Ok((format!("the first {steps} steps"), case::cropped(case, shape.over(Some(steps)))?));
        (shape.step_count() > steps).then(opening).transpose()
    }

    fn clearer_values(&self, case: &Case) -> Result<Vec<(String, Case)>> {
        let shape = Shape::from(&case.dimensions);
        // A long sequence has its opening for this.
        let shape = shape.over(shape.steps.map(|steps| steps.min(low_precision::MOST_TAME_STEPS)));
        let dtype = Dtype::of(case.kind()).unwrap_or(Dtype::F32);
        let usual = |seed| Ok((format!("usual values at {shape}"), generate(shape, dtype, Values::Normal, seed)?));
        [0, 1].into_iter().map(usual).collect()
    }

    fn python_adapter(&self) -> Option<Adapter> {
        Some(Adapter { source: include_str!("../../../python/lltm/_adapter.py"), usual_name: "LLTM" })
    }

    fn smaller(&self, dimensions: &Dimensions) -> Vec<Dimensions> {
        let shape = Shape::from(dimensions);
        let cuts: [fn(usize) -> usize; 3] =
            [|size| size.min(1), |size| size.div_ceil(2), |size| size - usize::from(size > 1)];
        let along_each_axis = |cut: fn(usize) -> usize| {
            [
                shape.over(shape.steps.map(cut).filter(|&steps| steps > 1)),
                Shape { batch: cut(shape.batch), ..shape },
                Shape { features: cut(shape.features), ..shape },
                Shape { state: cut(shape.state), ..shape },
            ]
        };
        cuts.into_iter().flat_map(along_each_axis).filter(|&smaller| smaller != shape).map(Dimensions::from).collect()
    }

    fn crop(&self, case: &Case, dimensions: &Dimensions) -> Result<Case> {
        case::cropped(case, dimensions.into())
    }

    /// Gate maths is not counted.
    fn costs(&self, case: &Case) -> Option<Costs> {
        let shape = Shape::from(&case.dimensions);
        let [rows, batch, features, state] =
            [shape.rows(), shape.batch, shape.features, shape.state].map(|size| size as f64);
        let weights = 3.0 * state * (state + features);
        let inputs = weights + 3.0 * state + rows * features + 2.0 * batch * state;
        let outputs_and_saved = (rows + batch) * state + 4.0 * rows * state;
        let bytes = case.kind().elt_size_in_bytes() as f64;
        Some(Costs {
            forward: Cost { flops: 2.0 * rows * weights, bytes: bytes * (inputs + outputs_and_saved) },
            backward: Cost { flops: 4.0 * rows * weights, bytes: bytes * (2.0 * inputs + outputs_and_saved) },
        })
    }
}

impl From<Shape> for Dimensions {
    fn from(Shape { batch, features, state, steps }: Shape) -> Self {
        Self { sizes: DIMENSION_NAMES.map(String::from).into_iter().zip([batch, features, state]).collect(), steps }
    }
}

impl From<&Dimensions> for Shape {
    fn from(dimensions: &Dimensions) -> Self {
        let [batch, features, state] = DIMENSION_NAMES.map(|name| dimensions.get(name).unwrap_or(0));
        Self { batch, features, state, steps: dimensions.steps }
    }
}
