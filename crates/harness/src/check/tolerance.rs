//! The one rule for how far each element of an answer may be from the truth.
//!
//! An element has a *size*: its own magnitude, or that of the terms behind it. Its tolerance is a sum of allowances,
//! each of which follows that size and has a limit for the whole tensor. So a large element never excuses a small one.
//! An op supplies only the evidence: the sizes, the length of its sums, and the errors of right implementations.

use tch::{Kind, Tensor};

use super::largest_finite;
use crate::op::{Coverage, Expected, Part, Precision};

/// A size comes from a few random draws, so an element is treated as if it could be this many times larger.
const SPREAD: f64 = 4.0;
/// A true value is the f64 reference's own noise if it is under this many tolerances of f64.
const NOISE: f64 = 1024.0;
/// The binary exponents of an f64.
const EXPONENTS: usize = 2048;

pub struct Tolerance {
    truth: Vec<f64>,
    sizes: Vec<f64>,
    allowed: Vec<f64>,
    /// What sums are kept in.
    sums: Precision,
}

impl Tolerance {
    /// It allows nothing yet. `terms` may be empty. No element counts as smaller than `least`.
    pub fn new(truth: Vec<f64>, terms: &[f64], least: f64, sums: Precision) -> Self {
        let mut sizes: Vec<f64> = truth.iter().map(|&value| magnitude(value).max(least)).collect();
        for (size, &term) in sizes.iter_mut().zip(terms) {
            *size = size.max(magnitude(term));
        }
        Self { allowed: vec![0.0; truth.len()], truth, sizes, sums }
    }

    pub fn truth(&self) -> &[f64] {
        &self.truth
    }

    /// `share` of each element's size, or of `largest` if that is less.
    pub fn allow_relative(&mut self, share: f64, largest: f64) {
        for (allowed, size) in self.allowed.iter_mut().zip(&self.sizes) {
            *allowed += share * largest.min(SPREAD * size);
        }
    }

    pub fn allow_absolute(&mut self, amount: f64) {
        self.allowed.iter_mut().for_each(|allowed| *allowed += amount);
    }

    /// `errors` are those of right implementations, with a margin. One element's is a matter of luck, so each may err
    /// like any other that is not much larger, up to `most`.
    pub fn allow_errors(&mut self, errors: &[f64], most: f64) {
        let exponent = |size: f64| (size.to_bits() >> (f64::MANTISSA_DIGITS - 1)) as usize % EXPONENTS;
        let mut up_to = vec![0.0_f64; EXPONENTS];
        for (&size, &error) in self.sizes.iter().zip(errors) {
            let worst = &mut up_to[exponent(size)];
            *worst = worst.max(magnitude(error));
        }
        let mut worst = 0.0;
        for error in &mut up_to {
            worst = error.max(worst);
            *error = worst;
        }
        for (allowed, size) in self.allowed.iter_mut().zip(&self.sizes) {
            *allowed += (SPREAD * up_to[exponent(SPREAD * size)]).min(worst).min(most);
        }
    }

    /// `steps` may be empty. It is added where rounding can put an element on either side of a step.
    pub fn finish(self, name: &str, part: Part, values: &Tensor, kind: Kind, steps: &[f64]) -> Expected {
        let Self { truth, mut allowed, sums, .. } = self;
        let noise = (NOISE * Precision::F64.epsilon / sums.epsilon).min(1.0);
        let underflow = if Precision::of(kind).is_some() { sums.smallest_normal } else { 0.0 };
        let mut nonzero = 0;
        let mut blind = 0;
        for (index, (value, allowed)) in truth.iter().zip(&mut allowed).enumerate() {
            let is_zero = value.abs() <= noise * *allowed;
            *allowed += underflow + steps.get(index).unwrap_or(&0.0);
            nonzero += usize::from(!is_zero);
            blind += usize::from(!is_zero && value.abs() <= *allowed);
        }
        let coverage = match nonzero {
            0 if !truth.is_empty() => Coverage::Zero,
            _ if 2 * blind > nonzero => Coverage::ZerosWouldPass,
            _ => Coverage::Judged,
        };
        Expected { name: name.into(), part, values: values.shallow_clone(), kind, tolerances: allowed, coverage }
    }
}

impl Expected {
    /// Whether no element can be told from zero.
    pub fn is_lost_in_rounding(&self, truth: &[f64]) -> bool {
        truth.iter().zip(&self.tolerances).all(|(value, allowed)| value.abs() <= *allowed)
    }
}

/// Zero for what is not finite.
pub fn magnitude(value: f64) -> f64 {
    if value.is_finite() { value.abs() } else { 0.0 }
}

/// Of the finite magnitudes that are not zero; zero if there is none.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut magnitudes: Vec<f64> = values.into_iter().map(magnitude).filter(|&value| value > 0.0).collect();
    if magnitudes.is_empty() {
        return 0.0;
    }
    let place = (share * magnitudes.len() as f64) as usize;
    *magnitudes.select_nth_unstable_by(place, f64::total_cmp).1
}

/// How far each of `found` is from the truth, times `margin`.
pub fn errors(found: &[f64], truth: &[f64], margin: f64) -> Vec<f64> {
    found.iter().zip(truth).map(|(found, truth)| margin * magnitude(found - truth)).collect()
}

pub fn largest_of(values: &[f64]) -> f64 {
    largest_finite(values.iter().copied())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expected(truth: &[f64], own_errors: &[f64]) -> Expected {
        let mut tolerance = Tolerance::new(truth.into(), &[], 0.0, Precision::F32);
        tolerance.allow_relative(1e-6, largest_of(truth));
        tolerance.allow_errors(own_errors, f64::INFINITY);
        tolerance.finish("y", Part::Forward, &Tensor::from_slice(truth), Kind::Float, &[])
    }

    #[test]
    fn a_large_element_and_its_error_excuse_no_small_one() {
        let tolerances = expected(&[1.0, 2.0, 1e9], &[0.0, 1e-5, 32.0]).tolerances;
        assert!((4e-5..5e-5).contains(&tolerances[0]), "{tolerances:?}");
        assert_eq!(tolerances[2], 1e3 + 32.0);
    }

    #[test]
    fn true_zeros_do_not_count_as_elements_that_zeros_would_pass() {
        assert_eq!(expected(&[0.0, 0.0, 0.0, 1.0], &[]).coverage, Coverage::Judged);
        assert_eq!(expected(&[1e-50, 1e-60, 0.0, 1.0], &[]).coverage, Coverage::ZerosWouldPass);
        assert_eq!(expected(&[1e-16, -1e-16], &[1e-6, 1e-6]).coverage, Coverage::Zero);
    }
}
