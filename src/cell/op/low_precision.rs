//! What 16-bit storage and TF32 add to the LLTM's tolerance. See `docs/methods/checking.md`.

use std::collections::HashMap;

use tch::{Kind, Tensor};

use super::{INPUT_NAMES, implementation::through_autograd};
use crate::{
    Error, Result,
    cell::{
        Dtype, PerInput, Shape,
        naive::{self, Arithmetic},
    },
    check::{
        tolerance::{Tolerance, errors, largest_of},
        values,
    },
    op::{Call, Case, NamedTensors, Precision},
    torch,
};

/// The recurrence amplifies rounding, so this many steps are also checked alone.
pub const MOST_TAME_STEPS: usize = 8;
/// How many times the largest simulated error a right implementation may have.
const MARGIN: f64 = 2.0;
/// The errors of a long sequence have a long tail.
const MARGIN_WHEN_LONG: f64 = 6.0;
/// For plain PyTorch's own error, which is known and not sampled.
const MARGIN_OF_PLAIN: f64 = 1.25;
/// The largest of a few errors is a matter of luck, so a case with a small tensor is simulated more often.
const RUNS_WHEN_SMALL: usize = 8;
const RUNS_WHEN_LONG: usize = 4;
const RUNS: usize = 2;
const SMALL_ELEMENTS: usize = 256;

#[derive(Clone, Copy)]
pub enum Rounding {
    /// Of the gates, of `new_h`, and of their gradients.
    Stored(Dtype),
    /// Of every operand of a product.
    Tf32,
}

pub struct Allowance {
    precision: Precision,
    /// For each element of each answer, the worst simulated error with its margin.
    errors: HashMap<String, Vec<f64>>,
}

impl Allowance {
    pub fn add_to(&self, answer: &str, tolerance: &mut Tolerance) {
        tolerance.allow_relative(self.precision.epsilon, largest_of(tolerance.truth()));
        tolerance.allow_absolute(self.precision.epsilon * self.precision.smallest_normal);
        tolerance.allow_errors(&self.errors[answer], f64::INFINITY);
    }
}

impl Rounding {
    pub fn of(case: &Case) -> Option<Self> {
        match Dtype::of(case.kind())? {
            Dtype::F32 if torch::tf32_is_chosen() => Some(Self::Tf32),
            dtype => dtype.is_16_bit().then_some(Self::Stored(dtype)),
        }
    }

    /// What this rounding does to the naive implementation.
    pub fn allowance(self, case: &Case, truth: &NamedTensors) -> Result<Allowance> {
        let shape = Shape::from(&case.dimensions);
        let is_long = shape.step_count() > MOST_TAME_STEPS;
        // libtorch has no TF32 dtype. bf16 has its range, and errors scale with epsilon; twice, as cards may truncate.
        let (simulated, precision, scale) = match self {
            Self::Stored(dtype) => (dtype, dtype.precision(), 1.0),
            Self::Tf32 => (Dtype::Bf16, Precision::TF32, 2.0 * Precision::TF32.epsilon / Precision::BF16.epsilon),
        };
        let is_small = truth.iter().any(|(_, answer)| (1..SMALL_ELEMENTS).contains(&answer.numel()));
        let (usual_runs, margin) = if is_long { (RUNS_WHEN_LONG, MARGIN_WHEN_LONG) } else { (RUNS, MARGIN) };
        let runs = if is_small { RUNS_WHEN_SMALL } else { usual_runs };

        let mut worst: HashMap<String, Vec<f64>> = HashMap::new();
        let mut allow = |found: NamedTensors, margin: f64| {
            for (name, answer) in truth.iter() {
                let errors = errors(&values(&found[name])?, &values(answer)?, margin);
                let worst = worst.entry(name.into()).or_insert_with(|| vec![0.0; errors.len()]);
                worst.iter_mut().zip(errors).for_each(|(worst, error)| *worst = worst.max(error));
            }
            Ok::<_, Error>(())
        };
        for run in 0..runs {
            allow(self.simulate(case, simulated, 0.5_f64.powf((run as f64 + 0.5) / runs as f64))?, margin * scale)?;
        }
        if matches!(self, Self::Stored(_)) && !is_long {
            allow(as_plain_pytorch(case)?, MARGIN_OF_PLAIN)?;
            // It follows a card's every rounding, so the one step that is allowed anyway is margin enough.
            allow(as_module_on_a_card(case)?, 1.0)?;
        }
        Ok(Allowance { precision, errors: worst })
    }

    /// Scaled by another `factor`, each value lies elsewhere between its neighbours in the narrow type.
    fn simulate(self, case: &Case, narrow: Dtype, factor: f64) -> Result<NamedTensors> {
        let round = |tensor: Tensor| {
            Ok(tensor.f_mul_scalar(factor)?.f_to_kind(narrow.kind())?.f_to_kind(Kind::Float)?.f_div_scalar(factor)?)
        };
        let is_operand = |name: &str| matches!(self, Self::Tf32) && ["input", "weights", "old_h"].contains(&name);
        let wide = case.map(|name, tensor| {
            let wide = tensor.f_to_kind(Kind::Float)?;
            if is_operand(name) { round(wide) } else { Ok(wide) }
        })?;
        answers_of(&wide, Arithmetic { store: &round, ..Arithmetic::LIBTORCH })
    }
}

/// PyTorch's CUDA kernels round the slopes `1 - y * y` and `(1 - y) * y` at each operation. Its CPU kernels round once.
const ON_A_CARD: Arithmetic = Arithmetic {
    sigmoid: &|x| {
        let y = x.f_detach()?.f_sigmoid()?;
        Ok(y.f_add(&zero_with_slope_one(x)?.f_mul(&y)?.f_mul(&y.f_rsub_scalar(1.0)?)?)?)
    },
    tanh: &|x| {
        let y = x.f_detach()?.f_tanh()?;
        Ok(y.f_add(&zero_with_slope_one(x)?.f_mul(&y.f_square()?.f_rsub_scalar(1.0)?)?)?)
    },
    ..Arithmetic::LIBTORCH
};

fn zero_with_slope_one(x: &Tensor) -> Result<Tensor> {
    Ok(x.f_sub(&x.f_detach()?)?)
}

/// With the gate maths in 16 bits too. The products stay in f32, since many CPUs have no fast 16-bit ones.
fn as_plain_pytorch(case: &Case) -> Result<NamedTensors> {
    let is_of_product = |name: &str| ["input", "weights", "bias"].contains(&name);
    let mixed = case
        .map(|name, tensor| Ok(tensor.f_to_kind(if is_of_product(name) { Kind::Float } else { tensor.kind() })?))?;
    answers_of(&mixed, Arithmetic { store: &|tensor| Ok(tensor.f_to_kind(case.kind())?), ..Arithmetic::LIBTORCH })
}

/// A module is called once for each step, so autograd also sums the steps' gradients in 16 bits.
fn as_module_on_a_card(case: &Case) -> Result<NamedTensors> {
    let arithmetic = Arithmetic { store: &|tensor| Ok(tensor.f_to_kind(case.kind())?), ..ON_A_CARD };
    let step = |inputs: PerInput<&Tensor>| {
        let [input, weights, bias] = [inputs.input, inputs.weights, inputs.bias].map(|one| one.f_to_kind(Kind::Float));
        naive::forward(PerInput { input: &input?, weights: &weights?, bias: &bias?, ..inputs }, Dtype::F32, arithmetic)
    };
    through_autograd(&Call::through_autograd(case, &INPUT_NAMES), |inputs| {
        if inputs.input.dim() == 2 {
            return step(inputs);
        }
        let mut outputs: Vec<Tensor> = Vec::new();
        let mut cell = inputs.old_cell.shallow_clone();
        for input in inputs.input.f_unbind(0)? {
            let old_h = outputs.last().unwrap_or(inputs.old_h);
            let (new_h, new_cell) = step(PerInput { input: &input, old_h, old_cell: &cell, ..inputs })?;
            outputs.push(new_h);
            cell = new_cell;
        }
        Ok((Tensor::f_stack(&outputs, 0)?, cell))
    })
}

fn answers_of(case: &Case, arithmetic: Arithmetic) -> Result<NamedTensors> {
    through_autograd(&Call::through_autograd(case, &INPUT_NAMES), |inputs| {
        naive::forward(inputs, Dtype::F32, arithmetic)
    })
}
