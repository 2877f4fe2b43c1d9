//! The evidence for the tolerance of an op that nobody has analysed, from how its reference behaves.

use tch::{Kind, Tensor};

use super::{
    largest_finite,
    tolerance::{Tolerance, errors, largest_of, magnitude, quantile},
    values,
};
use crate::{
    Result,
    op::{Attempt, Case, Coverage, Expected, NamedTensors, Part, Precision, Role, Signature, Solution, gradient_name},
    torch::tf32_is_chosen,
};

/// Inputs are moved by this many epsilons, which is more than a right implementation's rounding moves them.
const NUDGE: f64 = 32.0;
/// Each draw moves the inputs both ways.
const DRAWS: u64 = 2;
/// How many times the reference's own error another order of summation may have.
const OWN_MARGIN: f64 = 8.0;
/// In 16 bits that error comes from storing values, which varies little between implementations.
const OWN_MARGIN_IN_16_BITS: f64 = 2.0;
/// A CPU kernel that errs by this many times what storing explains has summed in 16 bits, which a card does not.
const MOST_BEYOND_STORING: f64 = 1.5;
/// Arguments beyond this can saturate the op, so that its answers are far smaller than the terms that cancel in them.
const LARGE: f64 = 16.0;
/// This share of an answer's elements, the least sensitive, are held no tighter than the next one.
const SMALLEST_SHARE: f64 = 0.25;

/// `reference` gives every output, buffer and gradient of a case, in that case's dtype. Given another type too, it
/// stores each operation's results as a card's kernels do in that.
pub fn solve_by_perturbation(
    signature: &Signature,
    case: &Case,
    reference: impl Fn(&Case, Option<Kind>) -> Attempt<NamedTensors>,
) -> Attempt<Solution> {
    let precision = Precision::of(case.kind()).unwrap_or(Precision::F32);
    let sums = precision.of_sums();
    let step = NUDGE * sums.epsilon;
    let in_f64 = case.to_kind(Kind::Double)?;
    let own = reference(case, None)?;
    let exact = reference(&in_f64, None)?;
    let is_judged = |(name, _): &(&str, &Tensor)| signature.role(name) != Some(Role::Buffer);
    let mut evidence = exact.iter().filter(is_judged).map(Evidence::of).collect::<Result<Vec<_>>>()?;
    let unsteady = |name| Ok(Solution::NotJudged(format!("the shape of the reference's `{name}` depends on rounding")));

    for answer in &mut evidence {
        let Some(found) = answer.among(&own)? else { return unsteady(answer.name) };
        if answer.truth.iter().zip(&found).any(|(truth, own)| truth.is_nan() || (!own.is_finite() && own != truth)) {
            return Ok(Solution::NotJudged(format!("the reference's own `{}` is not finite", answer.name)));
        }
        answer.own_errors = errors(&found, &answer.truth, 1.0);
    }
    for draw in 0..DRAWS {
        let above = reference(&nudged(&in_f64, draw, step)?, None)?;
        let below = reference(&nudged(&in_f64, draw, -step)?, None)?;
        for answer in &mut evidence {
            let Some((above, below)) = answer.among(&above)?.zip(answer.among(&below)?) else {
                return unsteady(answer.name);
            };
            answer.add_response(&above, &below, step);
        }
    }
    let unsaturated = shrunk(signature, &in_f64)?.and_then(|case| reference(&case, None).ok()).unwrap_or_default();
    let is_saturated = !unsaturated.is_empty();
    let is_narrow = precision != sums;
    let needs_stored_run = is_narrow || (is_saturated && precision != Precision::F64);
    let in_f32 = needs_stored_run.then(|| case.to_kind(Kind::Float)).transpose()?;
    let only_stored = in_f32.and_then(|wide| reference(&wide, Some(case.kind())).ok()).unwrap_or_default();

    let longest_axis = case.inputs.iter().flat_map(|(_, tensor)| tensor.size()).max().unwrap_or(1) as f64;
    let most_elements = case.inputs.iter().map(|(_, tensor)| tensor.numel()).max().unwrap_or(1) as f64;
    let mut answers = Vec::new();
    for mut answer in evidence {
        let terms = longest_axis.max(most_elements / answer.truth.len().max(1) as f64);
        let gradient_of = signature.inputs.iter().find(|input| gradient_name(&input.name) == answer.name);
        let part = gradient_of.map_or(Part::Forward, |input| Part::Gradient(input.name.clone()));
        let may_cancel = is_saturated && part != Part::Forward;
        answer.settle_own_errors(answer.among(&only_stored)?, is_narrow, may_cancel);
        let unsaturated = answer.among(&unsaturated)?.unwrap_or_default();
        let kind = own[answer.name].kind();
        answers.push(answer.expected(part, kind, precision, terms, &unsaturated));
    }
    allow_for_cancellation(&mut answers, case, precision)?;
    Ok(Solution::Answers(answers))
}

/// How one answer of the reference moves. Each list has an entry for each element.
struct Evidence<'a> {
    name: &'a str,
    tensor: &'a Tensor,
    truth: Vec<f64>,
    /// The change that both nudges of a draw make, over their share. It is the size of the terms behind the element.
    sensitivity: Vec<f64>,
    /// Twice the step that one nudge crosses and the other does not.
    steps: Vec<f64>,
    /// Of the reference in the case's own dtype.
    own_errors: Vec<f64>,
}

impl<'a> Evidence<'a> {
    fn of((name, tensor): (&'a str, &'a Tensor)) -> Result<Self> {
        let zeros = vec![0.0; tensor.numel()];
        let truth = values(tensor)?;
        Ok(Self { name, tensor, truth, sensitivity: zeros.clone(), steps: zeros, own_errors: Vec::new() })
    }

    /// The same answer from another run, if it has the same shape there.
    fn among(&self, answers: &NamedTensors) -> Result<Option<Vec<f64>>> {
        answers.get(self.name).filter(|found| found.size() == self.tensor.size()).map(values).transpose()
    }

    fn add_response(&mut self, above: &[f64], below: &[f64], step: f64) {
        for (index, truth) in self.truth.iter().enumerate() {
            let up = above[index] - truth;
            let down = below[index] - truth;
            self.steps[index] = self.steps[index].max(2.0 * magnitude(up + down));
            self.sensitivity[index] = self.sensitivity[index].max(magnitude(up).min(magnitude(down)) / step);
        }
    }

    /// Leaves out what steps explain, and what comes from sums in 16 bits. In a saturated op's gradient, the
    /// reference's own terms may cancel by luck, so the other run counts too.
    fn settle_own_errors(&mut self, only_stored: Option<Vec<f64>>, is_narrow: bool, may_cancel: bool) {
        let beyond_steps = |errors: &[f64]| -> Vec<f64> {
            errors.iter().zip(&self.steps).map(|(error, step)| (error - step).max(0.0)).collect()
        };
        let own = beyond_steps(&self.own_errors);
        let of_storing = only_stored.map(|found| beyond_steps(&errors(&found, &self.truth, 1.0)));
        self.own_errors = match of_storing {
            Some(errors) if is_narrow && MOST_BEYOND_STORING * largest_of(&errors) < largest_of(&own) => errors,
            Some(errors) if may_cancel => errors.iter().zip(own).map(|(error, own)| error.max(own)).collect(),
            _ => own,
        };
    }

    /// `terms` is the length of the sums behind it. `unsaturated` is empty unless the case has large arguments.
    fn expected(self, part: Part, kind: Kind, precision: Precision, terms: f64, unsaturated: &[f64]) -> Expected {
        let Self { name, tensor, truth, mut sensitivity, mut steps, own_errors } = self;
        let sums = precision.of_sums();
        let largest = largest_of(&truth);
        let size = largest.max(largest_of(&sensitivity));
        // A constant, such as a mask's, does not move, and so has no say in the least size.
        let moved = unsaturated.iter().zip(&truth).filter(|(other, truth)| other != truth).map(|(other, _)| *other);
        let least = quantile(sensitivity.iter().copied(), SMALLEST_SHARE).max(quantile(moved, 0.5));
        let least = if least > 0.0 { least } else { quantile(truth.iter().copied(), SMALLEST_SHARE) };
        for (term, &other) in sensitivity.iter_mut().zip(unsaturated) {
            *term = term.max(magnitude(other));
        }

        let mut tolerance = Tolerance::new(truth, &sensitivity, least, sums);
        if let Some(stored) = Precision::of(kind) {
            tolerance.allow_relative((16.0 + 4.0 * terms.sqrt()) * sums.epsilon, size);
            tolerance.allow_relative(32.0 * sums.epsilon, largest_of(unsaturated) / 4.0);
            tolerance.allow_relative(stored.epsilon, largest);
            // Underflow is a step too. It does not make a smaller value count as the reference's noise.
            steps.iter_mut().for_each(|step| *step += stored.epsilon * stored.smallest_normal);
            let margin = if precision == sums { OWN_MARGIN } else { OWN_MARGIN_IN_16_BITS };
            tolerance.allow_errors(&own_errors.iter().map(|error| margin * error).collect::<Vec<_>>(), f64::INFINITY);
            if precision == Precision::F32 && tf32_is_chosen() {
                // Both operands may be truncated.
                tolerance.allow_relative(2.0 * Precision::TF32.epsilon, size);
            }
        }
        tolerance.finish(name, part, tensor, kind, &steps)
    }
}

/// An answer that is nearly zero may be what is left of terms of any size. It is held only to the size of the others.
fn allow_for_cancellation(answers: &mut [Expected], case: &Case, precision: Precision) -> Result<()> {
    let mut lost = Vec::new();
    for (place, answer) in answers.iter().enumerate() {
        let is_doubtful = answer.coverage != Coverage::Judged && answer.values.is_floating_point();
        if is_doubtful && answer.is_lost_in_rounding(&values(&answer.values)?) {
            lost.push(place);
        }
    }
    if lost.is_empty() {
        return Ok(());
    }
    let tensors = answers.iter().map(|answer| &answer.values).chain(case.tensors().map(|(_, tensor)| tensor));
    let medians = tensors.filter(|tensor| tensor.is_floating_point()).map(|tensor| Ok(quantile(values(tensor)?, 0.5)));
    let least = precision.epsilon.sqrt() * largest_finite(medians.collect::<Result<Vec<_>>>()?);
    for place in lost {
        answers[place].tolerances.iter_mut().for_each(|allowed| *allowed = allowed.max(least));
    }
    Ok(())
}

/// Each input value times `1 ± step`. The sign follows from the value and the draw, so that ties stay ties.
fn nudged(case: &Case, draw: u64, step: f64) -> Result<Case> {
    let nudge = |value: f64| {
        let moved = value + value * if is_heads(value.to_bits() ^ draw) { step } else { -step };
        // Whole numbers may be labels or masks, and a probability must not pass 1.
        if value.fract() == 0.0 || !value.is_finite() || (value < 1.0 && moved > 1.0) { value } else { moved }
    };
    case.map(|_, tensor| {
        if !tensor.is_floating_point() || tensor.numel() == 0 {
            return Ok(tensor.shallow_clone());
        }
        Ok(Tensor::f_from_slice(&values(tensor)?.into_iter().map(nudge).collect::<Vec<_>>())?.f_view_as(tensor)?)
    })
}

/// A coin that is tossed by multiplicative hashing.
fn is_heads(bits: u64) -> bool {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let stir = |bits: u64| (bits ^ (bits >> 32)).wrapping_mul(GOLDEN_RATIO);
    stir(stir(stir(bits))).leading_zeros() == 0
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
