//! Vectors of the widest type that an instruction set has.

use fearless_simd::{Simd, SimdBase, SimdFloatElement};
use tch::Kind;

pub type Vector<T, S> = <T as SimdFloatElement>::Native<S>;

/// The most lanes that any vector has.
pub const MOST_LANES: usize = 16;

/// f32 or f64.
pub trait Real: SimdFloatElement + Send + Sync + 'static {
    const KIND: Kind;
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
    const KIND: Kind = Kind::Float;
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
    const KIND: Kind = Kind::Double;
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

/// Copies a register tile to memory, so that it can be passed by address. The writes are volatile because the compiler
/// would elide a plain copy and keep the tile itself in memory, storing every accumulator in every iteration.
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

/// Runs a block with an instruction set enabled. A function that it calls must be inlined, or use this macro itself.
/// The block is a closure, and a captured value is not a compile-time constant, so call [`lanes`] inside it.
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
