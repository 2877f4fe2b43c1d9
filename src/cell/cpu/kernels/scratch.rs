//! Working memory that each thread keeps between calls, so that it is not paged in afresh. Its contents are never reused.

use std::{cell::RefCell, mem::MaybeUninit};

use super::{matrix::Matrix, simd::Real};

/// Larger buffers go back to the allocator.
const MOST_KEPT_BYTES: usize = 4 << 20;

#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "it is reached through pointers")] MaybeUninit<[u8; 64]>);

thread_local! {
    static FREE: RefCell<Vec<Vec<CacheLine>>> = const { RefCell::new(Vec::new()) };
}

/// Calls `work` with a contiguous matrix, uninitialised and aligned to a cache line. Calls may nest.
pub fn with_scratch<T: Real, R>(rows: usize, columns: usize, work: impl FnOnce(Matrix<T>) -> R) -> R {
    let elements = rows * columns;
    let bytes = elements * size_of::<T>();
    let mut buffer = FREE.with_borrow_mut(Vec::pop).unwrap_or_default();
    buffer.reserve_exact(bytes.div_ceil(size_of::<CacheLine>()));
    let result = work(Matrix::new(buffer.as_mut_ptr().cast(), elements, columns));
    if bytes <= MOST_KEPT_BYTES {
        FREE.with_borrow_mut(|free| free.push(buffer));
    }
    result
}
