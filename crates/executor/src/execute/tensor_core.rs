//! How tensor cores add up a dot product.
//!
//! The rule is from F. A. Khattak and M. Mikaitis, "Accurate Models of NVIDIA Tensor Cores". Products are exact. They
//! and the addend are cut toward zero at a fixed distance below the largest one's exponent, and then added exactly.

use super::rounding::{Exact, Format, Rounding, power_of_two};

#[derive(Debug, Clone, Copy)]
pub struct TensorCore {
    factors: Format,
    sum: Format,
    /// Products that are added at once.
    width: usize,
    /// Bits that are kept below an f32's last.
    extra_bits: i32,
}

impl TensorCore {
    /// Cards before sm_90 get the A100's rule.
    pub fn new(architecture: u32, factors: Format, sum: Format) -> Self {
        let (width, extra_bits) = if architecture >= 90 { (16, 2) } else { (8, 1) };
        Self { factors, sum, width: if factors == Format::Tf32 { width / 2 } else { width }, extra_bits }
    }

    pub fn dot(self, a: &[f64], b: &[f64], addend: f64) -> f64 {
        if self.factors == Format::F64 {
            return a.iter().zip(b).fold(addend, |sum, (a, b)| a.mul_add(*b, sum));
        }
        a.chunks(self.width).zip(b.chunks(self.width)).fold(addend, |sum, (a, b)| self.add_at_once(a, b, sum))
    }

    fn add_at_once(self, a: &[f64], b: &[f64], addend: f64) -> f64 {
        let exponent =
            |value: f64, format: Format| ((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).max(format.least_exponent());
        let mut largest = if addend == 0.0 { i32::MIN } else { exponent(addend, self.sum) };
        let mut plain_sum = addend;
        for (&a, &b) in a.iter().zip(b) {
            plain_sum += a * b;
            if a * b != 0.0 {
                largest = largest.max(exponent(a, self.factors) + exponent(b, self.factors));
            }
        }
        if !plain_sum.is_finite() || largest == i32::MIN {
            return plain_sum;
        }
        let unit = largest - Format::F32.fraction_bits() - self.extra_bits;
        let scale = power_of_two(-unit);
        let units: i64 = a.iter().zip(b).map(|(a, b)| a * b).chain([addend]).map(|term| (term * scale) as i64).sum();
        let Some(exact) = Exact::scaled(units.into(), unit) else { return 0.0 };
        let nearest = exact.round(self.sum, Rounding::Nearest);
        if self.sum == Format::F16 || nearest.is_infinite() { nearest } else { exact.round(self.sum, Rounding::Zero) }
    }
}
