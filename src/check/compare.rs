//! The only comparison of tensors.

use approx::abs_diff_eq;
use tch::{Device, Kind, Tensor};

use super::guard::is_poison;
use crate::{Error, Result};

/// How far a tensor that passed is from the truth.
#[derive(Debug, Clone, Copy)]
pub struct Agreement {
    pub name: &'static str,
    pub error: f64,
    pub tolerance: f64,
    /// The largest finite magnitude among the true values.
    pub largest: f64,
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

/// Fails unless every element is within `tolerance`. A NaN or an infinity must be matched exactly.
pub fn compare(name: &'static str, found: &Tensor, expected: &Tensor, tolerance: f64) -> Result<Agreement> {
    let sizes = expected.size();
    if found.size() != sizes {
        return Err(Error::Failed(format!("`{name}` has shape {:?}; expected {sizes:?}", found.size())));
    }
    // What overflows the dtype is rightly infinite.
    let range = if found.kind() == Kind::Float { f32::MAX.into() } else { f64::MAX };
    let (found, expected) = (values(found)?, values(expected)?);
    let (mut wrong, mut worst) = (0, (0, 0.0));
    for (index, (&found, &expected)) in found.iter().zip(&expected).enumerate() {
        let overflowed = expected.abs() > range && found == expected * f64::INFINITY;
        if found == expected || overflowed || (found.is_nan() && expected.is_nan()) {
            continue;
        }
        // This asks "is it close?", which a NaN fails, and not "is it far?", which it would pass.
        wrong += usize::from(!abs_diff_eq!(found, expected, epsilon = tolerance.min(f64::MAX)));
        let error = if (found - expected).is_nan() { f64::INFINITY } else { (found - expected).abs() };
        if error > worst.1 {
            worst = (index, error);
        }
    }
    let (index, error) = worst;
    if wrong == 0 {
        return Ok(Agreement { name, error, tolerance, largest: largest_finite(expected) });
    }
    let hint = if is_poison(found[index]) { " (never written, or computed from memory that was not)" } else { "" };
    Err(Error::Failed(format!(
        "`{name}` is wrong in {wrong} of {} elements. The worst is at {:?}: found {:e}{hint}, expected {:e}, tolerance {tolerance:.1e}",
        found.len(),
        position(index, &sizes),
        found[index],
        expected[index],
    )))
}

pub fn position(mut flat_index: usize, sizes: &[i64]) -> Vec<usize> {
    let mut position = vec![0; sizes.len()];
    for (place, &size) in position.iter_mut().zip(sizes).rev() {
        (*place, flat_index) = (flat_index % size as usize, flat_index / size as usize);
    }
    position
}
