//! GEMM, blocked as in BLIS. C is `m` by `n`, and each of its elements is a sum of `k` products.
//!
//! B is cut into blocks of KC rows by NC columns that stay in L2, and each block into micro-panels of NR columns. The
//! micro-kernel multiplies MR rows of A by one micro-panel, with its MR by NR tile of C in registers. An operand is
//! packed, which is to say copied into the order in which it is read, only where that is faster than reading it in place.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::{
    matrix::Matrix,
    scratch::with_scratch,
    simd::{MOST_LANES, Real, Vector, for_row_tiles, has_many_registers, lanes, spilled, splat, vectorized},
};

/// A B of up to this size is read in place, however many rows of A it multiplies.
const FITS_IN_L1_BYTES: usize = 16 << 10;
/// With a smaller `k`, the micro-kernel would finish before its prefetch of C did.
const PREFETCH_C_FROM_K: usize = 32;

/// The largest MR. A tile is 8 rows by 3 vectors with 32 registers, and 6 by 2 with 16. That leaves a few registers for
/// A and B, without which the compiler would spill the accumulators.
const fn mr<S: Simd>() -> usize {
    if has_many_registers::<S>() { 8 } else { 6 }
}

/// NR, in vectors.
const fn nr_vectors<S: Simd>() -> usize {
    if has_many_registers::<S>() { 3 } else { 2 }
}

const fn nr<T: Real, S: Simd>() -> usize {
    nr_vectors::<S>() * lanes::<T, S>()
}

/// The operand A. Its elements are read one at a time and broadcast, so it may be row-major or transposed.
#[derive(Clone, Copy)]
pub struct OperandA<T> {
    rows: Matrix<T>,
    column_stride: usize,
}

impl<T: Real> OperandA<T> {
    pub fn row_major(rows: Matrix<T>) -> Self {
        Self { rows, column_stride: 1 }
    }

    pub fn transposed(matrix: Matrix<T>) -> Self {
        Self { rows: matrix.with_stride(1), column_stride: matrix.stride }
    }

    /// Packs `MR` rows of a transposed A. In place, their columns are a long stride apart, and so would compete for a
    /// few cache sets.
    ///
    /// # Safety
    /// A is transposed and has `MR` by `k` elements, and this thread alone has as many in `packed`.
    unsafe fn pack<const MR: usize>(self, k: usize, packed: Matrix<T>) -> Self {
        let packed = packed.with_stride(MR);
        for column in 0..k {
            // The rows that will be packed after the next `MR` are in another cache line.
            self.at(2 * MR, column).rows.prefetch();
            let (source, target) = (self.at(0, column).rows.address(MR), packed.at(column, 0).address(MR));
            // SAFETY: a column of a transposed A is `MR` adjacent elements.
            unsafe { source.copy_to_nonoverlapping(target, MR) }
        }
        Self::transposed(packed)
    }

    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self { rows: self.rows.at(row, column * self.column_stride), ..self }
    }
}

/// `tile += a * b`, with the tile in registers. Each of the `k` steps also prefetches one row of `next_b`, so that the
/// next block of B arrives from memory while this one is multiplied.
///
/// # Safety
/// `a` is `MR` by `k`, and `b` has `k` rows of `VECTORS` whole vectors.
#[inline(always)]
unsafe fn rank_k_update<T: Real, S: Simd, const MR: usize, const VECTORS: usize>(
    simd: S,
    tile: &mut [[Vector<T, S>; VECTORS]; MR],
    a: OperandA<T>,
    b: Matrix<T>,
    k: usize,
    next_b: Option<Matrix<T>>,
) {
    // SAFETY: each step is below `k`.
    unsafe {
        if let Some(next_b) = next_b.filter(|_| MR >= 4) {
            for step in 0..k {
                next_b.at(step, 0).prefetch();
                rank_1_update(simd, tile, a.at(0, step), b.at(step, 0));
            }
        } else if a.column_stride == 1 {
            // One of A's strides is 1. Making it a constant takes address arithmetic out of the loop.
            for step in 0..k {
                rank_1_update(simd, tile, OperandA::row_major(a.rows).at(0, step), b.at(step, 0));
            }
        } else {
            let columns = a.rows.with_stride(a.column_stride);
            for step in 0..k {
                rank_1_update(simd, tile, OperandA::transposed(columns).at(0, step), b.at(step, 0));
            }
        }
    }
}

/// Adds the outer product of the first column of `a` and the first row of `b` to the tile.
///
/// # Safety
/// That column has `MR` elements, and that row has `VECTORS` whole vectors.
#[inline(always)]
pub unsafe fn rank_1_update<T: Real, S: Simd, const MR: usize, const VECTORS: usize>(
    simd: S,
    tile: &mut [[Vector<T, S>; VECTORS]; MR],
    a: OperandA<T>,
    b: Matrix<T>,
) {
    let lanes = lanes::<T, S>();
    let mut vectors = [splat::<T, S>(simd, 0.0); VECTORS];
    for (index, vector) in vectors.iter_mut().enumerate() {
        // SAFETY: the caller vouches for this row of `b`.
        *vector = unsafe { b.at(0, index * lanes).load(simd, lanes) };
    }
    for (row, sums) in tile.iter_mut().enumerate() {
        // SAFETY: the caller vouches for this column of `a`.
        let factor: Vector<T, S> = SimdBase::splat(simd, unsafe { a.at(row, 0).rows.read() });
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            *sum = factor.mul_add(vector, *sum);
        }
    }
}

/// The size of a block of B, which should fit in L2.
#[derive(Debug, Clone, Copy)]
pub struct Blocking {
    /// The most rows.
    pub kc: usize,
    /// The most columns, before rounding up to whole micro-panels.
    pub nc: usize,
    /// From this `m` on, B is reused often enough that packing it saves time.
    pub pack_from_m: usize,
}

/// `c = a * b`, or `c += a * b` with `accumulate`.
#[derive(Clone, Copy)]
pub struct Gemm<T> {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: OperandA<T>,
    pub b: Matrix<T>,
    pub c: Matrix<T>,
    pub accumulate: bool,
}

impl<T: Real> Gemm<T> {
    /// # Safety
    /// `a` is `m` by `k`, `b` is `k` by `n`, and `c` is `m` by `n`. `k` is not 0, and no other thread uses `c`.
    #[inline(never)]
    pub unsafe fn run<S: Simd>(self, simd: S, blocking: Blocking) {
        let nr = nr::<T, S>();
        // Blocks of equal depth, so that the last is not much shorter than the rest.
        let kc = self.k.div_ceil(self.k.div_ceil(blocking.kc));
        let nc = blocking.nc.next_multiple_of(nr);
        let b_bytes = self.k * self.b.stride * size_of::<T>();
        let pack_all = self.m >= blocking.pack_from_m && b_bytes > FITS_IN_L1_BYTES;
        let packed_a_elements = (kc * mr::<S>()).next_multiple_of(MOST_LANES);
        let packed_b_elements = kc * if pack_all { nc } else { nr };
        with_scratch(1, packed_a_elements + packed_b_elements, |scratch| {
            let (packed_a, packed_b) = (scratch, scratch.at(0, packed_a_elements));
            for column in (0..self.n).step_by(nc) {
                for start in (0..self.k).step_by(kc) {
                    let block = Self {
                        n: nc.min(self.n - column),
                        k: kc.min(self.k - start),
                        a: self.a.at(0, start),
                        b: self.b.at(start, column),
                        c: self.c.at(0, column),
                        accumulate: self.accumulate || start > 0,
                        ..self
                    };
                    let next_b = (pack_all && start + kc < self.k).then(|| block.b.at(kc, 0));
                    // SAFETY: the block lies within the whole, and the scratch has room for what it packs.
                    unsafe { block.macro_kernel(simd, packed_a, packed_b, pack_all, next_b) }
                }
            }
        })
    }

    /// One block of B. The loop over A's rows is the outer one, so that C is written in long runs.
    ///
    /// # Safety
    /// As for [`run`](Self::run). This thread alone has `packed_a`, with room for MR by `k` elements, and `packed_b`,
    /// with room for one micro-panel, or with `pack_all` for all of them.
    unsafe fn macro_kernel<S: Simd>(
        self,
        simd: S,
        packed_a: Matrix<T>,
        packed_b: Matrix<T>,
        pack_all: bool,
        next_b: Option<Matrix<T>>,
    ) {
        let (lanes, nr) = (lanes::<T, S>(), nr::<T, S>());
        // A last micro-panel that ends within a vector is always packed, so that the micro-kernel has no partial load.
        let first_packed = match (pack_all, self.n % lanes) {
            (true, _) => 0,
            (false, 0) => self.n,
            (false, _) => self.n / nr * nr,
        };
        // SAFETY: each micro-panel and tile lies within this block.
        unsafe {
            if first_packed < self.n {
                self.pack_b(simd, first_packed..self.n, packed_b);
            }
            for_row_tiles!(0..self.m, mr::<S>(), |row, MR| {
                let mut a = self.a.at(row, 0);
                if pack_all && a.rows.stride == 1 && self.n > nr {
                    a = a.pack::<MR>(self.k, packed_a);
                }
                // The first few rows of tiles each prefetch one vector of every micro-panel of the next block.
                let next_b = next_b.filter(|_| row / MR < nr_vectors::<S>()).map(|b| b.at(0, row / MR * lanes));
                let rows = Self { a, c: self.c.at(row, 0), ..self };
                rows.row_of_tiles::<S, MR>(simd, first_packed, packed_b, next_b);
            });
        }
    }

    /// Copies some columns of B into micro-panels of `k` by NR, and pads the last vector with zeros.
    ///
    /// # Safety
    /// B has these columns, and this thread alone has room for their micro-panels in `packed`.
    #[inline(never)]
    unsafe fn pack_b<S: Simd>(&self, simd: S, columns: Range<usize>, packed: Matrix<T>) {
        vectorized!(simd, {
            let (lanes, nr, this) = (lanes::<T, S>(), nr::<T, S>(), *self);
            for row in 0..this.k {
                let mut panel = packed.with_stride(nr).at(row, 0);
                for first in columns.clone().step_by(nr) {
                    for column in (first..columns.end.min(first + nr)).step_by(lanes) {
                        // SAFETY: the load stops at the last column, and each micro-panel has `k` whole rows.
                        unsafe {
                            let vector = this.b.at(row, column).load(simd, columns.end - column);
                            panel.at(0, column - first).store::<S>(vector, lanes);
                        }
                    }
                    panel = panel.at(this.k, 0);
                }
            }
        })
    }

    /// The first `MR` rows of C.
    ///
    /// # Safety
    /// As for [`run`](Self::run), with `MR` for `m`. B's columns from `first_packed` on are in `packed_b`, and those
    /// before it are whole micro-panels or, if none is packed, whole vectors.
    #[inline(never)]
    unsafe fn row_of_tiles<S: Simd, const MR: usize>(
        &self,
        simd: S,
        first_packed: usize,
        packed_b: Matrix<T>,
        next_b: Option<Matrix<T>>,
    ) {
        vectorized!(simd, {
            let (lanes, nr) = (lanes::<T, S>(), nr::<T, S>());
            let mut column = 0;
            while column < self.n {
                let b = match column.checked_sub(first_packed) {
                    Some(offset) => packed_b.at(0, offset * self.k).with_stride(nr),
                    None => self.b.at(0, column),
                };
                let rest = Self { n: self.n - column, b, c: self.c.at(0, column), ..*self };
                let next_b = next_b.map(|b| b.at(0, column));
                // With a small MR, only a tile wider than NR has enough accumulators to hide the latency of a
                // multiply-add. That is wider than a micro-panel, so B must be read in place.
                let vectors_in_place = if first_packed == self.n { rest.n / lanes } else { 0 };
                // SAFETY: the tile lies within these rows, and B has that many whole vectors.
                column += unsafe {
                    match rest.n.div_ceil(lanes) {
                        _ if MR == 1 && vectors_in_place >= 8 => rest.micro_kernel::<S, MR, 8>(simd, None),
                        _ if MR <= 2 && vectors_in_place >= 4 => rest.micro_kernel::<S, MR, 4>(simd, None),
                        1 => rest.micro_kernel::<S, MR, 1>(simd, next_b),
                        3.. if nr_vectors::<S>() == 3 => rest.micro_kernel::<S, MR, 3>(simd, next_b),
                        _ => rest.micro_kernel::<S, MR, 2>(simd, next_b),
                    }
                };
            }
        })
    }

    /// The first tile of C: `MR` rows by `VECTORS` vectors, or by `n` columns if that is fewer. Returns its width.
    ///
    /// # Safety
    /// A and C have `MR` rows, B has `k` rows of `VECTORS` whole vectors, and `n` reaches into the last of those. No
    /// other thread uses the tile.
    #[inline(always)]
    unsafe fn micro_kernel<S: Simd, const MR: usize, const VECTORS: usize>(
        self,
        simd: S,
        next_b: Option<Matrix<T>>,
    ) -> usize {
        let (lanes, c, n) = (lanes::<T, S>(), self.c, self.n);
        if self.k >= PREFETCH_C_FROM_K {
            for row in 0..MR {
                (0..VECTORS).for_each(|index| c.at(row, index * lanes).prefetch());
            }
        }
        let mut tile = [[splat::<T, S>(simd, 0.0); VECTORS]; MR];
        // SAFETY: the caller vouches for the operands, and writes stop at the last column.
        unsafe {
            rank_k_update(simd, &mut tile, self.a, self.b, self.k, next_b);
            if n < VECTORS * lanes {
                store_edge_tile::<T, S>(simd, spilled(&tile).as_flattened(), VECTORS, c, n, self.accumulate);
                return n;
            }
            for (row, sums) in tile.iter().enumerate() {
                for (index, &sum) in sums.iter().enumerate() {
                    let c = c.at(row, index * lanes);
                    c.store::<S>(if self.accumulate { sum + c.load(simd, lanes) } else { sum }, lanes);
                }
            }
        }
        VECTORS * lanes
    }
}

/// Stores a tile of `vectors` vectors a row, whose last vector is partial. It is out of line and shared by all tile
/// sizes: partial stores take so much code that, inlined, they would push the micro-kernel's tile out of registers.
///
/// # Safety
/// `c` has the tile's rows and `n` columns, which reach into the last vector, and no other thread uses them.
#[inline(never)]
unsafe fn store_edge_tile<T: Real, S: Simd>(
    simd: S,
    tile: &[Vector<T, S>],
    vectors: usize,
    c: Matrix<T>,
    n: usize,
    accumulate: bool,
) {
    vectorized!(simd, {
        for (row, sums) in tile.chunks_exact(vectors).enumerate() {
            for (index, &sum) in sums.iter().enumerate() {
                let column = index * lanes::<T, S>();
                let (c, count) = (c.at(row, column), n - column);
                // SAFETY: the caller vouches for `n` elements in each row.
                unsafe { c.store::<S>(if accumulate { sum + c.load(simd, count) } else { sum }, count) }
            }
        }
    })
}

/// `target` = the sum of the rows of `terms`.
///
/// # Safety
/// `terms` is `rows` by `columns`, and this thread alone has that many columns of `target`.
#[inline(never)]
pub unsafe fn sum_rows<T: Real, S: Simd>(simd: S, target: Matrix<T>, terms: Matrix<T>, rows: usize, columns: usize) {
    // This many rows are summed across all columns before the next, so that their cache lines are used up while they
    // are in L1. Summing in groups also has less rounding error.
    const GROUP: usize = 16;
    vectorized!(simd, {
        for first in (0..rows).step_by(GROUP) {
            for column in (0..columns).step_by(lanes::<T, S>()) {
                let (target, count) = (target.at(0, column), columns - column);
                let mut sum = splat::<T, S>(simd, 0.0);
                // SAFETY: each access stops at the last column.
                unsafe {
                    for row in first..rows.min(first + GROUP) {
                        sum += terms.at(row, column).load(simd, count);
                    }
                    target.store::<S>(if first == 0 { sum } else { sum + target.load(simd, count) }, count);
                }
            }
        }
    })
}
