//! Multiply-adds with no loads or stores: the ceiling that the kernels are measured against.

use std::hint::black_box;

use super::kernels::simd::{Lanes, Real, Simd, lanes, spilled, splat, vectorized};
use crate::torch;

/// Enough independent sums to hide the latency of two units, and few enough for 16 registers.
const CHAINS: usize = 12;
const ROUNDS: usize = 400_000;

pub fn run<T: Real, S: Simd>(simd: S) -> f64 {
    let threads = torch::threads();
    torch::parallel(threads, |_| {
        vectorized!(simd, {
            let half = black_box(splat::<T, S>(simd, 0.5));
            let mut sums = [(); CHAINS].map(|()| black_box(half));
            for _ in 0..ROUNDS {
                for sum in &mut sums {
                    *sum = sum.mul_add(half, half);
                }
            }
            black_box(spilled(&[sums]));
        })
    });
    (2 * threads * ROUNDS * CHAINS * lanes::<T, S>()) as f64
}
