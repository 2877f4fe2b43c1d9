//! Compares an answer with the true one.

use tch::{Device, Kind, Tensor};

use super::guard::is_poison;
use crate::{
    Result,
    op::{Attempt, Coverage, Defect, Expected, Fault, Part, Precision, kind_name},
    torch::tf32_is_chosen,
};

/// How far a tensor that passed is from the truth.
#[derive(Debug, Clone)]
pub struct Agreement {
    pub name: String,
    pub part: Part,
    /// Of the element that came closest to its tolerance.
    pub error: f64,
    pub tolerance: f64,
    /// The largest error, over the largest finite magnitude among the true values.
    pub relative_error: f64,
    pub coverage: Coverage,
}

impl Agreement {
    pub fn share_of_tolerance(&self) -> f64 {
        if self.error > 0.0 { self.error / self.tolerance } else { 0.0 }
    }
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    let flat = tensor.f_detach()?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?.f_contiguous()?.f_view(-1)?;
    Ok(Vec::try_from(flat)?)
}

pub fn largest_finite(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().filter(|value| value.is_finite()).fold(0.0, |largest, value| largest.max(value.abs()))
}

/// Fails unless every element is within its tolerance. A NaN or an infinity must be matched exactly.
pub fn compare(found: Option<&Tensor>, expected: &Expected) -> Attempt<Agreement> {
    let Expected { name, part, kind, tolerances, coverage, .. } = expected;
    let wrong_because =
        |cause: String| Err(Fault::new(Defect::Answer(name.clone()), format!("`{name}` {cause}")).into());
    let sizes = expected.values.size();
    let found = match found {
        None if *part == Part::Forward => return wrong_because("is missing".into()),
        None => return wrong_because("is missing. If it is meant for inference alone, add --inference".into()),
        Some(found) if found.kind() != *kind => {
            return wrong_because(format!("is {}; expected {}", kind_name(found.kind()), kind_name(*kind)));
        }
        Some(found) if found.size() != sizes => {
            return wrong_because(format!("has shape {:?}; expected {sizes:?}", found.size()));
        }
        Some(found) => found,
    };
    // What overflows the dtype is rightly infinite.
    let range = Precision::of(*kind).unwrap_or(Precision::F64).largest;
    // f64 cannot tell large integers apart, so they are subtracted first.
    let gaps = (*kind == Kind::Int64).then(|| values(&found.f_to_device(Device::Cpu)?.f_sub(&expected.values)?));
    let gaps = gaps.transpose()?;
    let found = values(found)?;
    let expected = values(&expected.values)?;
    let mut wrong = 0;
    let mut largest_error = 0.0_f64;
    let mut worst = Miss::default();
    for (index, ((&found, &expected), &tolerance)) in found.iter().zip(&expected).zip(tolerances).enumerate() {
        let gap = gaps.as_ref().map_or(if found == expected { 0.0 } else { found - expected }, |gaps| gaps[index]);
        let overflowed = expected.abs() > range && found == expected * f64::INFINITY;
        if gap == 0.0 || overflowed || (found.is_nan() && expected.is_nan()) {
            continue;
        }
        let error = if gap.is_nan() { f64::INFINITY } else { gap.abs() };
        let share = error / tolerance.min(f64::MAX);
        wrong += usize::from(share > 1.0);
        largest_error = largest_error.max(error);
        if (share, error) > (worst.share, worst.error) {
            worst = Miss { index, error, share };
        }
    }
    let Miss { index, error, .. } = worst;
    let tolerance = tolerances.get(index).copied().unwrap_or_default();
    if wrong == 0 {
        let largest = largest_finite(expected);
        let relative_error = if largest > 0.0 { largest_error / largest } else { largest_error };
        let name = name.clone();
        let part = part.clone();
        return Ok(Agreement { name, part, error, tolerance, relative_error, coverage: *coverage });
    }
    let hint = if is_poison(found[index]) { " (never written, or computed from memory that was not)" } else { "" };
    wrong_because(format!(
        "is wrong in {wrong} of {} elements. The worst is at {:?}: found {:e}{hint}, expected {:e}, tolerance {tolerance:.1e}",
        found.len(),
        position(index, &sizes),
        found[index],
        expected[index],
    ))
}

#[derive(Default)]
struct Miss {
    index: usize,
    error: f64,
    /// Of the element's tolerance.
    share: f64,
}

/// Whether a wrong f32 answer errs as one from products in TF32 does: nearly everywhere, and by about 2⁻¹⁰.
pub fn resembles_tf32(found: &Tensor, expected: &Expected) -> Result<bool> {
    if tf32_is_chosen() || expected.kind != Kind::Float || found.size() != expected.values.size() {
        return Ok(false);
    }
    let found = values(found)?;
    let truth = values(&expected.values)?;
    let pairs = found.iter().zip(&truth).zip(&expected.tolerances);
    let misses = pairs.map(|((found, truth), tolerance)| ((found - truth).abs(), truth.abs(), tolerance));
    let (errors, sizes): (Vec<f64>, Vec<f64>) =
        misses.filter(|(error, _, tolerance)| error > tolerance).map(|(error, size, _)| (error, size)).unzip();
    let most = 4.0 * Precision::TF32.epsilon * sizes.iter().sum::<f64>();
    Ok(10 * errors.len() > truth.len() && errors.iter().sum::<f64>() < most)
}

pub fn position(mut flat_index: usize, sizes: &[i64]) -> Vec<usize> {
    let mut position = vec![0; sizes.len()];
    for (place, &size) in position.iter_mut().zip(sizes).rev() {
        (*place, flat_index) = (flat_index % size as usize, flat_index / size as usize);
    }
    position
}
