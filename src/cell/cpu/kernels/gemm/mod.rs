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
    matrix::{Matrix, spread_stride},
    prefetch::{LINE_BYTES, Prefetch},
    scratch::with_scratch,
    simd::{MOST_LANES, Real, Simd, lanes},
    stored::Stored,
};

/// A B of up to this size is read in place, however many rows of A it multiplies.
const FITS_IN_L1_BYTES: usize = 16 << 10;
/// With a smaller `m`, a packed B is not read often enough to pay for the copy.
const PACK_FROM_M: usize = 32;
/// The same for a B that comes from beyond L2, and is not prefetched.
const PACK_FAR_FROM_M: usize = 13;
/// KC for a B that comes from memory and is read in place. Each row is a stream for the CPU's prefetcher to follow.
const STREAMED_KC: usize = 16;
/// The sums of a 16-bit C are kept wide between blocks of k, for this many rows at a time.
const MOST_KEPT_ROWS: usize = 1536;

#[derive(Debug, Clone, Copy)]
pub struct Blocking {
    /// The most rows in a block of B.
    pub kc: usize,
    /// The most columns in one, if they are not to follow from `block_bytes`.
    pub nc: Option<usize>,
    /// The size of a block of B. It leaves room in L2 for the next block, and for A and C.
    pub block_bytes: usize,
    /// Whether the operands are too large for L2 together, so that they come from further away.
    pub streams: bool,
}

/// `c = a * b + addend`. The addend may be `c` itself.
#[derive(Clone, Copy)]
pub struct Gemm<T> {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: OperandA<T>,
    pub b: OperandB<T>,
    pub c: Stored<T>,
    pub addend: Option<Matrix<T>>,
}

/// How one product is cut into blocks.
#[derive(Clone, Copy)]
struct Cuts {
    packs_b: bool,
    kc: usize,
    /// The most micro-panels in a block.
    panels: usize,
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
    pub matrix: Stored<T>,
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
        if self.k == 1 && self.addend.is_none() && !self.b.is_packed {
            // SAFETY: the caller's promise is passed on.
            return unsafe { self.outer_product(simd) };
        }
        let cuts = self.cuts::<S>(blocking);
        let keeps_sums = self.c.wide().is_none() && cuts.kc < self.k;
        for rows in even_pieces(0..self.m, if keeps_sums { MOST_KEPT_ROWS } else { usize::MAX }) {
            // SAFETY: these rows lie within the whole.
            unsafe { self.of_rows(rows).by_blocks(simd, cuts, keeps_sums, blocking.streams, prefetch) }
        }
    }

    fn of_rows(self, rows: Range<usize>) -> Self {
        let addend = self.addend.map(|addend| addend.at(rows.start, 0));
        Self { m: rows.len(), a: self.a.at(rows.start, 0), c: self.c.at(rows.start, 0), addend, ..self }
    }

    /// B is left as it is.
    fn of_columns(self, columns: Range<usize>) -> Self {
        let addend = self.addend.map(|addend| addend.at(0, columns.start));
        Self { n: columns.len(), c: self.c.at(0, columns.start), addend, ..self }
    }

    fn cuts<S: Simd>(&self, blocking: Blocking) -> Cuts {
        let element = size_of::<T>();
        let nr = self.b.vectors * lanes::<T, S>();
        let is_large = |bytes| !self.b.is_packed && self.k * self.b.rows.stride() * element > bytes;
        let is_far = blocking.streams && is_large(blocking.block_bytes);
        let pack_from_m = if is_far && !S::OUTRUNS_MEMORY { PACK_FAR_FROM_M } else { PACK_FROM_M };
        let must_widen = self.b.rows.wide().is_none() && self.a.layout == Layout::Transposed;
        let packs_b = must_widen || (self.m >= pack_from_m && is_large(FITS_IN_L1_BYTES));
        let (most_kc, rows_of_c) =
            if !packs_b && is_far && self.n > 4 * nr { (STREAMED_KC, self.m) } else { (usize::MAX, 0) };
        let kc = self.k.min(most_kc).min(blocking.kc);
        let nc = blocking.nc.unwrap_or(blocking.block_bytes / element / (kc + rows_of_c));
        Cuts { packs_b, kc, panels: (nc / nr).max(1) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn by_blocks<S: Simd>(self, simd: S, cuts: Cuts, keeps_sums: bool, streams: bool, prefetch: &mut Prefetch) {
        let Cuts { packs_b, kc, .. } = cuts;
        let lanes = lanes::<T, S>();
        let nr = self.b.vectors * lanes;
        let streams = streams && S::OUTRUNS_MEMORY;
        let panel_blocks = even_pieces(0..self.n.div_ceil(nr), cuts.panels);
        let widest = nr * panel_blocks.clone().next().map_or(0, |panels| panels.len());
        let a_elements = (kc + 2 * MOST_LANES) * MOST_LANES;
        let b_elements = kc * if packs_b { widest } else { nr };
        let kept_stride = spread_stride::<T>(widest);
        with_scratch(1, a_elements + b_elements + if keeps_sums { self.m * kept_stride } else { 0 }, |scratch| {
            let packed_b = scratch.at(0, a_elements);
            let kept = scratch.at(0, a_elements + b_elements).with_stride(kept_stride);
            let block = |panels: &Range<usize>, depth: Range<usize>| {
                let whole = self.of_columns(panels.start * nr..self.n.min(panels.end * nr));
                let so_far = whole.c.wide().unwrap_or(kept);
                Self {
                    k: depth.len(),
                    a: self.a.at(0, depth.start),
                    b: self.b.starting_at(depth.start, panels.start),
                    c: if depth.end == self.k { whole.c } else { so_far.into() },
                    addend: if depth.start == 0 { whole.addend } else { Some(so_far) },
                    ..whole
                }
            };
            let by_depth = |panels| even_pieces(0..self.k, kc).map(move |depth| block(&panels, depth));
            let mut blocks = panel_blocks.flat_map(by_depth).peekable();
            while let Some(block) = blocks.next() {
                let next = blocks.peek().filter(|_| streams).map(Self::extent_of_b::<S>);
                // SAFETY: the block lies within the whole, and the scratch has room for what is packed.
                unsafe {
                    // The micro-kernel has no partial load, so a last vector that is not whole is always packed.
                    let in_place = match (block.b.is_packed, packs_b) {
                        (true, _) => block.n,
                        (false, true) => 0,
                        (false, false) => block.n / lanes * lanes,
                    };
                    if in_place > 0 {
                        block.of_columns(0..in_place).macro_kernel(simd, scratch, streams, next, prefetch);
                    }
                    if in_place < block.n {
                        let mut rest = block.of_columns(in_place..block.n);
                        rest.b = OperandB::pack(
                            simd,
                            block.b.rows.at(0, in_place),
                            block.b.vectors,
                            block.k,
                            rest.n,
                            packed_b,
                        );
                        rest.macro_kernel(simd, scratch, streams && in_place == 0, next, prefetch);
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
    /// As for [`run`](Self::run). B is readable in whole vectors, and this thread alone has `k + 32` of the widest vectors of `packed_a`.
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
        // Where it is prefetched into L2, a copy costs more than that.
        let leaves_l1 = self.a.layout == Layout::Transposed && self.k * LINE_BYTES >= FITS_IN_L1_BYTES / 4;
        let packs_a = leaves_l1 && panels > 2 && !S::OUTRUNS_MEMORY;
        for rows in row_tiles(0..self.m, mr) {
            let mut tiles = self.of_rows(rows.clone());
            if streams {
                prefetch.clear();
                next_b.inspect(|next_b| next_b.add_share(prefetch, &rows, self.m));
                let next_rows = mr.min(self.m - rows.end);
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
                } else if tiles.a.rows.wide().is_none() {
                    let widened = packed_a.with_stride(spread_stride::<T>(self.k));
                    copy_padded(simd, tiles.a.rows, widened, tiles.m, self.k);
                    tiles.a = OperandA::row_major(widened);
                }
                tiles.row_of_tiles(simd, prefetch);
            }
        }
    }
}
