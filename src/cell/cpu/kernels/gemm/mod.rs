//! GEMM, blocked as in BLIS. C is `m` by `n`, and each of its elements is a sum of `k` products.
//!
//! B is cut into blocks of KC rows by NC columns that stay in L2, and each block into micro-panels of NR columns. The
//! micro-kernel multiplies MR rows of A, which stay in L1, by one micro-panel after another. An operand is packed, which
//! is to say copied into the order in which it is read, only where that is faster than reading it in place.

mod micro_kernel;
mod operands;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use micro_kernel::mr;
use operands::Layout;
pub use operands::{OperandA, OperandB, copy_padded};

use super::{
    matrix::Matrix,
    prefetch::{LINE_BYTES, Prefetch},
    scratch::with_scratch,
    simd::{MOST_LANES, Real, Simd, lanes, splat, vectorized},
};

/// A B of up to this size is read in place, however many rows of A it multiplies.
const FITS_IN_L1_BYTES: usize = 16 << 10;
/// With a smaller `m`, a packed B is not read often enough to pay for the copy.
const PACK_FROM_M: usize = 32;
/// KC for a B that comes from memory and is read in place. Each row is a stream for the CPU's prefetcher to follow.
const STREAMED_KC: usize = 16;

#[derive(Debug, Clone, Copy)]
pub struct Blocking {
    /// The most rows in a block of B.
    pub kc: usize,
    /// The most columns in one, if they are not to follow from `block_bytes`.
    pub nc: Option<usize>,
    /// The size of a block of B. It leaves room in L2 for the next block, and for A and C.
    pub block_bytes: usize,
    /// Whether the operands are too large for L2 together, so that they must be prefetched.
    pub streams: bool,
}

/// `c = a * b`, or `c += a * b` with `accumulate`.
#[derive(Clone, Copy)]
pub struct Gemm<T> {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: OperandA<T>,
    pub b: OperandB<T>,
    pub c: Matrix<T>,
    pub accumulate: bool,
}

/// Cuts a range into as few pieces as `most` allows, of nearly equal length.
pub fn even_pieces(range: Range<usize>, most: usize) -> impl DoubleEndedIterator<Item = Range<usize>> + Clone {
    let count = if range.len() <= most { range.len().min(1) } else { range.len().div_ceil(most) };
    let length = if count <= 1 { range.len() } else { range.len().div_ceil(count) };
    (0..count).map(move |index| range.start + index * length..range.end.min(range.start + (index + 1) * length))
}

/// Cuts rows into tiles of `mr`. The last two share what is left, since a tile of few rows is slow.
pub fn row_tiles(rows: Range<usize>, mr: usize) -> impl Iterator<Item = Range<usize>> {
    let mut first = rows.start;
    std::iter::from_fn(move || {
        let left = rows.end.saturating_sub(first);
        let height = if left > mr && left < 2 * mr { left.div_ceil(2) } else { left.min(mr) };
        first += height;
        (height > 0).then(|| first - height..first)
    })
}

/// Part of the next block of B, which is prefetched while the present one is multiplied.
#[derive(Clone, Copy)]
pub struct Upcoming<T> {
    pub matrix: Matrix<T>,
    pub rows: usize,
    pub columns: usize,
}

impl<T: Real> Upcoming<T> {
    /// Adds the share that falls to `tile`, of the `m` rows of A.
    pub fn add_share(self, prefetch: &mut Prefetch, tile: &Range<usize>, m: usize) {
        let cut = |length: usize| {
            let scale = length as f32 / m as f32;
            (tile.start as f32 * scale) as usize..(tile.end as f32 * scale).ceil() as usize
        };
        let (rows, columns) = if self.rows * tile.len() >= 4 * m {
            (cut(self.rows), 0..self.columns)
        } else {
            (0..self.rows, cut(self.columns))
        };
        prefetch.add(self.matrix.at(rows.start, columns.start), rows.len(), columns.len());
    }
}

impl<T: Real> Gemm<T> {
    /// # Safety
    /// `a` is `m` by `k`, `b` is `k` by `n`, and `c` is `m` by `n`. `k` is not 0, and no other thread uses `c`.
    pub unsafe fn run<S: Simd>(self, simd: S, blocking: Blocking) {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.run_beside(simd, blocking, &mut Prefetch::nothing()) }
    }

    /// Advances the caller's prefetch meanwhile, unless its own operands stream.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    pub unsafe fn run_beside<S: Simd>(self, simd: S, blocking: Blocking, prefetch: &mut Prefetch) {
        if self.m == 0 || self.n == 0 {
            return;
        }
        let lanes = lanes::<T, S>();
        let element = size_of::<T>();
        let nr = self.b.vectors * lanes;
        let is_large = |bytes| !self.b.is_packed && self.k * self.b.rows.stride * element > bytes;
        let packs_b = self.m >= PACK_FROM_M && is_large(FITS_IN_L1_BYTES);
        let is_streamed = !packs_b && blocking.streams && is_large(blocking.block_bytes) && self.n > 4 * nr;
        let kc = self.k.min(if is_streamed { STREAMED_KC.min(blocking.kc) } else { blocking.kc });
        let nc = blocking.nc.unwrap_or(blocking.block_bytes / element / if is_streamed { kc + self.m } else { kc });
        let panel_blocks = even_pieces(0..self.n.div_ceil(nr), (nc / nr).max(1));
        let widest = if packs_b { panel_blocks.clone().next().map_or(0, |panels| panels.len()) } else { 1 };
        let mut blocks = panel_blocks
            .flat_map(|panels| even_pieces(0..self.k, kc).map(move |depth| (panels.clone(), depth)))
            .map(|(panels, depth)| Self {
                n: self.n.min(panels.end * nr) - panels.start * nr,
                k: depth.len(),
                a: self.a.at(0, depth.start),
                b: self.b.starting_at(depth.start, panels.start),
                c: self.c.at(0, panels.start * nr),
                accumulate: self.accumulate || depth.start > 0,
                ..self
            })
            .peekable();
        let packed_a_elements = kc * MOST_LANES;
        with_scratch(1, packed_a_elements + kc * widest * nr, |scratch| {
            let packed_a = scratch;
            let packed_b = scratch.at(0, packed_a_elements);
            while let Some(block) = blocks.next() {
                let next = blocks.peek().map(Self::extent_of_b::<S>);
                let streams = blocking.streams;
                // The micro-kernel has no partial load, so a last vector that is not whole is always packed.
                let in_place = match (block.b.is_packed, packs_b) {
                    (true, _) => block.n,
                    (false, true) => 0,
                    (false, false) => block.n / lanes * lanes,
                };
                // SAFETY: the block lies within the whole, and the scratch has room for what is packed.
                unsafe {
                    if in_place > 0 {
                        Self { n: in_place, ..block }.macro_kernel(simd, packed_a, streams, next, prefetch);
                    }
                    if in_place < block.n {
                        let n = block.n - in_place;
                        let b = OperandB::pack(simd, block.b.rows.at(0, in_place), block.k, n, packed_b);
                        let rest = Self { n, b, c: block.c.at(0, in_place), ..block };
                        rest.macro_kernel(simd, packed_a, streams && in_place == 0, next, prefetch);
                    }
                }
            }
        })
    }

    fn extent_of_b<S: Simd>(&self) -> Upcoming<T> {
        let nr = self.b.vectors * lanes::<T, S>();
        if self.b.panel_stride == nr {
            return Upcoming { matrix: self.b.rows, rows: self.k, columns: self.n };
        }
        Upcoming {
            matrix: self.b.rows.with_stride(self.b.panel_stride),
            rows: self.n.div_ceil(nr),
            columns: self.k * nr,
        }
    }

    /// One block of B. The loop over A's rows is the outer one, so that C is written in long runs.
    ///
    /// # Safety
    /// As for [`run`](Self::run). B is readable in whole vectors, and this thread alone has `k` vectors of `packed_a`.
    unsafe fn macro_kernel<S: Simd>(
        self,
        simd: S,
        packed_a: Matrix<T>,
        streams: bool,
        next_b: Option<Upcoming<T>>,
        prefetch: &mut Prefetch,
    ) {
        let lanes = lanes::<T, S>();
        let mr = mr::<S>(self.b.vectors);
        let panels = self.n.div_ceil(self.b.vectors * lanes);
        // In place, a transposed A has a line for each step of k, and those do not stay in L1 from tile to tile.
        let packs_a = self.a.layout == Layout::Transposed && self.k * LINE_BYTES > FITS_IN_L1_BYTES / 4 && panels > 2;
        for rows in row_tiles(0..self.m, mr) {
            let mut tiles = Self { m: rows.len(), a: self.a.at(rows.start, 0), c: self.c.at(rows.start, 0), ..self };
            if streams {
                prefetch.clear();
                next_b.inspect(|next_b| next_b.add_share(prefetch, &rows, self.m));
                let next_rows = mr.min(self.m - rows.end);
                prefetch.add(self.c.at(rows.end, 0), next_rows, self.n);
                match self.a.layout {
                    Layout::RowMajor => prefetch.add(self.a.rows.at(rows.end, 0), next_rows, self.k),
                    Layout::Transposed => {
                        let line = LINE_BYTES / size_of::<T>();
                        if rows.end / line != rows.start / line && next_rows > 0 {
                            prefetch.add(self.a.rows.at(0, rows.end / line * line), self.k, line);
                        }
                    }
                }
                prefetch.spread_over(panels, self.k);
            }
            // SAFETY: these rows lie within the block.
            unsafe {
                if packs_a {
                    let packed = packed_a.with_stride(tiles.m);
                    copy_padded(simd, tiles.a.rows, packed, self.k, tiles.m);
                    tiles.a = OperandA::transposed(packed);
                }
                tiles.row_of_tiles(simd, prefetch);
            }
        }
    }
}

/// `target` = the sum of the rows of `terms`, or with `accumulate` that is added to it.
///
/// # Safety
/// `terms` is `rows` by `columns`, and this thread alone has that many columns of `target`.
#[inline(never)]
pub unsafe fn sum_rows<T: Real, S: Simd>(
    simd: S,
    target: Matrix<T>,
    terms: Matrix<T>,
    rows: usize,
    columns: usize,
    accumulate: bool,
) {
    // This many rows are summed across all columns before the next, so that their cache lines are used up while they
    // are in L1. Summing in groups also has less rounding error.
    const GROUP: usize = 16;
    vectorized!(simd, {
        for first in (0..rows).step_by(GROUP) {
            for column in (0..columns).step_by(lanes::<T, S>()) {
                let target = target.at(0, column);
                let count = columns - column;
                let mut sum = splat::<T, S>(simd, 0.0);
                // SAFETY: each access stops at the last column.
                unsafe {
                    for row in first..rows.min(first + GROUP) {
                        sum = sum + terms.at(row, column).load(simd, count);
                    }
                    target
                        .store::<S>(if accumulate || first > 0 { sum + target.load(simd, count) } else { sum }, count);
                }
            }
        }
    })
}
