//! AVX2, NEON and plain arrays, from fearless_simd.

use std::ops::{Add, Div, Mul, Sub};

use fearless_simd::{Select, SimdBase, SimdFloat, SimdFloatElement};

#[cfg(target_arch = "x86_64")]
use super::avx2;
use super::{Lanes, MOST_LANES, Narrow, Real, Simd, copy_few};

#[derive(Clone, Copy)]
pub struct Portable<S>(pub(super) S);

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Native<T: SimdFloatElement, S: fearless_simd::Simd>(T::Native<S>);

impl<S: fearless_simd::Simd> Simd for Portable<S> {
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };
    const OUTRUNS_MEMORY: bool = false;
    type F32 = Native<f32, S>;
    type F64 = Native<f64, S>;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        self.0.vectorize(work)
    }

    #[inline(always)]
    unsafe fn widen(self, narrow: Narrow, source: *const u16) -> Self::F32 {
        #[cfg(target_arch = "x86_64")]
        if size_of::<Self::F32>() == 32 && self.0.level().as_avx2().is_some() {
            // SAFETY: the CPU has AVX2 and F16C, the caller vouches for the values, and any 32 bytes are a vector.
            return unsafe { std::mem::transmute_copy(&avx2::widen(narrow, source)) };
        }
        let mut values = [0.0; MOST_LANES];
        let values = &mut values[..<Self::F32 as Lanes<f32, Self>>::LEN];
        for (lane, value) in values.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the values.
            *value = narrow.widen(unsafe { source.add(lane).read() });
        }
        Native(SimdBase::from_slice(self.0, values))
    }

    #[inline(always)]
    unsafe fn round(self, narrow: Narrow, vector: Self::F32, target: *mut u16) {
        #[cfg(target_arch = "x86_64")]
        if size_of::<Self::F32>() == 32 && self.0.level().as_avx2().is_some() {
            // SAFETY: as in `widen`.
            return unsafe { avx2::round(narrow, std::mem::transmute_copy(&vector), target) };
        }
        for (lane, &value) in vector.0.as_slice().iter().enumerate() {
            // SAFETY: the caller vouches for the target.
            unsafe { target.add(lane).write(narrow.round(value)) }
        }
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
            return unsafe { std::mem::transmute_copy(&_mm256_maskload_epi32(source.cast(), avx2::mask::<T>(count))) };
        }
        let mut padded = [T::default(); MOST_LANES];
        // SAFETY: `count` elements are readable, and fit.
        unsafe { copy_few(source, padded.as_mut_ptr(), count % Self::LEN) };
        Self(SimdBase::from_slice(simd.0, &padded[..Self::LEN]))
    }

    /// AVX2 has a masked store too, but it is slow on AMD's cores.
    #[inline(always)]
    unsafe fn store_first(self, target: *mut T, count: usize) {
        let mut padded = [T::default(); MOST_LANES];
        self.0.store_slice(&mut padded[..Self::LEN]);
        // SAFETY: `count` elements are writable, and are fewer than the lanes.
        unsafe { copy_few(padded.as_ptr(), target, count % Self::LEN) }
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
