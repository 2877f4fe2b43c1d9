//! Forward for small batches: dot products along the rows of the weights, which are read once and in place.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    forward::Operands,
    gates::ForwardGates,
    matrix::Matrix,
    simd::{MOST_LANES, Real, Vector, for_row_tiles, has_many_registers, lanes, splat, vectorized},
};

/// A register tile is MR batch rows by NR rows of weights.
const NR: usize = 4;

/// # Safety
/// The operands and gates have these rows and state columns, and no other thread has them.
pub unsafe fn step<T: Real, S: Simd>(
    simd: S,
    operands: &Operands<T>,
    gates: &ForwardGates<T>,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    for column in columns.step_by(lanes::<T, S>()) {
        for_row_tiles!(rows, if has_many_registers::<S>() { 4 } else { 2 }, |row, MR| {
            // SAFETY: the tile lies within the caller's rows and columns.
            unsafe { tile::<T, S, MR>(simd, operands, gates, row, column) }
        });
    }
}

/// Adds neighbouring lanes: `a`'s sums fill the low half and `b`'s the high. A tree of these over as
/// many vectors as there are lanes leaves each vector's total in its own lane.
#[inline(always)]
fn pairwise_add<T: Real, S: Simd>(a: Vector<T, S>, b: Vector<T, S>) -> Vector<T, S> {
    let (even, odd) = a.deinterleave(b);
    even + odd
}

/// One vector of state columns in `MR` rows.
///
/// # Safety
/// As for [`step`], for those rows and columns.
#[inline(never)]
unsafe fn tile<T: Real, S: Simd, const MR: usize>(
    simd: S,
    operands: &Operands<T>,
    gates: &ForwardGates<T>,
    row: usize,
    column: usize,
) {
    vectorized!(simd, {
        let (lanes, state) = (lanes::<T, S>(), gates.state);
        let zero = splat::<T, S>(simd, 0.0);
        let mut products = [[zero; 3]; MR];
        for gate in 0..3 {
            let mut reduced = [[zero; MOST_LANES / NR]; MR];
            for group in 0..lanes.min(state - column).div_ceil(NR) {
                let mut weights = [operands.weights; NR];
                for (index, weights) in weights.iter_mut().enumerate() {
                    // Lanes past the last column repeat it, and are never stored.
                    *weights = weights.at(gate * state + (column + group * NR + index).min(state - 1), 0);
                }
                let mut sums = [[zero; NR]; MR];
                // SAFETY: these rows of weights exist, and have `state` and then `features` elements.
                unsafe {
                    micro_kernel(simd, &mut sums, operands.old_h.at(row, 0), weights, 0, state);
                    micro_kernel(simd, &mut sums, operands.input.at(row, 0), weights, state, operands.features);
                }
                for (reduced, [a, b, c, d]) in reduced.iter_mut().zip(sums) {
                    let pair = pairwise_add::<T, S>(a, b);
                    reduced[group] =
                        if lanes == 2 { pair } else { pairwise_add::<T, S>(pair, pairwise_add::<T, S>(c, d)) };
                }
            }
            for (products, [a, b, c, d]) in products.iter_mut().zip(reduced) {
                products[gate] = match lanes {
                    16 => pairwise_add::<T, S>(pairwise_add::<T, S>(a, b), pairwise_add::<T, S>(c, d)),
                    8 => pairwise_add::<T, S>(a, b),
                    _ => a,
                };
            }
        }
        // SAFETY: the caller vouches for these rows and columns.
        unsafe { gates.epilogue_rows(simd, row, column, &products) }
    })
}

/// Adds to each sum, lane by lane, the products of a row of `values` and a row of `weights`.
///
/// # Safety
/// `values` is `MR` by `length`, and each row of `weights` has `length` elements from `weight_offset`.
#[inline(always)]
unsafe fn micro_kernel<T: Real, S: Simd, const MR: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; NR]; MR],
    values: Matrix<T>,
    weights: [Matrix<T>; NR],
    weight_offset: usize,
    length: usize,
) {
    let lanes = lanes::<T, S>();
    let whole = length / lanes * lanes;
    // SAFETY: each load stops at `length`.
    unsafe {
        for start in (0..whole).step_by(lanes) {
            add_vector(simd, sums, values.at(0, start), weights, weight_offset + start, lanes);
        }
        if whole < length {
            add_vector(simd, sums, values.at(0, whole), weights, weight_offset + whole, length - whole);
        }
    }
}

/// # Safety
/// As for [`micro_kernel`], with `count` elements, at most a vector of them.
#[inline(always)]
unsafe fn add_vector<T: Real, S: Simd, const MR: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; NR]; MR],
    values: Matrix<T>,
    weights: [Matrix<T>; NR],
    weight_column: usize,
    count: usize,
) {
    let mut vectors = [splat::<T, S>(simd, 0.0); NR];
    for (vector, weights) in vectors.iter_mut().zip(weights) {
        // SAFETY: the caller vouches for `count` elements.
        *vector = unsafe { weights.at(0, weight_column).load(simd, count) };
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: as above.
        let value = unsafe { values.at(row, 0).load(simd, count) };
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            *sum = value.mul_add(vector, *sum);
        }
    }
}
