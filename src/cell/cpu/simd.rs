//! Vectors of the widest type that an instruction set has, and the matrices that kernels walk.

use fearless_simd::{Simd, SimdBase, SimdFloatElement};

pub type Vector<T, S> = <T as SimdFloatElement>::Native<S>;

/// The most lanes that any vector has.
pub const MOST_LANES: usize = 16;

/// f32 or f64.
pub trait Real: SimdFloatElement + Send + Sync + 'static {
    const MANTISSA_BITS: u32;
    const EXPONENT_BIAS: f64;
    /// Below this, exp is not a normal number.
    const SMALLEST_EXP_ARGUMENT: f64;
    /// The degree at which exp's series is exact to the last bit, within half of ln 2 from 0.
    const SERIES_DEGREE: usize;
    /// ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
    const LN_2: [f64; 2];

    fn of(value: f64) -> Self;
}

impl Real for f32 {
    const MANTISSA_BITS: u32 = 23;
    const EXPONENT_BIAS: f64 = 127.0;
    const SMALLEST_EXP_ARGUMENT: f64 = -87.3;
    const SERIES_DEGREE: usize = 7;
    const LN_2: [f64; 2] = [355.0 / 512.0, std::f64::consts::LN_2 - 355.0 / 512.0];

    #[inline(always)]
    fn of(value: f64) -> Self {
        value as f32
    }
}

impl Real for f64 {
    const MANTISSA_BITS: u32 = 52;
    const EXPONENT_BIAS: f64 = 1023.0;
    const SMALLEST_EXP_ARGUMENT: f64 = -708.3;
    const SERIES_DEGREE: usize = 13;
    const LN_2: [f64; 2] = [2_977_044_471.0 / 4_294_967_296.0, 1.908_214_929_270_587_7e-10];

    #[inline(always)]
    fn of(value: f64) -> Self {
        value
    }
}

#[inline(always)]
pub const fn lanes<T: Real, S: Simd>() -> usize {
    <Vector<T, S> as SimdBase<S>>::LEN
}

/// AVX-512 and NEON have 32 vector registers, and the rest have 16.
#[inline(always)]
pub const fn has_many_registers<S: Simd>() -> bool {
    lanes::<f32, S>() == 16 || cfg!(target_arch = "aarch64")
}

#[inline(always)]
pub fn splat<T: Real, S: Simd>(simd: S, value: f64) -> Vector<T, S> {
    SimdBase::splat(simd, T::of(value))
}

/// A copy of a tile, to be passed by address. The compiler would merge a plain copy with the
/// tile itself, and then store every sum at every step of the loop that makes them.
#[inline(always)]
pub fn spilled<V: Copy, const ROWS: usize, const VECTORS: usize>(tile: &[[V; VECTORS]; ROWS]) -> [[V; VECTORS]; ROWS] {
    let mut copy = std::mem::MaybeUninit::<[[V; VECTORS]; ROWS]>::uninit();
    for (row, vectors) in tile.iter().enumerate() {
        for (index, &vector) in vectors.iter().enumerate() {
            // SAFETY: the copy has the tile's size.
            unsafe { copy.as_mut_ptr().cast::<V>().add(row * VECTORS + index).write_volatile(vector) }
        }
    }
    // SAFETY: every element has been written.
    unsafe { copy.assume_init() }
}

/// Rows of adjacent elements. It carries no size: each kernel states what it reads and writes.
#[derive(Clone, Copy)]
pub struct Matrix<T> {
    pub start: *mut T,
    pub stride: usize,
}

// SAFETY: it is only an address. The code that shares one gives each thread its own elements to write.
unsafe impl<T> Sync for Matrix<T> {}

impl<T: Real> Matrix<T> {
    /// The part that starts at an element.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self { start: self.start.wrapping_add(row * self.stride + column), ..self }
    }

    /// Asks for the first element's line in L2. Any address is allowed.
    #[inline(always)]
    pub fn prefetch(self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and x86-64 always has SSE.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(self.start.cast())
        }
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
            return unsafe { self.start.cast::<Vector<T, S>>().read_unaligned() };
        }
        let mut padded = [T::default(); MOST_LANES];
        // SAFETY: `count` elements are readable, and fit.
        unsafe { copy_few(self.start, padded.as_mut_ptr(), count) };
        SimdBase::from_slice(simd, &padded[..lanes])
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
            return unsafe { self.start.cast::<Vector<T, S>>().write_unaligned(vector) };
        }
        let mut padded = [T::default(); MOST_LANES];
        vector.store_slice(&mut padded[..lanes]);
        // SAFETY: `count` elements are writable, and are fewer than the lanes.
        unsafe { copy_few(padded.as_ptr(), self.start, count) }
    }
}

/// Copies fewer than 16 elements without a call, which would spill every vector register.
#[inline(always)]
unsafe fn copy_few<T>(source: *const T, target: *mut T, count: usize) {
    for size in [8, 4, 2, 1] {
        if count & size != 0 {
            let done = count & !(2 * size - 1);
            // SAFETY: the pieces lie within the `count` elements that the caller vouches for.
            unsafe { source.add(done).copy_to_nonoverlapping(target.add(done), size) }
        }
    }
}

/// Runs a block with an instruction set enabled. All that it calls must be inlined, or do the same.
/// What it captures is no longer a constant, so ask for [`lanes`] inside it.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $simd.vectorize(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(super) use vectorized;

/// Covers a range of rows with tiles, largest first. In the body, `$size` is a constant.
macro_rules! for_row_tiles {
    ($rows:expr, $largest:expr, |$row:ident, $size:ident| $body:expr) => {{
        let (mut $row, end) = ($rows.start, $rows.end);
        for_row_tiles!(@sizes $row, end, $largest, $size, $body, 8 6 4 2 1);
    }};
    (@sizes $row:ident, $end:ident, $largest:expr, $size:ident, $body:expr, $($value:literal)*) => {$(
        if const { $value == $largest || ($value < $largest && $value != 6) } {
            const $size: usize = $value;
            // Two tiles of 4 rows beat one of 6 and one of 2.
            while $row + $size <= $end && !($size == 6 && $row + 8 == $end) {
                $body;
                $row += $size;
            }
        }
    )*};
}
pub(super) use for_row_tiles;
