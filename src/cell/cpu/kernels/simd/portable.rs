//! AVX2, NEON and plain arrays, from fearless_simd.

use std::ops::{Add, Div, Mul, Sub};

use fearless_simd::{Select, SimdBase, SimdFloat, SimdFloatElement};

use super::{Lanes, MOST_LANES, Real, Simd};

#[derive(Clone, Copy)]
pub struct Portable<S>(pub(super) S);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Native<T: SimdFloatElement, S: fearless_simd::Simd>(T::Native<S>);

impl<S: fearless_simd::Simd> Simd for Portable<S> {
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };
    type F32 = Native<f32, S>;
    type F64 = Native<f64, S>;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.vectorize(work)
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident),*) => {$(
        impl<T: SimdFloatElement, S: fearless_simd::Simd> $operator for Native<T, S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }
    )*};
}
operators!(Add::add, Sub::sub, Mul::mul, Div::div);

impl<T: SimdFloatElement + Real, S: fearless_simd::Simd> Lanes<T, Portable<S>> for Native<T, S> {
    const LEN: usize = <T::Native<S> as SimdBase<S>>::LEN;

    #[inline(always)]
    fn splat(simd: Portable<S>, value: T) -> Self {
        Self(SimdBase::splat(simd.0, value))
    }

    #[inline(always)]
    unsafe fn load_first(simd: Portable<S>, source: *const T, count: usize) -> Self {
        #[cfg(target_arch = "x86_64")]
        if size_of::<Self>() == 32 && simd.0.level().as_avx2().is_some() {
            use std::arch::x86_64::_mm256_maskload_epi32;
            // SAFETY: the CPU has AVX2, words outside the mask are not read, and any 32 bytes are a vector.
            return unsafe { std::mem::transmute_copy(&_mm256_maskload_epi32(source.cast(), avx2_mask::<T>(count))) };
        }
        let mut padded = [T::default(); MOST_LANES];
        // SAFETY: `count` elements are readable, and fit.
        unsafe { copy_few(source, padded.as_mut_ptr(), count) };
        Self(SimdBase::from_slice(simd.0, &padded[..Self::LEN]))
    }

    /// AVX2 has a masked store too, but it is slow on AMD's cores.
    #[inline(always)]
    unsafe fn store_first(self, target: *mut T, count: usize) {
        let mut padded = [T::default(); MOST_LANES];
        self.0.store_slice(&mut padded[..Self::LEN]);
        // SAFETY: `count` elements are writable, and are fewer than the lanes.
        unsafe { copy_few(padded.as_ptr(), target, count) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(self.0.mul_add(factor.0, term.0))
    }

    #[inline(always)]
    fn copysign(self, sign: Self) -> Self {
        Self(self.0.copysign(sign.0))
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self(self.0.simd_lt(bound.0).select(then.0, otherwise.0))
    }

    #[inline(always)]
    fn mantissa_as_exponent(self) -> Self {
        Self(SimdFloat::from_bits(self.0.to_bits() << <T as Real>::MANTISSA_BITS))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        let (low, high) = self.0.interleave(other.0);
        (Self(low), Self(high))
    }

    #[inline(always)]
    fn deinterleave(self, other: Self) -> (Self, Self) {
        let (even, odd) = self.0.deinterleave(other.0);
        (Self(even), Self(odd))
    }
}

/// All ones in the first `count` elements.
///
/// # Safety
/// The CPU has AVX2.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn avx2_mask<T>(count: usize) -> std::arch::x86_64::__m256i {
    use std::arch::x86_64::{_mm256_cmpgt_epi32, _mm256_set1_epi32, _mm256_setr_epi32};
    let words = (count * size_of::<T>() / 4) as i32;
    // SAFETY: the caller vouches for the instructions.
    unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(words), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
}

/// Copies fewer than 8 elements without a call, which would spill every vector register.
///
/// # Safety
/// `count` is below 8, that many elements of `source` are readable and of `target` writable, and they do not overlap.
#[inline(always)]
unsafe fn copy_few<T>(source: *const T, target: *mut T, count: usize) {
    for size in [4, 2, 1] {
        if count & size != 0 {
            let done = count & !(2 * size - 1);
            // SAFETY: the pieces lie within the `count` elements that the caller vouches for.
            unsafe { source.add(done).copy_to_nonoverlapping(target.add(done), size) }
        }
    }
}
