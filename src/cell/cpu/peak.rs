//! Multiply-adds with no loads or stores: the ceiling that the kernels are measured against.

use std::hint::black_box;

use fearless_simd::prelude::*;

use super::simd::{Real, lanes, splat, vectorized};
use crate::cell::autograd;

/// Enough independent sums to hide the latency of two units, and few enough for 16 registers.
const CHAINS: usize = 12;
const ROUNDS: usize = 400_000;

pub fn run<T: Real, S: Simd>(simd: S) -> f64 {
    let threads = autograd::threads();
    autograd::parallel(threads, |_| {
        vectorized!(simd, {
            let half = black_box(splat::<T, S>(simd, 0.5));
            let mut sums = black_box([half; CHAINS]);
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    *sum = sum.mul_add(half, half);
                }
            }
            let finished = sums;
            black_box(finished);
        })
    });
    (2 * threads * ROUNDS * CHAINS * lanes::<T, S>()) as f64
}
