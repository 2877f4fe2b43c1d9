//! How A and B lie in memory, and how they are packed.

use std::ops::Range;

use super::super::{
    matrix::Matrix,
    prefetch::{self, LINE_BYTES},
    simd::{Real, Simd, lanes, vectorized},
    stored::{Stored, with_format},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    RowMajor,
    Transposed,
}

/// Its elements are read one at a time and broadcast, so it may lie either way.
#[derive(Clone, Copy)]
pub struct OperandA<T> {
    /// As they are stored: of a transposed A, these are the columns.
    pub(super) rows: Stored<T>,
    pub(super) layout: Layout,
}

impl<T: Real> OperandA<T> {
    pub fn row_major(rows: impl Into<Stored<T>>) -> Self {
        Self { rows: rows.into(), layout: Layout::RowMajor }
    }

    pub fn transposed(rows: Matrix<T>) -> Self {
        Self { rows: rows.into(), layout: Layout::Transposed }
    }

    pub fn at(self, row: usize, column: usize) -> Self {
        let rows = if self.layout == Layout::RowMajor { self.rows.at(row, column) } else { self.rows.at(column, row) };
        Self { rows, ..self }
    }
}

/// Micro-panels of `vectors` vectors side by side, which is NR columns.
#[derive(Clone, Copy)]
pub struct OperandB<T> {
    /// Of the first micro-panel.
    pub(super) rows: Stored<T>,
    pub(super) vectors: usize,
    /// The elements from one micro-panel to the next.
    pub(super) panel_stride: usize,
    /// Whether it has been copied for the micro-kernel, with the last vector of each row padded.
    pub(super) is_packed: bool,
}

impl<T: Real> OperandB<T> {
    /// The usual NR, in vectors: tiles of 8 by 3 with 32 registers, and of 6 by 2 with 16.
    pub const fn usual_vectors<S: Simd>() -> usize {
        if S::REGISTERS == 32 { 3 } else { 2 }
    }

    /// For an A that always has `m` rows. With 16 registers, tiles of 4 by 2 have too few sums to hide their latency.
    pub const fn vectors_for<S: Simd>(m: usize) -> usize {
        if matches!(m, 1..=4 | 7 | 8) { 3 } else { Self::usual_vectors::<S>() }
    }

    pub const fn nr<S: Simd>() -> usize {
        Self::usual_vectors::<S>() * lanes::<T, S>()
    }

    pub fn in_place<S: Simd>(rows: Stored<T>) -> Self {
        Self { rows, vectors: Self::usual_vectors::<S>(), panel_stride: Self::nr::<S>(), is_packed: false }
    }

    /// Row-major, with rows that are padded to whole vectors.
    pub fn padded<S: Simd>(rows: Matrix<T>) -> Self {
        Self { is_packed: true, ..Self::in_place::<S>(rows.into()) }
    }

    /// Micro-panels of `k` rows, one after another in `buffer`.
    pub fn packed<S: Simd>(buffer: Matrix<T>, vectors: usize, k: usize) -> Self {
        let nr = vectors * lanes::<T, S>();
        Self { rows: buffer.with_stride(nr).into(), vectors, panel_stride: k * nr, is_packed: true }
    }

    /// The rows of one micro-panel of a B that is packed.
    #[inline(always)]
    pub fn panel(self, index: usize) -> Matrix<T> {
        self.rows.wide().expect("what is packed is wide").at(0, index * self.panel_stride)
    }

    /// The part from a row and a micro-panel on.
    pub fn starting_at(self, row: usize, panel: usize) -> Self {
        Self { rows: self.rows.at(row, panel * self.panel_stride), ..self }
    }

    /// The elements that [`pack`](Self::pack) writes to.
    pub fn packed_elements<S: Simd>(vectors: usize, k: usize, n: usize) -> usize {
        k * n.next_multiple_of(vectors * lanes::<T, S>())
    }

    /// Copies `source` into micro-panels of `vectors`, and pads the last vector with zeros.
    ///
    /// # Safety
    /// `source` is `k` by `n`, and this thread alone has [`packed_elements`](Self::packed_elements) of `buffer`.
    #[inline(never)]
    pub unsafe fn pack<S: Simd>(
        simd: S,
        source: Stored<T>,
        vectors: usize,
        k: usize,
        n: usize,
        buffer: Matrix<T>,
    ) -> Self {
        // With one row at a time, consecutive stores would be a micro-panel apart, and compete for a set of L1.
        const ROWS_AT_ONCE: usize = 8;
        // Rows that span this much come from beyond L2, in runs too short for the CPU's prefetcher.
        const PREFETCH_FROM_BYTES: usize = 256 << 10;
        let is_far = k * source.stride() * source.element_bytes() >= PREFETCH_FROM_BYTES;
        vectorized!(simd, {
            let nr = vectors * lanes::<T, S>();
            let packed = Self::packed::<S>(buffer, vectors, k);
            with_format!(source, {
                for first_row in (0..k).step_by(ROWS_AT_ONCE) {
                    let rows = first_row..k.min(first_row + ROWS_AT_ONCE);
                    for panel in 0..n.div_ceil(nr) {
                        let (source, target) = (source.at(0, panel * nr), packed.panel(panel));
                        if is_far {
                            for row in rows.end..rows.end + ROWS_AT_ONCE {
                                for column in (0..nr).step_by(LINE_BYTES / source.element_bytes()) {
                                    prefetch::into_l1(source.at(row, column).hint());
                                }
                            }
                        }
                        // SAFETY: the loads stop at the last column, and each micro-panel has `k` whole rows.
                        unsafe {
                            // A constant width gives the usual micro-panels their own code.
                            match nr.min(n - panel * nr) {
                                width if width != Self::nr::<S>() => {
                                    copy_rows(simd, source, target, rows.clone(), width)
                                }
                                _ => copy_rows(simd, source, target, rows.clone(), Self::nr::<S>()),
                            }
                        }
                    }
                }
            });
            packed
        })
    }
}

/// Copies rows into `target`, and pads the last vector of each with zeros.
///
/// # Safety
/// `source` is `rows` by `columns`. This thread alone has as much of `target`, rounded up to whole vectors.
#[inline(never)]
pub unsafe fn copy_padded<T: Real, S: Simd>(
    simd: S,
    source: Stored<T>,
    target: Matrix<T>,
    rows: usize,
    columns: usize,
) {
    // SAFETY: the caller's promise is passed on.
    vectorized!(simd, with_format!(source, unsafe { copy_rows(simd, source, target, 0..rows, columns) }))
}

/// # Safety
/// As for [`copy_padded`], with these rows.
#[inline(always)]
unsafe fn copy_rows<T: Real, S: Simd>(
    simd: S,
    source: Stored<T>,
    target: Matrix<T>,
    rows: Range<usize>,
    columns: usize,
) {
    let lanes = lanes::<T, S>();
    let whole = columns / lanes;
    for row in rows {
        let (source, target) = (source.at(row, 0), target.at(row, 0));
        // SAFETY: the loads stop at the last column.
        unsafe {
            for index in 0..whole {
                target.at(0, index * lanes).store::<S>(source.at(0, index * lanes).load(simd, lanes), lanes);
            }
            if whole * lanes < columns {
                target.at(0, whole * lanes).store::<S>(source.at(0, whole * lanes).load(simd, columns % lanes), lanes);
            }
        }
    }
}
