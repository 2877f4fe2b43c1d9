//! Vectors of the widest type that an instruction set has.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use std::ops::{Add, Div, Mul, Sub};

use fearless_simd::{Fallback, Level};
use half::{bf16, f16};
use portable::Portable;

pub type Vector<T, S> = <T as Real>::Vector<S>;

/// The most lanes that any vector has.
pub const MOST_LANES: usize = 16;

/// A token that can be made only on a CPU that has the instruction set.
pub trait Simd: Copy + Send + Sync + 'static {
    const REGISTERS: usize;
    /// Whether it outruns the CPU's own prefetcher. With narrower vectors, asking for operands costs more than it saves.
    const OUTRUNS_MEMORY: bool;
    type F32: Lanes<f32, Self>;
    type F64: Lanes<f64, Self>;

    /// See [`vectorized`].
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    /// # Safety
    /// As many values are readable as a vector has.
    unsafe fn widen(self, narrow: Narrow, source: *const u16) -> Self::F32;
    /// To nearest, and ties to even.
    ///
    /// # Safety
    /// As many values are writable as a vector has.
    unsafe fn round(self, narrow: Narrow, vector: Self::F32, target: *mut u16);
}

/// A 16-bit type, whose arithmetic is done in f32.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Narrow {
    F16,
    Bf16,
}

impl Narrow {
    #[inline(always)]
    pub fn widen(self, bits: u16) -> f32 {
        match self {
            Self::F16 => f16::from_bits(bits).to_f32(),
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
        }
    }

    #[inline(always)]
    pub fn round(self, value: f32) -> u16 {
        match self {
            Self::F16 => f16::from_f32(value).to_bits(),
            Self::Bf16 => bf16::from_f32(value).to_bits(),
        }
    }
}

/// One register of `T`s. In memory it is `LEN` adjacent elements.
pub trait Lanes<T, S>:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LEN: usize;

    fn splat(simd: S, value: T) -> Self;
    /// `count` elements, and then zeros.
    ///
    /// # Safety
    /// `count` is below `LEN`, and that many elements are readable.
    unsafe fn load_first(simd: S, source: *const T, count: usize) -> Self;
    /// # Safety
    /// `count` is below `LEN`, and that many elements are writable.
    unsafe fn store_first(self, target: *mut T, count: usize);
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn copysign(self, sign: Self) -> Self;
    /// `then` where `self < bound`, and `otherwise` in the other lanes, which include NaNs.
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self;
    /// Shifts the lowest bits of the mantissa into the exponent.
    fn mantissa_as_exponent(self) -> Self;
    /// The lanes of both in turns: first their low halves, and then their high halves.
    fn interleave(self, other: Self) -> (Self, Self);
    /// The even lanes of `self` and then of `other`; and their odd lanes.
    fn deinterleave(self, other: Self) -> (Self, Self);
}

/// f32 or f64.
pub trait Real: Copy + Default + Send + Sync + 'static {
    const MANTISSA_BITS: u32;
    const EXPONENT_BIAS: f64;
    /// Below this, exp is not a normal number.
    const SMALLEST_EXP_ARGUMENT: f64;
    /// The odd degree at which exp's series is exact to the last bit, within half of ln 2 from 0.
    const SERIES_DEGREE: usize;
    /// ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
    const LN_2: [f64; 2];
    type Vector<S: Simd>: Lanes<Self, S>;

    fn of(value: f64) -> Self;
}

impl Real for f32 {
    const MANTISSA_BITS: u32 = 23;
    const EXPONENT_BIAS: f64 = 127.0;
    const SMALLEST_EXP_ARGUMENT: f64 = -87.3;
    const SERIES_DEGREE: usize = 7;
    const LN_2: [f64; 2] = [355.0 / 512.0, std::f64::consts::LN_2 - 355.0 / 512.0];
    type Vector<S: Simd> = S::F32;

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
    type Vector<S: Simd> = S::F64;

    #[inline(always)]
    fn of(value: f64) -> Self {
        value
    }
}

#[derive(Clone, Copy)]
pub enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(Portable<fearless_simd::Avx2>),
    #[cfg(target_arch = "aarch64")]
    Neon(Portable<fearless_simd::Neon>),
    Scalar(Portable<Fallback>),
}

impl InstructionSet {
    /// Those of this CPU and their names, widest first.
    pub fn available() -> Vec<(&'static str, Self)> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(|simd| ("avx512", Self::Avx512(simd))),
            #[cfg(target_arch = "x86_64")]
            Level::new().as_avx2().map(|simd| ("avx2", Self::Avx2(Portable(simd)))),
            #[cfg(target_arch = "aarch64")]
            Level::new().as_neon().map(|simd| ("neon", Self::Neon(Portable(simd)))),
            Some(("scalar", Self::Scalar(Portable(Fallback::new())))),
        ];
        sets.into_iter().flatten().collect()
    }
}

/// Compiles the body once for each instruction set, and runs it for one. `InstructionSet` must be in scope.
macro_rules! with_simd {
    ($set:expr, |$simd:ident| $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon($simd) => $body,
            InstructionSet::Scalar($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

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
pub(crate) use vectorized;

/// Compiles the body twice, so that whole vectors have code with no test of `count` in it.
macro_rules! with_count {
    ($left:expr, $lanes:expr, |$count:ident| $body:expr) => {
        match $left {
            $count if $count < $lanes => $body,
            _ => {
                let $count = $lanes;
                $body
            }
        }
    };
}
pub(crate) use with_count;

#[inline(always)]
pub const fn lanes<T: Real, S: Simd>() -> usize {
    <Vector<T, S>>::LEN
}

#[inline(always)]
pub fn splat<T: Real, S: Simd>(simd: S, value: f64) -> Vector<T, S> {
    Lanes::splat(simd, T::of(value))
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

/// Copies fewer than 16 elements without a call, which would spill every vector register.
///
/// # Safety
/// `count` is below 16, that many elements of `source` are readable and of `target` writable, and they do not overlap.
#[inline(always)]
pub unsafe fn copy_few<T>(source: *const T, target: *mut T, count: usize) {
    for size in [8, 4, 2, 1] {
        if count & size != 0 {
            let done = count & !(2 * size - 1);
            // SAFETY: the pieces lie within the `count` elements that the caller vouches for.
            unsafe { source.add(done).copy_to_nonoverlapping(target.add(done), size) }
        }
    }
}
