//! Compares an answer with the true one.

use approx::abs_diff_eq;
use tch::{Device, Kind, Tensor};

use super::guard::is_poison;
use crate::{
    Result,
    op::{Attempt, Defect, Expected, Fault, Precision, kind_name},
};

/// How far a tensor that passed is from the truth.
#[derive(Debug, Clone)]
pub struct Agreement {
    pub name: String,
    pub error: f64,
    pub tolerance: f64,
    /// The largest finite magnitude among the true values.
    pub largest: f64,
    /// Zeros would have passed too.
    pub is_vacuous: bool,
}

impl Agreement {
    pub fn relative_error(&self) -> f64 {
        if self.largest > 0.0 { self.error / self.largest } else { self.error }
    }
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    let flat = tensor.f_detach()?.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?.f_contiguous()?.f_view(-1)?;
    Ok(Vec::try_from(flat)?)
}

pub fn largest_finite(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().filter(|value| value.is_finite()).fold(0.0, |largest, value| largest.max(value.abs()))
}

/// Fails unless every element is within the tolerance. A NaN or an infinity must be matched exactly.
pub fn compare(found: Option<&Tensor>, expected: &Expected) -> Attempt<Agreement> {
    let Expected { name, kind, tolerance, is_vacuous, .. } = expected;
    let wrong_because =
        |cause: String| Err(Fault::new(Defect::Answer(name.clone()), format!("`{name}` {cause}")).into());
    let sizes = expected.values.size();
    let found = match found {
        None => return wrong_because("is missing".into()),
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
    let slack = expected.slack.as_ref().map(values).transpose()?.unwrap_or_default();
    // f64 cannot tell large integers apart, so they are subtracted first.
    let gaps = (*kind == Kind::Int64).then(|| values(&found.f_to_device(Device::Cpu)?.f_sub(&expected.values)?));
    let gaps = gaps.transpose()?;
    let (found, expected) = (values(found)?, values(&expected.values)?);
    let (mut wrong, mut worst, mut largest_error) = (0, 0, 0.0);
    for (index, (&found, &expected)) in found.iter().zip(&expected).enumerate() {
        let gap = gaps.as_ref().map_or(if found == expected { 0.0 } else { found - expected }, |gaps| gaps[index]);
        let overflowed = expected.abs() > range && found == expected * f64::INFINITY;
        if gap == 0.0 || overflowed || (found.is_nan() && expected.is_nan()) {
            continue;
        }
        let error = if gap.is_nan() { f64::INFINITY } else { gap.abs() - slack.get(index).unwrap_or(&0.0) }.max(0.0);
        wrong += usize::from(!abs_diff_eq!(error, 0.0, epsilon = tolerance.min(f64::MAX)));
        if error > largest_error {
            (worst, largest_error) = (index, error);
        }
    }
    if wrong == 0 {
        let (error, largest) = (largest_error, largest_finite(expected));
        return Ok(Agreement { name: name.clone(), error, tolerance: *tolerance, largest, is_vacuous: *is_vacuous });
    }
    let hint = if is_poison(found[worst]) { " (never written, or computed from memory that was not)" } else { "" };
    wrong_because(format!(
        "is wrong in {wrong} of {} elements. The worst is at {:?}: found {:e}{hint}, expected {:e}, tolerance {tolerance:.1e}",
        found.len(),
        position(worst, &sizes),
        found[worst],
        expected[worst],
    ))
}

pub fn position(mut flat_index: usize, sizes: &[i64]) -> Vec<usize> {
    let mut position = vec![0; sizes.len()];
    for (place, &size) in position.iter_mut().zip(sizes).rev() {
        (*place, flat_index) = (flat_index % size as usize, flat_index / size as usize);
    }
    position
}
