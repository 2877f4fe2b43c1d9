//! Fetches the next operands into L2 a few lines at a time, while the micro-kernel multiplies the present ones. All at
//! once, the requests would fill the core's queue, and it would wait for them.

use super::{simd::Real, stored::Stored};

pub const LINE_BYTES: usize = 64;
/// The micro-kernel calls [`Prefetch::advance`] once in this many steps of k.
pub const STEPS_BETWEEN: usize = 16;
const MOST_REGIONS: usize = 10;

#[derive(Clone, Copy)]
struct Region {
    row: *const u8,
    rows: usize,
    row_bytes: usize,
    stride_bytes: usize,
}

/// Regions that are still to be fetched, last added first. Any address is allowed.
pub struct Prefetch {
    regions: [Region; MOST_REGIONS],
    count: usize,
    /// Within the first row of the last region.
    offset: usize,
    lines: usize,
    lines_per_advance: usize,
}

impl Prefetch {
    pub fn nothing() -> Self {
        let unused = Region { row: std::ptr::null(), rows: 0, row_bytes: 0, stride_bytes: 0 };
        Self { regions: [unused; MOST_REGIONS], count: 0, offset: 0, lines: 0, lines_per_advance: 0 }
    }

    pub fn clear(&mut self) {
        (self.count, self.offset, self.lines, self.lines_per_advance) = (0, 0, 0, 0);
    }

    pub fn add<T: Real>(&mut self, matrix: impl Into<Stored<T>>, rows: usize, columns: usize) {
        let matrix = matrix.into();
        if rows == 0 || columns == 0 {
            return;
        }
        let (rows, columns) = if columns == matrix.stride() { (1, rows * columns) } else { (rows, columns) };
        let first = matrix.hint();
        let stride_bytes = matrix.stride() * matrix.element_bytes();
        // A row that starts within a line may end in one more.
        let is_aligned = (first.addr() | stride_bytes).is_multiple_of(LINE_BYTES);
        let row_bytes = columns * matrix.element_bytes() + if is_aligned { 0 } else { LINE_BYTES - 1 };
        self.regions[self.count] = Region { row: first, rows, row_bytes, stride_bytes };
        self.count += 1;
        self.lines += rows * row_bytes.div_ceil(LINE_BYTES);
    }

    /// Sets the pace at which all is fetched during `tiles` tiles of `k` steps.
    pub fn spread_over(&mut self, tiles: usize, k: usize) {
        // A 32-bit division takes a third of the time.
        let advances = (tiles * k.div_ceil(STEPS_BETWEEN)) as u32;
        self.lines_per_advance = (self.lines as u32).div_ceil(advances.max(1)) as usize;
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        let mut left = self.lines_per_advance;
        while left > 0 {
            let Some(region) = self.regions.get_mut(self.count.wrapping_sub(1)) else { return };
            let mut offset = self.offset;
            while left > 0 && offset < region.row_bytes {
                into_l2(region.row.wrapping_add(offset));
                (offset, left) = (offset + LINE_BYTES, left - 1);
            }
            self.offset = offset;
            if offset >= region.row_bytes {
                (region.row, region.rows) = (region.row.wrapping_add(region.stride_bytes), region.rows - 1);
                self.offset = 0;
                self.count -= usize::from(region.rows == 0);
            }
        }
    }
}

#[inline(always)]
pub fn into_l1<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and x86-64 always has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast())
    }
}

#[inline(always)]
pub fn into_l2<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(_address.cast())
    }
}
