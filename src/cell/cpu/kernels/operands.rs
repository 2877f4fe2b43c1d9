//! What a step of the forward pass multiplies.

use std::ops::Range;

use super::{
    gemm::copy_padded,
    matrix::{Matrix, spread_stride},
    prefetch::LINE_BYTES,
    simd::{Narrow, Real, Simd},
    stored::Stored,
};

/// The matrix `[old_h, input]`, whose columns are called its depth, and the weights. All have one format.
#[derive(Clone, Copy)]
pub struct Operands<T> {
    pub state: usize,
    pub features: usize,
    pub old_h: Stored<T>,
    pub input: Stored<T>,
    pub weights: Stored<T>,
}

/// Adjacent columns of `old_h` or of `input`.
pub struct Segment<T> {
    pub matrix: Stored<T>,
    pub width: usize,
    /// Where it starts in the range of depth that was asked for.
    pub offset: usize,
}

impl<T: Real> Operands<T> {
    pub fn depth(&self) -> usize {
        self.state + self.features
    }

    #[inline(always)]
    pub fn narrow(&self) -> Option<Narrow> {
        self.weights.narrow()
    }

    /// As [`Stored::known_as`].
    #[inline(always)]
    pub fn known_as(&self, narrow: Option<Narrow>) -> Self {
        let (old_h, input) = (self.old_h.known_as(narrow), self.input.known_as(narrow));
        Self { old_h, input, weights: self.weights.known_as(narrow), ..*self }
    }

    pub fn segments(&self, depth: &Range<usize>) -> impl Iterator<Item = Segment<T>> {
        let boundary = self.state.clamp(depth.start, depth.end);
        let of_old_h = Segment { matrix: self.old_h.at(0, depth.start), width: boundary - depth.start, offset: 0 };
        let matrix = self.input.at(0, boundary.saturating_sub(self.state));
        let of_input = Segment { matrix, width: depth.end - boundary, offset: of_old_h.width };
        [of_old_h, of_input].into_iter().filter(|segment| segment.width > 0)
    }

    /// The stride that [`gather`](Self::gather) needs for a depth.
    pub fn gathered_stride(depth: usize) -> usize {
        spread_stride::<T>(depth + LINE_BYTES / size_of::<T>())
    }

    /// Copies part of `[old_h, input]`. Each row is followed by zeros or older contents, up to a whole vector.
    ///
    /// # Safety
    /// Those elements exist, and this thread alone has as many rows of `target`, of
    /// [`gathered_stride`](Self::gathered_stride).
    pub unsafe fn gather<S: Simd>(&self, simd: S, rows: Range<usize>, depth: &Range<usize>, target: Matrix<T>) {
        for Segment { matrix, width, offset } in self.segments(depth) {
            // SAFETY: the stride leaves room for the padding.
            unsafe { copy_padded(simd, matrix.at(rows.start, 0), target.at(0, offset), rows.len(), width) }
        }
    }
}
