//! The true answers for a case, and how far from them a right implementation may be. See `docs/checking.md`.

use tch::{Device, Kind, Tensor};

use super::{
    Answers, Case,
    answers::NAMES,
    compare::{Agreement, compare, largest_finite, values},
};
use crate::{
    Error, Result,
    cell::{Cell, Dtype},
};

/// How many times the naive implementation's error another order of summation may have.
const NAIVE_MARGIN: f64 = 8.0;
/// The naive error counts for at most this many times the rounding estimate, so that `py` itself can fail.
const MOST_AMPLIFICATION: f64 = 100.0;
/// Beyond this many steps, the recurrence itself can amplify rounding by more than that.
pub const MOST_TAME_STEPS: usize = 128;
const MOST_AMPLIFICATION_WHEN_LONG: f64 = 2000.0;

/// A case with its true answers.
pub struct Reference {
    pub case: Case,
    expected: Answers,
    tolerances: [f64; 7],
}

impl Reference {
    pub fn of(case: Case) -> Result<Self> {
        if case.shape.batch == 0 {
            return Err(Error::Invalid(
                "a check needs a batch of at least 1, since an empty one would prove nothing".into(),
            ));
        }
        let naive_in = |kind| {
            let case = case.map(|tensor| Ok(tensor.f_to_kind(kind)?))?;
            let incoming = case.incoming.each_ref().map(Option::as_ref);
            Answers::through_autograd(&Cell::naive(Device::Cpu), case.leaves(Device::Cpu)?.each_ref(), incoming)
        };
        let (expected, single) = (naive_in(Kind::Double)?, naive_in(Kind::Float)?);
        let scales = Scales::of(&case)?;
        let smallest = if case.dtype == Dtype::F32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE };
        let is_long = case.shape.step_count() > MOST_TAME_STEPS;
        let amplification = if is_long { MOST_AMPLIFICATION_WHEN_LONG } else { MOST_AMPLIFICATION };
        let mut tolerances = [0.0; 7];
        for (index, tolerance) in tolerances.iter_mut().enumerate() {
            let (Some(exact), Some(single)) = (&expected.0[index], &single.0[index]) else { continue };
            let (exact, single) = (values(exact)?, values(single)?);
            // Both are in units of the dtype's epsilon. f64 has nothing finer to be measured against, so it borrows f32's.
            let rounding = scales.rounding(index, largest_finite(exact.iter().copied()));
            let naive =
                largest_finite(exact.iter().zip(single).map(|(exact, single)| exact - single)) / Dtype::F32.epsilon();
            if is_long && 2.0 * naive > amplification * rounding {
                return Err(Error::Invalid(format!(
                    "at {}, rounding grows from step to step until a right `{}` cannot be told from a wrong one; \
                     use fewer steps or another --seed",
                    case.shape, NAMES[index]
                )));
            }
            *tolerance =
                case.dtype.epsilon() * (rounding + (NAIVE_MARGIN * naive).min(amplification * rounding)) + smallest;
        }
        Ok(Self { case, expected, tolerances })
    }

    /// Compares the answers that `wanted` selects, all of which must be there.
    pub fn judge(&self, found: &Answers, wanted: [bool; 7]) -> Result<Vec<Agreement>> {
        self.judge_each(found, wanted).into_iter().map(|(_, verdict)| verdict).collect()
    }

    /// The same, with a verdict for each by its name.
    pub fn judge_each(&self, found: &Answers, wanted: [bool; 7]) -> Vec<(&'static str, Result<Agreement>)> {
        let judge = |index: usize, expected| match &found.0[index] {
            Some(found) if found.kind() == self.case.dtype.kind() => {
                compare(NAMES[index], found, expected, self.tolerances[index])
            }
            _ => Err(Error::Failed(format!("`{}` is missing, or is not {}", NAMES[index], self.case.dtype))),
        };
        (0..7)
            .filter(|&index| wanted[index])
            .filter_map(|index| Some((NAMES[index], judge(index, self.expected.0[index].as_ref()?))))
            .collect()
    }
}

/// What the data alone says about rounding.
struct Scales {
    /// The largest root sum of squares of one gate's terms. A gate's rounding error is relative to this.
    gate: f64,
    /// The length of the sum behind each answer.
    lengths: [f64; 7],
    /// The size that each answer would have if nothing cancelled or saturated.
    sizes: [f64; 7],
}

impl Scales {
    fn of(case: &Case) -> Result<Self> {
        let finite = case.map(|tensor| Ok(tensor.f_to_kind(Kind::Double)?.f_nan_to_num(0.0, 0.0, 0.0)?))?;
        let [input, weights, bias, old_h, old_cell] = &finite.inputs;
        let mut sizes = input.size();
        sizes.splice(sizes.len() - 1.., [-1]);
        let mut hidden = old_h.f_abs()?.f_expand(&sizes, false)?;
        if case.shape.step_count() > 1 {
            // Later steps start from outputs, which are at most 1, and which follow the cell when it is small.
            hidden = hidden.f_maximum(&old_cell.f_abs()?.f_clamp_max(1.0)?)?;
        }
        let joined = Tensor::f_cat(&[&hidden, input], -1)?;
        let squares = joined.f_square()?.f_linear(&weights.f_square()?, Some(bias.f_square()?.f_view(-1)?))?;
        let gate = largest_finite(values(&squares)?).sqrt();

        let typical = |tensor: &Tensor| {
            Ok::<_, Error>(tensor.f_norm()?.f_double_value(&[])? / (tensor.numel().max(1) as f64).sqrt())
        };
        let incoming = finite.incoming.iter().flatten().map(typical).sum::<Result<f64>>()?;
        let [steps, rows, gates, depth] =
            [case.shape.step_count(), case.shape.rows(), 3 * case.shape.state, case.shape.depth()]
                .map(|size| size as f64);
        let cell = largest_finite(values(old_cell)?).max(gate) * steps.sqrt();
        let d_gate = incoming * (1.0 + gate) * steps.sqrt();
        let (d_row, d_bias) = (d_gate * typical(weights)? * gates.sqrt(), d_gate * rows.sqrt());
        Ok(Self {
            gate,
            lengths: [0.0, 0.0, gates, rows, rows, gates, 0.0].map(|own| own + depth + steps),
            sizes: [cell, cell, d_row, d_bias * typical(&joined)?, d_bias, d_row, d_gate],
        })
    }

    /// In units of epsilon.
    fn rounding(&self, index: usize, largest: f64) -> f64 {
        (4.0 * self.lengths[index].sqrt() + 8.0 * self.gate) * largest + 8.0 * self.sizes[index]
    }
}
