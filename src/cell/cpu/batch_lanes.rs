//! Forward for batches that pack a vector. The batch is packed so that each lane holds one row, which
//! is less work than packing the weights. The weights are read in place, and broadcast an element at a time.

use std::{mem::MaybeUninit, ops::Range};

use fearless_simd::prelude::*;

use super::{
    forward::Operands,
    gates::ForwardGates,
    matrix::Matrix,
    scratch::with_scratch,
    simd::{MOST_LANES, Real, Vector, lanes, splat, vectorized},
    transpose,
};

/// Vectors of batch rows in a block. With the three gates of two state columns, a tile is 12 registers.
const VECTORS: usize = 2;
const COLUMNS: usize = 2;

/// # Safety
/// The operands and gates have these rows and state columns, and no other thread has them.
pub unsafe fn step<T: Real, S: Simd>(
    simd: S,
    operands: &Operands<T>,
    gates: &ForwardGates<T>,
    rows: Range<usize>,
    columns: Range<usize>,
) {
    let (lanes, state) = (lanes::<T, S>(), gates.state);
    let (height, depth) = (VECTORS * lanes, state + operands.features);
    with_scratch(rows.len().next_multiple_of(height), depth, |scratch| {
        let blocks = rows.clone().step_by(height).map(|first| Block {
            rows: first..rows.end.min(first + height),
            values: scratch.at(first - rows.start, 0).with_stride(height),
            depth,
        });
        // SAFETY: each block has its own `depth` rows of this thread's scratch, and lies within the caller's rows.
        unsafe {
            blocks.clone().for_each(|block| block.pack(simd, operands, state));
            for column in columns.step_by(lanes) {
                blocks.clone().for_each(|block| block.step(simd, operands.weights, gates, column));
            }
        }
    })
}

/// Some rows of `[old_h, input]`, transposed.
struct Block<T> {
    rows: Range<usize>,
    values: Matrix<T>,
    depth: usize,
}

impl<T: Real> Block<T> {
    /// Each vector's first row in the batch, its first lane in the block, and how many rows it holds.
    fn vectors(&self, lanes: usize) -> impl Iterator<Item = (usize, usize, usize)> {
        self.rows.clone().step_by(lanes).map(move |row| (row, row - self.rows.start, lanes.min(self.rows.end - row)))
    }

    /// # Safety
    /// The operands have the block's rows, and this thread alone has the `depth` rows of `values`.
    unsafe fn pack<S: Simd>(&self, simd: S, operands: &Operands<T>, state: usize) {
        for (row, lane, count) in self.vectors(lanes::<T, S>()) {
            // SAFETY: the caller vouches for these rows.
            unsafe {
                transpose::strip(simd, operands.old_h.at(row, 0), self.values.at(0, lane), count, state);
                transpose::strip(
                    simd,
                    operands.input.at(row, 0),
                    self.values.at(state, lane),
                    count,
                    operands.features,
                );
            }
        }
    }

    /// One step of one vector of state columns.
    ///
    /// # Safety
    /// The block is packed, the gates have its rows and this column, and no other thread has those elements.
    unsafe fn step<S: Simd>(&self, simd: S, weights: Matrix<T>, gates: &ForwardGates<T>, column: usize) {
        let (lanes, state) = (lanes::<T, S>(), gates.state);
        let width = lanes.min(state - column);
        let mut by_gate = MaybeUninit::<[[[Vector<T, S>; VECTORS]; MOST_LANES]; 3]>::uninit();
        let by_gate = Matrix::<T>::new(by_gate.as_mut_ptr().cast(), 3 * MOST_LANES * VECTORS * lanes, VECTORS * lanes);
        let mut by_row = MaybeUninit::<[[Vector<T, S>; 3]; MOST_LANES]>::uninit();
        let by_row = Matrix::<T>::new(by_row.as_mut_ptr().cast(), MOST_LANES * 3 * lanes, 3 * lanes);
        // SAFETY: the rows of weights exist. Only what was written of the two arrays is read.
        unsafe {
            for offset in (0..width).step_by(COLUMNS) {
                // A column past the last repeats it, and is never read.
                let pair = [offset, (offset + 1).min(width - 1)].map(|offset| weights.at(column + offset, 0));
                if self.rows.len() > lanes {
                    self.micro_kernel::<S, VECTORS>(simd, pair, state, by_gate.at(offset, 0));
                } else {
                    self.micro_kernel::<S, 1>(simd, pair, state, by_gate.at(offset, 0));
                }
            }
            for (row, lane, count) in self.vectors(lanes) {
                for gate in 0..3 {
                    transpose::strip(
                        simd,
                        by_gate.at(gate * MOST_LANES, lane),
                        by_row.at(0, gate * lanes),
                        width,
                        lanes,
                    );
                }
                let products = std::slice::from_raw_parts(by_row.address(count * 3 * lanes).cast(), count);
                gates.epilogue_rows(simd, row, column, products);
            }
        }
    }

    /// The three gates' products of `COLUMNS` state columns, for the block's first `USED` vectors of rows.
    ///
    /// # Safety
    /// Those vectors are packed. Each of `weights` is a row of the first gate, and `target` has `COLUMNS` rows for each
    /// gate, `MOST_LANES` rows apart.
    #[inline(never)]
    unsafe fn micro_kernel<S: Simd, const USED: usize>(
        &self,
        simd: S,
        weights: [Matrix<T>; COLUMNS],
        state: usize,
        target: Matrix<T>,
    ) {
        vectorized!(simd, {
            let (lanes, depth) = (lanes::<T, S>(), self.depth);
            let values = self.values.with_stride(VECTORS * lanes);
            let zero = splat::<T, S>(simd, 0.0);
            let mut sums = [[zero; USED]; 3 * COLUMNS];
            // SAFETY: the block's first `USED` vectors are packed, and the target has room for them in each gate.
            unsafe {
                for step in 0..depth {
                    let mut vectors = [zero; USED];
                    for (index, vector) in vectors.iter_mut().enumerate() {
                        *vector = values.at(step, index * lanes).load(simd, lanes);
                    }
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let weight = weights[row % COLUMNS].at(row / COLUMNS * state, step).read();
                        let factor: Vector<T, S> = SimdBase::splat(simd, weight);
                        for (sum, vector) in sums.iter_mut().zip(vectors) {
                            *sum = factor.mul_add(vector, *sum);
                        }
                    }
                }
                for (row, sums) in sums.iter().enumerate() {
                    for (index, &sum) in sums.iter().enumerate() {
                        target.at(row / COLUMNS * MOST_LANES + row % COLUMNS, index * lanes).store::<S>(sum, lanes);
                    }
                }
            }
        })
    }
}
