//! Forward for small batches: dot products along the rows of the weights, which are read once and in place.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    forward::Operands,
    gates::ForwardGates,
    simd::{MOST_LANES, Matrix, Real, Vector, for_row_tiles, has_many_registers, lanes, splat, vectorized},
};

/// Rows of weights in a tile.
const GROUP: usize = 4;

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
        for_row_tiles!(rows, if has_many_registers::<S>() { 4 } else { 2 }, |row, ROWS| {
            // SAFETY: the tile lies within the caller's rows and columns.
            unsafe { tile::<T, S, ROWS>(simd, operands, gates, row, column) }
        });
    }
}

/// Adds neighbouring lanes: `a`'s sums fill the low half and `b`'s the high. Folding as many
/// vectors as there are lanes, pair by pair, leaves each vector's total in its own lane.
#[inline(always)]
fn fold<T: Real, S: Simd>(a: Vector<T, S>, b: Vector<T, S>) -> Vector<T, S> {
    let (even, odd) = a.deinterleave(b);
    even + odd
}

#[inline(never)]
unsafe fn tile<T: Real, S: Simd, const ROWS: usize>(
    simd: S,
    operands: &Operands<T>,
    gates: &ForwardGates<T>,
    row: usize,
    column: usize,
) {
    vectorized!(simd, {
        let (lanes, state) = (lanes::<T, S>(), gates.state);
        let zero = splat::<T, S>(simd, 0.0);
        let mut products = [[zero; 3]; ROWS];
        for gate in 0..3 {
            let mut folded = [[zero; MOST_LANES / GROUP]; ROWS];
            for group in 0..lanes.min(state - column).div_ceil(GROUP) {
                let mut weights = [operands.weights; GROUP];
                for (index, weights) in weights.iter_mut().enumerate() {
                    // Lanes past the last column repeat it, and are never stored.
                    *weights = weights.at(gate * state + (column + group * GROUP + index).min(state - 1), 0);
                }
                let mut sums = [[zero; GROUP]; ROWS];
                // SAFETY: these rows of weights exist, and have `state` and then `features` elements.
                unsafe {
                    add_products(simd, &mut sums, operands.old_h.at(row, 0), weights, 0, state);
                    add_products(simd, &mut sums, operands.input.at(row, 0), weights, state, operands.features);
                }
                for (folded, [a, b, c, d]) in folded.iter_mut().zip(sums) {
                    let pair = fold::<T, S>(a, b);
                    folded[group] = if lanes == 2 { pair } else { fold::<T, S>(pair, fold::<T, S>(c, d)) };
                }
            }
            for (products, [a, b, c, d]) in products.iter_mut().zip(folded) {
                products[gate] = match lanes {
                    16 => fold::<T, S>(fold::<T, S>(a, b), fold::<T, S>(c, d)),
                    8 => fold::<T, S>(a, b),
                    _ => a,
                };
            }
        }
        // SAFETY: the caller vouches for these rows and columns.
        unsafe { gates.finish_rows(simd, row, column, &products) }
    })
}

#[inline(always)]
unsafe fn add_products<T: Real, S: Simd, const ROWS: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; GROUP]; ROWS],
    values: Matrix<T>,
    weights: [Matrix<T>; GROUP],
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

#[inline(always)]
unsafe fn add_vector<T: Real, S: Simd, const ROWS: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; GROUP]; ROWS],
    values: Matrix<T>,
    weights: [Matrix<T>; GROUP],
    weight_column: usize,
    count: usize,
) {
    let mut vectors = [splat::<T, S>(simd, 0.0); GROUP];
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
