//! The register-blocked matrix product.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    scratch::with_scratch,
    simd::{Matrix, Real, Vector, for_row_tiles, has_many_registers, lanes, splat, vectorized},
};

/// Vectors in a tile's row. With 8 rows that is 24 of 32 registers, and with 4 it is 12 of 16.
pub const TILE_VECTORS: usize = 3;

pub const fn tile_rows<S: Simd>() -> usize {
    if has_many_registers::<S>() { 8 } else { 4 }
}

/// The operand whose elements are broadcast, so that it may have any layout.
#[derive(Clone, Copy)]
pub struct Left<T> {
    pub rows: Matrix<T>,
    pub depth_stride: usize,
}

impl<T: Real> Left<T> {
    pub fn plain(rows: Matrix<T>) -> Self {
        Self { rows, depth_stride: 1 }
    }

    pub fn transposed(matrix: Matrix<T>) -> Self {
        Self { rows: Matrix { stride: 1, ..matrix }, depth_stride: matrix.stride }
    }

    #[inline(always)]
    pub fn at(self, row: usize, depth: usize) -> Self {
        Self { rows: self.rows.at(row, depth * self.depth_stride), ..self }
    }
}

/// `sums += left * right`, for a tile held in registers.
///
/// # Safety
/// `left` has `ROWS` by `depth` elements, and `right` has `depth` rows of `VECTORS` whole vectors.
#[inline(always)]
pub unsafe fn accumulate<T: Real, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; VECTORS]; ROWS],
    left: Left<T>,
    right: Matrix<T>,
    depth: usize,
) {
    let lanes = lanes::<T, S>();
    for step in 0..depth {
        let mut vectors = [splat::<T, S>(simd, 0.0); VECTORS];
        for (index, vector) in vectors.iter_mut().enumerate() {
            // SAFETY: within the rows of `right` that the caller vouches for.
            *vector = unsafe { right.at(step, index * lanes).load(simd, lanes) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: within the elements of `left` that the caller vouches for.
            let factor: Vector<T, S> = SimdBase::splat(simd, unsafe { left.at(row, step).rows.start.read() });
            for (sum, vector) in sums.iter_mut().zip(vectors) {
                *sum = factor.mul_add(vector, *sum);
            }
        }
    }
}

/// How a product is cut so that its right operand stays in L2.
#[derive(Debug, Clone, Copy)]
pub struct Blocking {
    pub depth: usize,
    pub columns: usize,
    /// From this many rows on, copying the right operand into panels pays.
    pub pack_from_rows: usize,
}

/// `target = left * right`, or `+=` with `add`.
#[derive(Clone, Copy)]
pub struct Product<T> {
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    pub left: Left<T>,
    pub right: Matrix<T>,
    pub target: Matrix<T>,
    pub add: bool,
}

impl<T: Real> Product<T> {
    /// # Safety
    /// The three matrices have the stated sizes, `depth` is not 0, and no other thread uses `target`.
    #[inline(never)]
    pub unsafe fn run<S: Simd>(self, simd: S, blocking: Blocking) {
        let panel_width = TILE_VECTORS * lanes::<T, S>();
        let block_depth = self.depth.div_ceil(self.depth.div_ceil(blocking.depth));
        let block_width = blocking.columns.next_multiple_of(panel_width);
        let pack_all = self.rows >= blocking.pack_from_rows;
        let room = block_depth * if pack_all { block_width } else { panel_width };
        with_scratch(room, |scratch| {
            for start in (0..self.depth).step_by(block_depth) {
                for column in (0..self.columns).step_by(block_width) {
                    let block = Self {
                        columns: block_width.min(self.columns - column),
                        depth: block_depth.min(self.depth - start),
                        left: self.left.at(0, start),
                        right: self.right.at(start, column),
                        target: self.target.at(0, column),
                        add: self.add || start > 0,
                        ..self
                    };
                    // SAFETY: the block lies within the whole, and the scratch has room for what it packs.
                    unsafe { block.run_block(simd, scratch, pack_all) }
                }
            }
        })
    }

    /// Row tiles go outermost, so that the target is written in long runs.
    unsafe fn run_block<S: Simd>(self, simd: S, scratch: *mut T, pack_all: bool) {
        let (lanes, width) = (lanes::<T, S>(), TILE_VECTORS * lanes::<T, S>());
        // A last panel that ends within a vector is always packed, so that the inner loop has no partial load.
        let first_packed = match (pack_all, self.columns % lanes) {
            (true, _) => 0,
            (false, 0) => self.columns,
            (false, _) => self.columns / width * width,
        };
        let panel = |column: usize| match column.checked_sub(first_packed) {
            Some(offset) => Matrix { start: scratch.wrapping_add(offset * self.depth), stride: width },
            None => self.right.at(0, column),
        };
        // SAFETY: each panel and tile lies within this block.
        unsafe {
            self.pack(simd, first_packed..self.columns, scratch);
            for_row_tiles!(0..self.rows, tile_rows::<S>(), |row, ROWS| {
                for column in (0..self.columns).step_by(width) {
                    match (self.columns - column).div_ceil(lanes) {
                        1 => self.tile::<S, ROWS, 1>(simd, row, column, panel(column)),
                        2 => self.tile::<S, ROWS, 2>(simd, row, column, panel(column)),
                        _ => self.tile::<S, ROWS, TILE_VECTORS>(simd, row, column, panel(column)),
                    }
                }
            });
        }
    }

    #[inline(never)]
    unsafe fn pack<S: Simd>(&self, simd: S, columns: Range<usize>, scratch: *mut T) {
        let (lanes, width, this) = (lanes::<T, S>(), TILE_VECTORS * lanes::<T, S>(), *self);
        vectorized!(simd, {
            for step in 0..if columns.is_empty() { 0 } else { this.depth } {
                let mut panel = Matrix { start: scratch, stride: width }.at(step, 0);
                for first in columns.clone().step_by(width) {
                    for column in (first..columns.end.min(first + width)).step_by(lanes) {
                        // SAFETY: the load stops at the last column, and each panel has `depth` whole rows.
                        unsafe {
                            let vector = this.right.at(step, column).load(simd, columns.end - column);
                            panel.at(0, column - first).store::<S>(vector, lanes);
                        }
                    }
                    panel = panel.at(this.depth, 0);
                }
            }
        })
    }

    #[inline(never)]
    unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        row: usize,
        column: usize,
        panel: Matrix<T>,
    ) {
        let lanes = lanes::<T, S>();
        vectorized!(simd, {
            let (target, columns) = (self.target.at(row, column), self.columns - column);
            let mut sums = [[splat::<T, S>(simd, 0.0); VECTORS]; ROWS];
            // SAFETY: the tile's rows exist, its panel has whole vectors, and writes stop at the last column.
            unsafe {
                accumulate(simd, &mut sums, self.left.at(row, 0), panel, self.depth);
                match (columns >= VECTORS * lanes, self.add) {
                    (true, false) => write_tile::<T, S, ROWS, VECTORS>(simd, sums, target, VECTORS * lanes, false),
                    (true, true) => write_tile::<T, S, ROWS, VECTORS>(simd, sums, target, VECTORS * lanes, true),
                    (false, add) => write_edge::<T, S, ROWS, VECTORS>(simd, sums, target, columns, add),
                }
            }
        })
    }
}

#[inline(always)]
unsafe fn write_tile<T: Real, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: [[Vector<T, S>; VECTORS]; ROWS],
    target: Matrix<T>,
    columns: usize,
    add: bool,
) {
    for (row, sums) in sums.iter().enumerate() {
        for (index, &sum) in sums.iter().enumerate() {
            let column = index * lanes::<T, S>();
            let (target, count) = (target.at(row, column), columns - column);
            // SAFETY: the caller vouches for `columns` elements in each row.
            unsafe { target.store::<S>(if add { sum + target.load(simd, count) } else { sum }, count) }
        }
    }
}

/// Out of line, so that partial stores do not push the common path's sums out of registers.
#[inline(never)]
unsafe fn write_edge<T: Real, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: [[Vector<T, S>; VECTORS]; ROWS],
    target: Matrix<T>,
    columns: usize,
    add: bool,
) {
    // SAFETY: the caller's promise is passed on.
    vectorized!(simd, unsafe { write_tile::<T, S, ROWS, VECTORS>(simd, sums, target, columns, add) })
}

/// `target` = the sum of `count` matrices that lie one after another from `first`, each `rows` by `columns`.
///
/// # Safety
/// Those matrices exist, and no other thread uses `target`.
#[inline(never)]
pub unsafe fn add_up<T: Real, S: Simd>(
    simd: S,
    target: Matrix<T>,
    first: Matrix<T>,
    count: usize,
    rows: usize,
    columns: usize,
) {
    vectorized!(simd, {
        for row in 0..rows {
            for column in (0..columns).step_by(lanes::<T, S>()) {
                let mut sum = splat::<T, S>(simd, 0.0);
                // SAFETY: each access stops at the last column.
                unsafe {
                    for index in 0..count {
                        sum += first.at(index * rows + row, column).load(simd, columns - column);
                    }
                    target.at(row, column).store::<S>(sum, columns - column);
                }
            }
        }
    })
}
