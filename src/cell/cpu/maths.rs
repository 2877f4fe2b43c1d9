//! The gate functions on vectors, accurate to a few ulp. Each is computed from exp of a non-positive number, which
//! cannot overflow.

use fearless_simd::prelude::*;

use super::simd::{Real, Vector, splat};

const INVERSE_FACTORIALS: [f64; 14] = {
    let (mut table, mut index, mut factorial) = ([1.0; 14], 1, 1.0);
    while index < table.len() {
        factorial *= index as f64;
        table[index] = 1.0 / factorial;
        index += 1;
    }
    table
};

/// exp and expm1 of `x <= 0`. NaN stays NaN, and a subnormal result becomes 0.
#[inline(always)]
fn exp_and_expm1<T: Real, S: Simd>(simd: S, x: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>) {
    let smallest = splat::<T, S>(simd, T::SMALLEST_EXP_ARGUMENT);
    let underflows = x.simd_lt(smallest);
    let x = underflows.select(smallest, x);
    // Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
    let rounder = splat::<T, S>(simd, 1.5 * (1u64 << T::MANTISSA_BITS) as f64 + T::EXPONENT_BIAS);
    let shifted = x.mul_add(splat::<T, S>(simd, std::f64::consts::LOG2_E), rounder);
    let power = shifted - rounder;
    let scale =
        underflows.select(splat::<T, S>(simd, 0.0), SimdFloat::from_bits(shifted.to_bits() << T::MANTISSA_BITS));
    let rest = power.mul_add(splat::<T, S>(simd, -T::LN_2[1]), power.mul_add(splat::<T, S>(simd, -T::LN_2[0]), x));
    let mut series = splat::<T, S>(simd, INVERSE_FACTORIALS[T::SERIES_DEGREE]);
    for &coefficient in INVERSE_FACTORIALS[2..T::SERIES_DEGREE].iter().rev() {
        series = series.mul_add(rest, splat::<T, S>(simd, coefficient));
    }
    let rest_expm1 = series.mul_add(rest * rest, rest);
    (scale.mul_add(rest_expm1, scale), scale.mul_add(rest_expm1, scale - T::of(1.0)))
}

/// Each of the three returns its value and its slope. No slope is found by subtracting, which would cancel.
#[inline(always)]
pub fn sigmoid<T: Real, S: Simd>(simd: S, x: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>) {
    let (decay, _) = exp_and_expm1::<T, S>(simd, -x.abs());
    let upper = splat::<T, S>(simd, 1.0) / (decay + T::of(1.0));
    let lower = decay * upper;
    (x.simd_lt(splat::<T, S>(simd, 0.0)).select(lower, upper), lower * upper)
}

#[inline(always)]
pub fn elu<T: Real, S: Simd>(simd: S, x: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>) {
    let zero = splat::<T, S>(simd, 0.0);
    let positive = x.simd_gt(zero);
    let (exp, expm1) = exp_and_expm1::<T, S>(simd, positive.select(zero, x));
    (positive.select(x, expm1), exp)
}

#[inline(always)]
pub fn tanh<T: Real, S: Simd>(simd: S, x: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>) {
    let (exp, expm1) = exp_and_expm1::<T, S>(simd, x.abs() * T::of(-2.0));
    let inverse = splat::<T, S>(simd, 1.0) / (exp + T::of(1.0));
    ((expm1 * inverse).copysign(x), exp * T::of(4.0) * (inverse * inverse))
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;
    use fearless_simd::prelude::*;

    use super::{
        super::{InstructionSet, simd::vectorized},
        *,
    };

    fn sweep<T: Real + Into<f64>, S: Simd>(simd: S, epsilon: f64) {
        let magnitudes = (0..20_000).map(|step| 1e-12 * 1.001_56_f64.powi(step));
        for x in magnitudes.flat_map(|x| [x, -x]).map(|x| T::of(x).into()) {
            let found = vectorized!(simd, {
                let x = splat::<T, S>(simd, x);
                [sigmoid::<T, S>(simd, x), elu::<T, S>(simd, x), tanh::<T, S>(simd, x)]
            });
            let expected = [
                (1.0 / (1.0 + (-x).exp()), 0.25 / (x / 2.0).cosh().powi(2)),
                if x > 0.0 { (x, 1.0) } else { (x.exp_m1(), x.exp()) },
                (x.tanh(), x.cosh().powi(-2)),
            ];
            for ((value, slope), expected) in found.into_iter().zip(expected) {
                assert_relative_eq!(value[0].into(), expected.0, epsilon = 0.0, max_relative = 3.0 * epsilon);
                assert_relative_eq!(slope[0].into(), expected.1, epsilon = 0.0, max_relative = 5.0 * epsilon);
            }
        }
    }

    #[test]
    fn values_and_slopes_are_within_a_few_ulp_at_every_level() {
        for (_, set) in InstructionSet::available() {
            with_simd!(set, |simd| {
                sweep::<f32, _>(simd, f32::EPSILON.into());
                sweep::<f64, _>(simd, f64::EPSILON);
            });
        }
    }
}
