//! The LLTM's true answers, and the evidence for its tolerance, which comes from an analysis of its sums.

use tch::{Device, Kind, Tensor};

use super::{
    INPUT_NAMES, inputs,
    low_precision::{self, Rounding},
};
use crate::{
    Error, Result,
    cell::{Cell, PerInput, Shape},
    check::{
        largest_finite,
        tolerance::{Tolerance, errors, largest_of, quantile},
        values,
    },
    op::{Call, Case, Expected, Implementation, Part, Precision, gradient_name},
};

/// How many times the naive implementation's error another order of summation may have.
const NAIVE_MARGIN: f64 = 8.0;
/// The naive error counts for at most this many times the rounding estimate, so that `py` itself can fail.
const MOST_AMPLIFICATION: f64 = 100.0;
/// Beyond this many steps, the recurrence itself can amplify rounding by more than that.
pub const MOST_TAME_STEPS: usize = 128;
/// Beyond this many, so it can with large weights.
pub const MOST_SAFE_STEPS: usize = 8;
const LARGEST_USUAL_CELL: f64 = 16.0;
const MOST_AMPLIFICATION_WHEN_LONG: f64 = 2000.0;

pub fn solve(case: &Case) -> Result<Vec<Expected>> {
    let shape = Shape::from(&case.dimensions);
    let kind = case.kind();
    if shape.batch == 0 {
        let cause = "a check needs a batch of at least 1, since an empty one would prove nothing";
        return Err(Error::Invalid(cause.into()));
    }
    let naive_in = |kind| Cell::naive(Device::Cpu).call(&Call::through_autograd(&case.to_kind(kind)?, &INPUT_NAMES));
    let truth = naive_in(Kind::Double)?;
    let single = naive_in(Kind::Float)?;
    let scales = Scales::of(case)?;
    let precision = Precision::of(kind).unwrap_or(Precision::F32).of_sums();
    let is_long = shape.step_count() > MOST_TAME_STEPS;
    let amplification = if is_long { MOST_AMPLIFICATION_WHEN_LONG } else { MOST_AMPLIFICATION };
    let coarse = Rounding::of(case).map(|rounding| rounding.allowance(case, &truth)).transpose()?;
    let expected = |(name, tensor): (&str, &Tensor)| {
        let exact = values(tensor)?;
        let largest = largest_of(&exact);
        // f64 has nothing finer to be measured against, so it borrows f32's errors, in units of its own epsilon.
        let naive = errors(&values(&single[name])?, &exact, NAIVE_MARGIN * precision.epsilon / Precision::F32.epsilon);
        let Estimate { relative, absolute } = scales.rounding(name);
        let most = amplification * precision.epsilon * (relative * largest + absolute);
        if shape.step_count() > MOST_SAFE_STEPS && 2.0 * largest_of(&naive) / NAIVE_MARGIN > most {
            return Err(cannot_be_judged(shape, name));
        }
        // Each element is a sum of terms like the others', so a small one is what is left of those.
        let median = quantile(exact.iter().copied(), 0.5);
        let mut tolerance = Tolerance::new(exact, &[], median, precision);
        tolerance.allow_relative(precision.epsilon * relative, largest);
        tolerance.allow_absolute(precision.epsilon * absolute);
        tolerance.allow_errors(&naive, most);
        coarse.iter().for_each(|allowance| allowance.add_to(name, &mut tolerance));
        let gradient_of = INPUT_NAMES.into_iter().find(|input| gradient_name(input) == name);
        let part = gradient_of.map_or(Part::Forward, |input| Part::Gradient(input.into()));
        let answer = tolerance.finish(name, part, tensor, kind, &[]);
        let is_long_and_coarse = coarse.is_some() && shape.step_count() > low_precision::MOST_TAME_STEPS;
        if is_long_and_coarse && largest > 0.0 && answer.is_lost_in_rounding(&values(tensor)?) {
            return Err(cannot_be_judged(shape, name));
        }
        Ok(answer)
    };
    truth.iter().map(expected).collect()
}

pub fn cannot_be_judged(shape: Shape, answer: &str) -> Error {
    Error::Invalid(format!(
        "at {shape}, rounding grows from step to step until a right `{answer}` cannot be told from a wrong one, so \
         it cannot be judged; use fewer steps, smaller weights or another --seed"
    ))
}

/// Of an answer's rounding error, in units of epsilon.
struct Estimate {
    /// For each unit of an element's size.
    relative: f64,
    absolute: f64,
}

/// What the data alone says about rounding.
struct Scales {
    shape: Shape,
    /// The largest root sum of squares of one gate's terms. A gate's rounding error is relative to this.
    gate: f64,
    /// The sizes that these would have if nothing cancelled or saturated.
    cell: f64,
    d_gate: f64,
    /// Root mean squares.
    weights: f64,
    joined: f64,
}

impl Scales {
    fn of(case: &Case) -> Result<Self> {
        let finite = case.map(|_, tensor| Ok(tensor.f_to_kind(Kind::Double)?.f_nan_to_num(0.0, 0.0, 0.0)?))?;
        let PerInput { input, weights, bias, old_h, old_cell } = inputs(&finite.inputs);
        let shape = Shape::from(&case.dimensions);
        let mut sizes = input.size();
        sizes.splice(sizes.len() - 1.., [-1]);
        let mut hidden = old_h.f_abs()?.f_expand(&sizes, false)?;
        if shape.step_count() > 1 {
            // Later steps start from outputs, which are at most 1, and which follow the cell when it is small.
            hidden = hidden.f_maximum(&old_cell.f_abs()?.f_clamp_max(1.0)?)?;
        }
        let joined = Tensor::f_cat(&[&hidden, input], -1)?;
        let squares = joined.f_square()?.f_linear(&weights.f_square()?, Some(bias.f_square()?.f_view(-1)?))?;
        let gate = largest_finite(values(&squares)?).sqrt();

        let typical = |tensor: &Tensor| {
            Ok::<_, Error>(tensor.f_norm()?.f_double_value(&[])? / (tensor.numel().max(1) as f64).sqrt())
        };
        let incoming = finite.incoming.iter().map(|(_, gradient)| typical(gradient)).sum::<Result<f64>>()?;
        let growth = (shape.step_count() as f64).sqrt();
        Ok(Self {
            shape,
            gate,
            // A large old cell is in its own new cell, and tanh keeps it out of `new_h`.
            cell: largest_finite(values(old_cell)?).min(LARGEST_USUAL_CELL).max(gate) * growth,
            d_gate: incoming * (1.0 + gate) * growth,
            weights: typical(weights)?,
            joined: typical(&joined)?,
        })
    }

    fn rounding(&self, answer: &str) -> Estimate {
        let gates = 3.0 * self.shape.state as f64;
        let rows = self.shape.rows() as f64;
        // The length of the answer's own sum, and its size.
        let (terms, size) = match answer {
            "d_input" | "d_old_h" => (gates, self.d_gate * self.weights * gates.sqrt()),
            "d_weights" => (rows, self.d_gate * rows.sqrt() * self.joined),
            "d_bias" => (rows, self.d_gate * rows.sqrt()),
            "d_old_cell" => (0.0, self.d_gate),
            _ => (0.0, self.cell),
        };
        let length = terms + (self.shape.depth() + self.shape.step_count()) as f64;
        Estimate { relative: 4.0 * length.sqrt() + 8.0 * self.gate, absolute: 8.0 * size }
    }
}
