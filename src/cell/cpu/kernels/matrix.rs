//! The pointer through which the kernels make every load and store.

use super::{
    prefetch::LINE_BYTES,
    simd::{Lanes, Real, Simd, Vector, lanes},
};

/// A stride of an odd number of cache lines, so that rows are aligned and do not compete for a few sets.
pub fn spread_stride<T>(columns: usize) -> usize {
    let line = LINE_BYTES / size_of::<T>();
    (columns.div_ceil(line) | 1) * line
}

/// Rows of adjacent elements, `stride` elements apart, within one buffer. Each kernel states which of them it uses.
#[derive(Clone, Copy)]
pub struct Matrix<T> {
    start: *mut T,
    pub stride: usize,
    /// The whole buffer. Debug builds and unit tests assert that every access is within it, and others pay nothing.
    #[cfg(any(debug_assertions, test))]
    extent: *const [u8],
}

// SAFETY: it is only an address. The code that shares one gives each thread its own elements to write.
unsafe impl<T> Sync for Matrix<T> {}

impl<T: Copy> Matrix<T> {
    /// The start of a buffer of `elements`.
    #[inline(always)]
    #[cfg_attr(not(any(debug_assertions, test)), expect(unused_variables))]
    pub fn new(start: *mut T, elements: usize, stride: usize) -> Self {
        Self {
            start,
            stride,
            #[cfg(any(debug_assertions, test))]
            extent: std::ptr::slice_from_raw_parts(start.cast(), elements * size_of::<T>()),
        }
    }

    /// The same address and stride, as another type.
    #[inline(always)]
    pub fn cast<U>(self) -> Matrix<U> {
        Matrix {
            start: self.start.cast(),
            stride: self.stride,
            #[cfg(any(debug_assertions, test))]
            extent: self.extent,
        }
    }

    #[inline(always)]
    pub fn with_stride(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// The address of the first `count` elements, which are about to be read or written.
    #[inline(always)]
    #[cfg_attr(not(any(debug_assertions, test)), expect(unused_variables))]
    pub fn address(self, count: usize) -> *mut T {
        #[cfg(any(debug_assertions, test))]
        assert_within(self.extent, self.start, count);
        self.start
    }

    /// The part that starts at an element.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.stride + column), ..self }
    }

    /// The first element's address, for a prefetch. It may lie outside the buffer.
    #[inline(always)]
    pub fn hint(self) -> *const T {
        self.start
    }
}

impl<T: Real> Matrix<T> {
    /// The first element.
    ///
    /// # Safety
    /// It is readable.
    #[inline(always)]
    pub unsafe fn read(self) -> T {
        // SAFETY: the caller vouches for it.
        unsafe { self.address(1).read() }
    }

    /// The first `count` elements, at most a vector of them, and then zeros.
    ///
    /// # Safety
    /// Those elements are readable.
    #[inline(always)]
    pub unsafe fn load<S: Simd>(self, simd: S, count: usize) -> Vector<T, S> {
        let lanes = lanes::<T, S>();
        if count >= lanes {
            // SAFETY: a whole vector is readable. Going through a slice would test each address for null.
            return unsafe { self.address(lanes).cast::<Vector<T, S>>().read_unaligned() };
        }
        // SAFETY: `count` elements are readable.
        unsafe { Lanes::load_first(simd, self.address(count), count) }
    }

    /// Writes the first `count` lanes, or all if there are fewer.
    ///
    /// # Safety
    /// Those elements are writable, and no other thread uses them.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(self, vector: Vector<T, S>, count: usize) {
        let lanes = lanes::<T, S>();
        if count >= lanes {
            // SAFETY: a whole vector is writable.
            return unsafe { self.address(lanes).cast::<Vector<T, S>>().write_unaligned(vector) };
        }
        // SAFETY: `count` elements are writable.
        unsafe { vector.store_first(self.address(count), count) }
    }
}

#[cfg(any(debug_assertions, test))]
#[inline(never)]
fn assert_within<T>(extent: *const [u8], start: *const T, count: usize) {
    let elements = extent.len() / size_of::<T>();
    let first = start.addr().wrapping_sub(extent.addr()) as isize / size_of::<T>() as isize;
    let is_within = usize::try_from(first).is_ok_and(|first| first + count <= elements);
    assert!(is_within, "an access to {count} elements from element {first} of a buffer of {elements}");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "3 elements from element 4 of a buffer of 6")]
    fn an_access_past_the_extent_is_caught() {
        let mut buffer = [0.0_f32; 8];
        Matrix::new(buffer.as_mut_ptr(), 6, 3).at(1, 1).address(3);
    }
}
