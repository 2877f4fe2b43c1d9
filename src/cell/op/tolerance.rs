//! The LLTM's true answers, and how far from them a right implementation may be. See `docs/methods/checking.md`.

use tch::{Device, Kind, Tensor};

use super::{INPUT_NAMES, inputs, low_precision::Rounding};
use crate::{
    Error, Result,
    cell::{Cell, PerInput, Shape},
    check::{largest_finite, values},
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
const MOST_AMPLIFICATION_WHEN_LONG: f64 = 2000.0;

pub fn solve(case: &Case) -> Result<Vec<Expected>> {
    let (shape, kind) = (Shape::from(&case.dimensions), case.kind());
    if shape.batch == 0 {
        let cause = "a check needs a batch of at least 1, since an empty one would prove nothing";
        return Err(Error::Invalid(cause.into()));
    }
    let naive_in = |kind| Cell::naive(Device::Cpu).call(&Call::through_autograd(&case.to_kind(kind)?, &INPUT_NAMES));
    let (truth, single) = (naive_in(Kind::Double)?, naive_in(Kind::Float)?);
    let (scales, precision) = (Scales::of(case)?, Precision::of(kind).unwrap_or(Precision::F32).of_sums());
    let is_long = shape.step_count() > MOST_TAME_STEPS;
    let amplification = if is_long { MOST_AMPLIFICATION_WHEN_LONG } else { MOST_AMPLIFICATION };
    let expected = |(name, tensor): (&str, &Tensor)| {
        let (exact, single) = (values(tensor)?, values(&single[name])?);
        // Both are in units of the dtype's epsilon. f64 has nothing finer to be measured against, so it borrows f32's.
        let rounding = scales.rounding(name, largest_finite(exact.iter().copied()));
        let naive =
            largest_finite(exact.iter().zip(single).map(|(exact, single)| exact - single)) / Precision::F32.epsilon;
        if shape.step_count() > MOST_SAFE_STEPS && 2.0 * naive > amplification * rounding {
            return Err(cannot_be_judged(shape, name));
        }
        let epsilons = rounding + (NAIVE_MARGIN * naive).min(amplification * rounding);
        let gradient_of = INPUT_NAMES.into_iter().find(|input| gradient_name(input) == name);
        Ok(Expected {
            name: name.into(),
            part: gradient_of.map_or(Part::Forward, |input| Part::Gradient(input.into())),
            values: tensor.shallow_clone(),
            kind,
            tolerance: precision.epsilon * epsilons + precision.smallest_normal,
            slack: None,
            // Some hard cases ask for exact zeros.
            is_vacuous: false,
        })
    };
    let mut answers = truth.iter().map(expected).collect::<Result<Vec<_>>>()?;
    Rounding::of(case).map(|rounding| rounding.allow_for(case, &mut answers)).transpose()?;
    Ok(answers)
}

pub fn cannot_be_judged(shape: Shape, answer: &str) -> Error {
    Error::Invalid(format!(
        "at {shape}, rounding grows from step to step until a right `{answer}` cannot be told from a wrong one, so \
         it cannot be judged; use fewer steps, smaller weights or another --seed"
    ))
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
            cell: largest_finite(values(old_cell)?).max(gate) * growth,
            d_gate: incoming * (1.0 + gate) * growth,
            weights: typical(weights)?,
            joined: typical(&joined)?,
        })
    }

    /// In units of epsilon.
    fn rounding(&self, answer: &str, largest: f64) -> f64 {
        let (gates, rows) = (3.0 * self.shape.state as f64, self.shape.rows() as f64);
        // The length of the answer's own sum, and its size.
        let (terms, size) = match answer {
            "d_input" | "d_old_h" => (gates, self.d_gate * self.weights * gates.sqrt()),
            "d_weights" => (rows, self.d_gate * rows.sqrt() * self.joined),
            "d_bias" => (rows, self.d_gate * rows.sqrt()),
            "d_old_cell" => (0.0, self.d_gate),
            _ => (0.0, self.cell),
        };
        let length = terms + (self.shape.depth() + self.shape.step_count()) as f64;
        (4.0 * length.sqrt() + 8.0 * self.gate) * largest + 8.0 * size
    }
}
