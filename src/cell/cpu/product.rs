//! The register-blocked matrix product.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    scratch::with_scratch,
    simd::{MOST_LANES, Matrix, Real, Vector, for_row_tiles, has_many_registers, lanes, spilled, splat, vectorized},
};

/// A right operand of this size is read in place, however many rows use it.
const FITS_IN_L1_BYTES: usize = 16 << 10;
/// A shorter sum would be over before its target arrived.
const PREFETCH_TARGET_FROM_DEPTH: usize = 32;

/// A tile is 8 by 3 vectors in 32 registers, and 6 by 2 in 16. With none to spare, the compiler would spill sums.
const fn tile_rows<S: Simd>() -> usize {
    if has_many_registers::<S>() { 8 } else { 6 }
}

const fn tile_vectors<S: Simd>() -> usize {
    if has_many_registers::<S>() { 3 } else { 2 }
}

/// The operand whose elements are broadcast, so that it may be plain or transposed.
#[derive(Clone, Copy)]
pub struct Left<T> {
    rows: Matrix<T>,
    depth_stride: usize,
}

impl<T: Real> Left<T> {
    pub fn plain(rows: Matrix<T>) -> Self {
        Self { rows, depth_stride: 1 }
    }

    pub fn transposed(matrix: Matrix<T>) -> Self {
        Self { rows: Matrix { stride: 1, ..matrix }, depth_stride: matrix.stride }
    }

    /// Copies a tile of a transposed operand, whose long stride would map it to a few cache sets.
    unsafe fn gathered<const ROWS: usize>(self, depth: usize, room: *mut T) -> Self {
        for step in 0..depth {
            // The next tile but one starts a new cache line.
            self.at(2 * ROWS, step).rows.prefetch();
            // SAFETY: the caller vouches for `ROWS` adjacent elements at each step, and for room for them all.
            unsafe { self.at(0, step).rows.start.copy_to_nonoverlapping(room.add(step * ROWS), ROWS) }
        }
        Self::transposed(Matrix { start: room, stride: ROWS })
    }

    #[inline(always)]
    pub fn at(self, row: usize, depth: usize) -> Self {
        Self { rows: self.rows.at(row, depth * self.depth_stride), ..self }
    }
}

/// `sums += left * right`, for a tile held in registers. Each step also prefetches one row of
/// `ahead`, so that the next block arrives from memory while this one is multiplied.
///
/// # Safety
/// `left` has `ROWS` by `depth` elements, and `right` has `depth` rows of `VECTORS` whole vectors.
#[inline(always)]
unsafe fn accumulate<T: Real, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; VECTORS]; ROWS],
    left: Left<T>,
    right: Matrix<T>,
    depth: usize,
    ahead: Option<Matrix<T>>,
) {
    // SAFETY: each step is below `depth`.
    unsafe {
        if let Some(ahead) = ahead.filter(|_| ROWS >= 4) {
            for step in 0..depth {
                ahead.at(step, 0).prefetch();
                add_outer_product(simd, sums, left.at(0, step), right.at(step, 0));
            }
        } else if left.depth_stride == 1 {
            // One stride or the other is 1, and saying so takes the address arithmetic out of the loop.
            for step in 0..depth {
                add_outer_product(simd, sums, Left::plain(left.rows).at(0, step), right.at(step, 0));
            }
        } else {
            let columns = Matrix { stride: left.depth_stride, ..left.rows };
            for step in 0..depth {
                add_outer_product(simd, sums, Left::transposed(columns).at(0, step), right.at(step, 0));
            }
        }
    }
}

/// One step of [`accumulate`].
#[inline(always)]
pub unsafe fn add_outer_product<T: Real, S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    sums: &mut [[Vector<T, S>; VECTORS]; ROWS],
    left: Left<T>,
    right: Matrix<T>,
) {
    let lanes = lanes::<T, S>();
    let mut vectors = [splat::<T, S>(simd, 0.0); VECTORS];
    for (index, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller vouches for this row of `right`.
        *vector = unsafe { right.at(0, index * lanes).load(simd, lanes) };
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: the caller vouches for this column of `left`.
        let factor: Vector<T, S> = SimdBase::splat(simd, unsafe { left.at(row, 0).rows.start.read() });
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            *sum = factor.mul_add(vector, *sum);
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
        let panel_width = tile_vectors::<S>() * lanes::<T, S>();
        let block_depth = self.depth.div_ceil(self.depth.div_ceil(blocking.depth));
        let block_width = blocking.columns.next_multiple_of(panel_width);
        let right_bytes = self.depth * self.right.stride * size_of::<T>();
        let pack_all = self.rows >= blocking.pack_from_rows && right_bytes > FITS_IN_L1_BYTES;
        let left_room = (block_depth * tile_rows::<S>()).next_multiple_of(MOST_LANES);
        let right_room = block_depth * if pack_all { block_width } else { panel_width };
        with_scratch(left_room + right_room, |scratch: *mut T| {
            for column in (0..self.columns).step_by(block_width) {
                for start in (0..self.depth).step_by(block_depth) {
                    let block = Self {
                        columns: block_width.min(self.columns - column),
                        depth: block_depth.min(self.depth - start),
                        left: self.left.at(0, start),
                        right: self.right.at(start, column),
                        target: self.target.at(0, column),
                        add: self.add || start > 0,
                        ..self
                    };
                    let next = (pack_all && start + block_depth < self.depth).then(|| block.right.at(block_depth, 0));
                    // SAFETY: the block lies within the whole, and the scratch has room for what it packs.
                    unsafe { block.run_block(simd, [scratch, scratch.wrapping_add(left_room)], pack_all, next) }
                }
            }
        })
    }

    /// Row tiles go outermost, so that the target is written in long runs.
    unsafe fn run_block<S: Simd>(
        self,
        simd: S,
        [left_room, right_room]: [*mut T; 2],
        pack_all: bool,
        next: Option<Matrix<T>>,
    ) {
        let (lanes, width) = (lanes::<T, S>(), tile_vectors::<S>() * lanes::<T, S>());
        // A last panel that ends within a vector is always packed, so that the inner loop has no partial load.
        let first_packed = match (pack_all, self.columns % lanes) {
            (true, _) => 0,
            (false, 0) => self.columns,
            (false, _) => self.columns / width * width,
        };
        // SAFETY: each panel and tile lies within this block.
        unsafe {
            if first_packed < self.columns {
                self.pack(simd, first_packed..self.columns, right_room);
            }
            for_row_tiles!(0..self.rows, tile_rows::<S>(), |row, ROWS| {
                let mut left = self.left.at(row, 0);
                if pack_all && left.rows.stride == 1 && self.columns > width {
                    left = left.gathered::<ROWS>(self.depth, left_room);
                }
                // The first few row tiles each fetch one vector's width of the next block.
                let next = next.filter(|_| row / ROWS < tile_vectors::<S>()).map(|next| next.at(0, row / ROWS * lanes));
                let strip = Self { left, target: self.target.at(row, 0), ..self };
                strip.strip::<S, ROWS>(simd, first_packed, right_room, next);
            });
        }
    }

    #[inline(never)]
    unsafe fn pack<S: Simd>(&self, simd: S, columns: Range<usize>, scratch: *mut T) {
        vectorized!(simd, {
            let (lanes, width, this) = (lanes::<T, S>(), tile_vectors::<S>() * lanes::<T, S>(), *self);
            for step in 0..this.depth {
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

    /// The first rows of the product. The columns from `first_packed` on are read from `panels`.
    #[inline(never)]
    unsafe fn strip<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        first_packed: usize,
        panels: *mut T,
        next: Option<Matrix<T>>,
    ) {
        vectorized!(simd, {
            let (lanes, width) = (lanes::<T, S>(), tile_vectors::<S>() * lanes::<T, S>());
            let mut column = 0;
            while column < self.columns {
                let right = match column.checked_sub(first_packed) {
                    Some(offset) => Matrix { start: panels.wrapping_add(offset * self.depth), stride: width },
                    None => self.right.at(0, column),
                };
                let tile = Self { columns: self.columns - column, right, target: self.target.at(0, column), ..*self };
                let ahead = next.map(|next| next.at(0, column));
                // Few rows need wider tiles, to have enough sums to hide their latency. Panels are not that wide.
                let in_place = if first_packed == self.columns { tile.columns / lanes } else { 0 };
                // SAFETY: the tile lies within the strip.
                column += unsafe {
                    match tile.columns.div_ceil(lanes) {
                        _ if ROWS == 1 && in_place >= 8 => tile.tile::<S, ROWS, 8>(simd, None),
                        _ if ROWS <= 2 && in_place >= 4 => tile.tile::<S, ROWS, 4>(simd, None),
                        1 => tile.tile::<S, ROWS, 1>(simd, ahead),
                        3.. if tile_vectors::<S>() == 3 => tile.tile::<S, ROWS, 3>(simd, ahead),
                        _ => tile.tile::<S, ROWS, 2>(simd, ahead),
                    }
                };
            }
        })
    }

    /// The leading corner of the product. Returns its width.
    #[inline(always)]
    unsafe fn tile<S: Simd, const ROWS: usize, const VECTORS: usize>(self, simd: S, ahead: Option<Matrix<T>>) -> usize {
        let (lanes, target, columns) = (lanes::<T, S>(), self.target, self.columns);
        if self.depth >= PREFETCH_TARGET_FROM_DEPTH {
            for row in 0..ROWS {
                (0..VECTORS).for_each(|index| target.at(row, index * lanes).prefetch());
            }
        }
        let mut sums = [[splat::<T, S>(simd, 0.0); VECTORS]; ROWS];
        // SAFETY: the tile's rows exist, its panel has whole vectors, and writes stop at the last column.
        unsafe {
            accumulate(simd, &mut sums, self.left, self.right, self.depth, ahead);
            if columns < VECTORS * lanes {
                write_edge::<T, S>(simd, spilled(&sums).as_flattened(), VECTORS, target, columns, self.add);
                return columns;
            }
            for (row, sums) in sums.iter().enumerate() {
                for (index, &sum) in sums.iter().enumerate() {
                    let target = target.at(row, index * lanes);
                    target.store::<S>(if self.add { sum + target.load(simd, lanes) } else { sum }, lanes);
                }
            }
        }
        VECTORS * lanes
    }
}

/// Writes a tile of `width` vectors a row that ends within a vector. It is out of line and shared
/// by all tile sizes, since partial stores are long and would push the common path's sums out of registers.
#[inline(never)]
unsafe fn write_edge<T: Real, S: Simd>(
    simd: S,
    sums: &[Vector<T, S>],
    width: usize,
    target: Matrix<T>,
    columns: usize,
    add: bool,
) {
    vectorized!(simd, {
        for (row, sums) in sums.chunks_exact(width).enumerate() {
            for (index, &sum) in sums.iter().enumerate() {
                let column = index * lanes::<T, S>();
                let (target, count) = (target.at(row, column), columns - column);
                // SAFETY: the caller vouches for `columns` elements in each row.
                unsafe { target.store::<S>(if add { sum + target.load(simd, count) } else { sum }, count) }
            }
        }
    })
}

/// `target` = the sum of the rows of `terms`.
///
/// # Safety
/// `terms` is `rows` by `columns`, and this thread alone has that many columns of `target`.
#[inline(never)]
pub unsafe fn add_rows<T: Real, S: Simd>(simd: S, target: Matrix<T>, terms: Matrix<T>, rows: usize, columns: usize) {
    // A band of rows is walked across while it is in L1. Summing by bands also rounds less.
    const BAND: usize = 16;
    vectorized!(simd, {
        for first in (0..rows).step_by(BAND) {
            for column in (0..columns).step_by(lanes::<T, S>()) {
                let (target, count) = (target.at(0, column), columns - column);
                let mut sum = splat::<T, S>(simd, 0.0);
                // SAFETY: each access stops at the last column.
                unsafe {
                    for row in first..rows.min(first + BAND) {
                        sum += terms.at(row, column).load(simd, count);
                    }
                    target.store::<S>(if first == 0 { sum } else { sum + target.load(simd, count) }, count);
                }
            }
        }
    })
}
