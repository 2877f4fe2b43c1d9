//! Tolerances for an op that nobody has analysed, from how its reference behaves. See `docs/methods/checking.md`.

use tch::{Kind, Tensor};

use super::{largest_finite, values};
use crate::{
    Result,
    op::{Attempt, Case, Expected, NamedTensors, Part, Precision, Random, Role, Signature, Solution, gradient_name},
    torch::tf32_is_chosen,
};

/// Inputs are moved by this many epsilons, which is more than a right implementation's rounding moves them.
const NUDGE: f64 = 32.0;
/// How many times the reference's own error another order of summation may have.
const OWN_MARGIN: f64 = 8.0;
/// In 16 bits that error comes from storing values, which varies little between implementations.
const OWN_MARGIN_IN_16_BITS: f64 = 2.0;
/// Arguments beyond this can saturate the op, so that its answers are far smaller than the terms that cancel in them.
const LARGE: f64 = 16.0;

/// `reference` gives every output, updated buffer and gradient of a case, in that case's dtype.
pub fn solve_by_perturbation(
    signature: &Signature,
    case: &Case,
    reference: impl Fn(&Case) -> Attempt<NamedTensors>,
) -> Attempt<Solution> {
    let precision = Precision::of(case.kind()).unwrap_or(Precision::F32);
    let (in_f64, step) = (case.to_kind(Kind::Double)?, NUDGE * precision.of_sums().epsilon);
    let (own, exact) = (reference(case)?, reference(&in_f64)?);
    let (above, below) = (reference(&nudged(&in_f64, step)?)?, reference(&nudged(&in_f64, -step)?)?);
    let unsaturated = shrunk(signature, &in_f64)?.and_then(|case| reference(&case).ok());
    let longest_axis = case.inputs.iter().flat_map(|(_, tensor)| tensor.size()).max().unwrap_or(1) as f64;
    let most_elements = case.inputs.iter().map(|(_, tensor)| tensor.numel()).max().unwrap_or(1) as f64;
    // Both operands may be truncated.
    let of_products = if precision == Precision::F32 && tf32_is_chosen() { 2.0 * Precision::TF32.epsilon } else { 0.0 };

    let mut answers = Vec::new();
    for (name, truth) in exact.iter() {
        let alike =
            |answers: &'_ NamedTensors| answers.get(name).filter(|found| found.size() == truth.size()).map(values);
        let (Some(own_values), Some(above), Some(below)) = (alike(&own), alike(&above), alike(&below)) else {
            return Ok(Solution::NotJudged(format!("the shape of the reference's `{name}` depends on rounding")));
        };
        let is_untouched = |buffer: &Tensor| buffer.f_equal(truth).unwrap_or(false);
        if signature.role(name) == Some(Role::Buffer) && is_untouched(&in_f64.inputs[name]) {
            continue;
        }
        let response = Response::of(&values(truth)?, &own_values?, &above?, &below?);
        if response.overflows {
            return Ok(Solution::NotJudged(format!("the reference's own `{name}` is not finite")));
        }
        let kind = own[name].kind();
        let usual_size = unsaturated.as_ref().and_then(alike).transpose()?.map_or(0.0, largest_finite);
        let terms = longest_axis.max(most_elements / truth.numel().max(1) as f64);
        let tolerance = Precision::of(kind).map_or(0.0, |stored| {
            let (sums, size) = (precision.of_sums().epsilon, response.largest.max(response.smooth / step));
            let margin = if precision == precision.of_sums() { OWN_MARGIN } else { OWN_MARGIN_IN_16_BITS };
            sums * ((16.0 + 4.0 * terms.sqrt()) * size + 8.0 * usual_size)
                + stored.epsilon * (response.largest + stored.smallest_normal)
                + margin * response.own_error
                + of_products * size
                + precision.of_sums().smallest_normal
        });
        let gradient_of = signature.inputs.iter().find(|input| gradient_name(&input.name) == name);
        answers.push(Expected {
            name: name.into(),
            part: gradient_of.map_or(Part::Forward, |input| Part::Gradient(input.name.clone())),
            is_vacuous: response.largest_beyond_slack <= tolerance,
            values: truth.shallow_clone(),
            kind,
            tolerance,
            slack: Some(Tensor::f_from_slice(&response.slack)?),
        });
    }
    allow_for_cancellation(&mut answers, case, precision)?;
    Ok(Solution::Answers(answers))
}

/// An answer that is nearly zero may be what is left of terms of any size. It is held only to the size of the others.
fn allow_for_cancellation(answers: &mut [Expected], case: &Case, precision: Precision) -> Result<()> {
    let tensors = answers.iter().map(|answer| &answer.values).chain(case.tensors().map(|(_, tensor)| tensor));
    let sizes = tensors.filter(|tensor| tensor.is_floating_point()).map(|tensor| values(tensor).map(largest_finite));
    let size = largest_finite(sizes.collect::<Result<Vec<_>>>()?);
    for answer in answers.iter_mut().filter(|answer| answer.is_vacuous && answer.values.is_floating_point()) {
        answer.tolerance = answer.tolerance.max(precision.epsilon.sqrt() * size);
    }
    Ok(())
}

/// Each input value times `1 ± step`, with the same signs each time.
fn nudged(case: &Case, step: f64) -> Result<Case> {
    let mut random = Random::new(0);
    case.map(|_, tensor| {
        if !tensor.is_floating_point() || tensor.numel() == 0 {
            return Ok(tensor.shallow_clone());
        }
        let moved = tensor.f_addcmul(tensor, &random.signs_like(tensor)?.f_mul_scalar(step)?)?;
        // Whole numbers may be labels or masks, and a probability must not pass 1.
        let is_fixed = tensor
            .f_eq_tensor(&tensor.f_round()?)?
            .f_logical_or(&tensor.f_le(1.0)?.f_logical_and(&moved.f_gt(1.0)?)?)?;
        Ok(tensor.f_where_self(&is_fixed, &moved)?)
    })
}

/// The case with its large arguments scaled to ±1, if it has any.
fn shrunk(signature: &Signature, case: &Case) -> Result<Option<Case>> {
    let mut has_large = false;
    let smaller = case.map(|name, tensor| {
        let is_float_argument = signature.role(name) == Some(Role::Argument) && tensor.is_floating_point();
        let largest = if is_float_argument { largest_finite(values(tensor)?) } else { 0.0 };
        has_large |= largest > LARGE;
        Ok(if largest > LARGE { tensor.f_div_scalar(largest)? } else { tensor.shallow_clone() })
    })?;
    Ok(has_large.then_some(smaller))
}

/// How one answer of the reference moves.
#[derive(Default)]
struct Response {
    largest: f64,
    largest_beyond_slack: f64,
    /// The largest change that both nudges make. It measures how much the op amplifies rounding.
    smooth: f64,
    /// For each element, twice the step that one nudge crosses and the other does not.
    slack: Vec<f64>,
    /// Of the reference in the case's own dtype, beyond the slack.
    own_error: f64,
    /// The reference gives a NaN, or overflows in the case's own dtype alone.
    overflows: bool,
}

impl Response {
    fn of(exact: &[f64], own: &[f64], above: &[f64], below: &[f64]) -> Self {
        let mut response = Self::default();
        for (((&exact, &own), &above), &below) in exact.iter().zip(own).zip(above).zip(below) {
            let finite = |value: f64| if value.is_finite() { value.abs() } else { 0.0 };
            let (up, down) = (above - exact, below - exact);
            let slack = 2.0 * finite(up + down);
            response.overflows |= exact.is_nan() || (!own.is_finite() && own != exact);
            response.largest = response.largest.max(finite(exact));
            response.largest_beyond_slack = response.largest_beyond_slack.max(finite(exact) - slack);
            response.smooth = response.smooth.max(finite(up).min(finite(down)));
            response.own_error = response.own_error.max(finite(own - exact) - slack);
            response.slack.push(slack);
        }
        response
    }
}
