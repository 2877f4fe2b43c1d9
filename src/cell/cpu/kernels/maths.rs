//! The gate functions on vectors, accurate to a few ulp. Each is computed from exp of a non-positive number, which
//! cannot overflow.

use super::simd::{Lanes, Real, Simd, Vector, splat};

const INVERSE_FACTORIALS: [f64; 14] = {
    let mut table = [1.0; 14];
    let mut index = 1;
    let mut factorial = 1.0;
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
    let unclamped = x;
    let x = x.if_below(smallest, smallest, x);
    // Adding this rounds to a whole number, and leaves it in the low bits as a biased exponent.
    let rounder = splat::<T, S>(simd, 1.5 * (1u64 << T::MANTISSA_BITS) as f64 + T::EXPONENT_BIAS);
    let shifted = x.mul_add(splat::<T, S>(simd, std::f64::consts::LOG2_E), rounder);
    let power = shifted - rounder;
    let scale = unclamped.if_below(smallest, splat::<T, S>(simd, 0.0), shifted.mantissa_as_exponent());
    let rest = power.mul_add(splat::<T, S>(simd, -T::LN_2[1]), power.mul_add(splat::<T, S>(simd, -T::LN_2[0]), x));
    // The terms from the square on, in pairs, which halves the chain of multiply-adds that wait for each other.
    let square = rest * rest;
    let mut series = rest;
    for pair in (1..=T::SERIES_DEGREE / 2).rev() {
        let odd = splat::<T, S>(simd, INVERSE_FACTORIALS[2 * pair + 1]);
        let terms = odd.mul_add(rest, splat::<T, S>(simd, INVERSE_FACTORIALS[2 * pair]));
        series = if pair == T::SERIES_DEGREE / 2 { terms } else { series.mul_add(square, terms) };
    }
    let rest_expm1 = series.mul_add(square, rest);
    (scale.mul_add(rest_expm1, scale), scale.mul_add(rest_expm1, scale - splat::<T, S>(simd, 1.0)))
}

/// Each of the three returns its value and its slope. No slope is found by subtracting, which would cancel.
#[inline(always)]
pub fn sigmoid<T: Real, S: Simd>(simd: S, x: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>) {
    let one = splat::<T, S>(simd, 1.0);
    let (decay, _) = exp_and_expm1::<T, S>(simd, x.copysign(splat::<T, S>(simd, -1.0)));
    let upper = one / (decay + one);
    let lower = decay * upper;
    (x.if_below(splat::<T, S>(simd, 0.0), lower, upper), lower * upper)
}

#[inline(always)]
pub fn elu<T: Real, S: Simd>(simd: S, x: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>) {
    let zero = splat::<T, S>(simd, 0.0);
    let (exp, expm1) = exp_and_expm1::<T, S>(simd, zero.if_below(x, zero, x));
    (zero.if_below(x, x, expm1), exp)
}

#[inline(always)]
pub fn tanh<T: Real, S: Simd>(simd: S, x: Vector<T, S>) -> (Vector<T, S>, Vector<T, S>) {
    let one = splat::<T, S>(simd, 1.0);
    let (exp, expm1) = exp_and_expm1::<T, S>(simd, (x + x).copysign(splat::<T, S>(simd, -1.0)));
    let inverse = one / (exp + one);
    ((expm1 * inverse).copysign(x), exp * splat::<T, S>(simd, 4.0) * (inverse * inverse))
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::{
        super::{
            simd::vectorized,
            testing::{Buffer, Element, for_each_set_and_type},
        },
        *,
    };

    fn sweep<T: Element, S: Simd>(simd: S) {
        let epsilon = 0.5_f64.powi(T::MANTISSA_BITS as i32);
        let first_lane = |vector| {
            let mut lane = Buffer::<T>::of(1, 1, |_, _| 0.0);
            // SAFETY: the buffer has one element.
            unsafe { lane.matrix().store::<S>(vector, 1) };
            lane.get(0, 0)
        };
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
                assert_relative_eq!(first_lane(value), expected.0, epsilon = 0.0, max_relative = 3.0 * epsilon);
                assert_relative_eq!(first_lane(slope), expected.1, epsilon = 0.0, max_relative = 5.0 * epsilon);
            }
        }
    }

    #[test]
    fn values_and_slopes_are_within_a_few_ulp() {
        for_each_set_and_type!(sweep);
    }
}
