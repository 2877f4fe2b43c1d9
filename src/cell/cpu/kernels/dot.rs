//! Forward for small batches: dot products along the rows of the weights, which are read once and in place.

use std::ops::Range;

use super::{
    gates::{Epilogue, GATES},
    gemm::row_tiles,
    matrix::Matrix,
    operands::Operands,
    scratch::with_scratch,
    simd::{Lanes, MOST_LANES, Real, Simd, Vector, lanes, splat, vectorized},
    stored::{Stored, with_format},
};

/// A register tile is MR batch rows by NR rows of weights.
const NR: usize = 4;

/// # Safety
/// The operands and the epilogue have these rows and state columns, and no other thread has them.
pub unsafe fn step<T: Real, S: Simd>(
    simd: S,
    operands: &Operands<T>,
    rows: Range<usize>,
    columns: Range<usize>,
    epilogue: &impl Epilogue<T>,
) {
    let lanes = lanes::<T, S>();
    with_scratch(rows.len(), GATES * lanes, |sums| {
        for column in columns.clone().step_by(lanes) {
            let width = lanes.min(columns.end - column);
            // SAFETY: each tile lies within the caller's rows and columns.
            unsafe {
                for gate in 0..GATES {
                    let weight_row = gate * operands.state + column;
                    for rows_of_tile in row_tiles(rows.clone(), if S::REGISTERS == 32 { 6 } else { 2 }) {
                        let tile = match rows_of_tile.len() {
                            1 => tile::<T, S, 1>,
                            3 if S::REGISTERS == 32 => tile::<T, S, 3>,
                            4 if S::REGISTERS == 32 => tile::<T, S, 4>,
                            5 if S::REGISTERS == 32 => tile::<T, S, 5>,
                            6 if S::REGISTERS == 32 => tile::<T, S, 6>,
                            _ => tile::<T, S, 2>,
                        };
                        let target = sums.at(rows_of_tile.start - rows.start, gate * lanes);
                        tile(simd, operands, rows_of_tile.start, weight_row, width, target);
                    }
                }
                epilogue.run(simd, rows.clone(), column..column + width, sums);
            }
        }
    })
}

/// Adds neighbouring lanes: `a`'s sums fill the low half and `b`'s the high. A tree of these over as
/// many vectors as there are lanes leaves each vector's total in its own lane.
#[inline(always)]
fn pairwise_add<T: Real, S: Simd>(a: Vector<T, S>, b: Vector<T, S>) -> Vector<T, S> {
    let (even, odd) = a.deinterleave(b);
    even + odd
}

/// The products of `MR` rows from `row` with `width` rows of the weights from `weight_row`, as one vector in each row of `target`.
///
/// # Safety
/// Those rows exist, `width` is from 1 to the lanes, and this thread alone has the target.
#[inline(never)]
unsafe fn tile<T: Real, S: Simd, const MR: usize>(
    simd: S,
    operands: &Operands<T>,
    row: usize,
    weight_row: usize,
    width: usize,
    target: Matrix<T>,
) {
    vectorized!(simd, {
        let lanes = lanes::<T, S>();
        let state = operands.state;
        let zero = splat::<T, S>(simd, 0.0);
        let mut reduced = [[zero; MOST_LANES / NR]; MR];
        for group in 0..width.div_ceil(NR) {
            let mut sums = [[zero; NR]; MR];
            with_format!(operands, {
                let mut weights = [operands.weights; NR];
                for (index, weights) in weights.iter_mut().enumerate() {
                    // Lanes past the last column repeat it, and are never stored.
                    *weights = weights.at(weight_row + (group * NR + index).min(width - 1), 0);
                }
                // SAFETY: these rows of weights exist, and have `state` and then `features` elements.
                unsafe {
                    micro_kernel(simd, &mut sums, operands.old_h.at(row, 0), weights, 0, state);
                    micro_kernel(simd, &mut sums, operands.input.at(row, 0), weights, state, operands.features);
                }
            });
            for (reduced, [a, b, c, d]) in reduced.iter_mut().zip(sums) {
                let pair = pairwise_add::<T, S>(a, b);
                reduced[group] = if lanes == 2 { pair } else { pairwise_add::<T, S>(pair, pairwise_add::<T, S>(c, d)) };
            }
        }
        for (row, [a, b, c, d]) in reduced.into_iter().enumerate() {
            let totals = match lanes {
                16 => pairwise_add::<T, S>(pairwise_add::<T, S>(a, b), pairwise_add::<T, S>(c, d)),
                8 => pairwise_add::<T, S>(a, b),
                _ => a,
            };
            // SAFETY: the caller vouches for the target.
            unsafe { target.at(row, 0).store::<S>(totals, lanes) }
        }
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
    values: Stored<T>,
    weights: [Stored<T>; NR],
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
    values: Stored<T>,
    weights: [Stored<T>; NR],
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

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{Element, assert_step_is_right, for_each_set_and_type},
        *,
    };

    #[test]
    fn a_step_is_right_at_every_tile_size() {
        fn test<T: Element, S: Simd>(simd: S) {
            // SAFETY: these are all the rows and columns of the test's buffers.
            assert_step_is_right::<T>(|operands, batch, gates| unsafe {
                step(simd, operands, 0..batch, 0..gates.state, gates)
            });
        }
        for_each_set_and_type!(test);
    }
}
