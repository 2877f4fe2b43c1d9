//! AVX-512 as Skylake has it. fearless_simd's needs Ice Lake, and has no masked loads and stores.

use std::{
    arch::x86_64::*,
    mem::transmute,
    ops::{Add, Div, Mul, Sub},
};

use super::{Lanes, Narrow, Real, Simd};

#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let is_present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("bmi2");
        is_present.then_some(Self(()))
    }
}

impl Simd for Avx512 {
    const REGISTERS: usize = 32;
    const OUTRUNS_MEMORY: bool = true;
    type F32 = F32x16;
    type F64 = F64x8;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512dq,avx512vl,bmi2")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    unsafe fn widen(self, narrow: Narrow, source: *const u16) -> F32x16 {
        // SAFETY: the CPU has the instructions, and the caller vouches for the values.
        F32x16(unsafe {
            let bits = _mm256_loadu_si256(source.cast());
            match narrow {
                Narrow::F16 => _mm512_cvtph_ps(bits),
                Narrow::Bf16 => _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(bits))),
            }
        })
    }

    #[inline(always)]
    unsafe fn round(self, narrow: Narrow, F32x16(vector): F32x16, target: *mut u16) {
        // SAFETY: the CPU has the instructions, and the caller vouches for the target.
        unsafe {
            let rounded = match narrow {
                Narrow::F16 => _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector),
                Narrow::Bf16 => {
                    let bits = _mm512_castps_si512(vector);
                    let is_odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
                    let is_number = _mm512_cmp_ps_mask::<_CMP_ORD_Q>(vector, vector);
                    let half = _mm512_add_epi32(_mm512_set1_epi32(0x7fff), is_odd);
                    let raised = _mm512_mask_add_epi32(_mm512_set1_epi32(-1), is_number, bits, half);
                    _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(raised))
                }
            };
            _mm256_storeu_si256(target.cast(), rounded)
        }
    }
}

/// A vector can be made only from the token, which is why its methods may call the intrinsics.
macro_rules! vector {
    (
        $name:ident($register:ty): [$element:ty; $len:literal], indices: $index:ty,
        operators: [$($operator:ident::$method:ident = $arithmetic:ident),*],
        splat = $splat:ident, load = $load:ident, store = $store:ident, mul_add = $mul_add:ident,
        compare = $compare:ident, blend = $blend:ident, shift = $shift:ident, permute = $permute:ident,
        to_bits = $to_bits:ident, from_bits = $from_bits:ident,
    ) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name($register);

        $(impl $operator for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: the CPU has the instruction.
                Self(unsafe { $arithmetic(self.0, other.0) })
            }
        })*

        impl $name {
            /// Lane `i` of the result is lane `source(i)` of `self` and `other` end to end.
            #[inline(always)]
            fn permute(self, other: Self, source: impl Fn(usize) -> usize) -> Self {
                let mut indices: [$index; $len] = [0; $len];
                for (lane, index) in indices.iter_mut().enumerate() {
                    *index = source(lane) as $index;
                }
                // SAFETY: the CPU has the instruction, and any 64 bytes are a vector of integers.
                Self(unsafe { $permute(self.0, transmute::<[$index; $len], __m512i>(indices), other.0) })
            }
        }

        impl Lanes<$element, Avx512> for $name {
            const LEN: usize = $len;

            #[inline(always)]
            fn splat(_: Avx512, value: $element) -> Self {
                // SAFETY: the CPU has the instruction.
                Self(unsafe { $splat(value) })
            }

            #[inline(always)]
            unsafe fn load_first(_: Avx512, source: *const $element, count: usize) -> Self {
                // SAFETY: lanes outside the mask are not read.
                Self(unsafe { $load(((1_u32 << count) - 1) as _, source) })
            }

            #[inline(always)]
            unsafe fn store_first(self, target: *mut $element, count: usize) {
                // SAFETY: lanes outside the mask are not written.
                unsafe { $store(target, ((1_u32 << count) - 1) as _, self.0) }
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, term: Self) -> Self {
                // SAFETY: the CPU has the instruction.
                Self(unsafe { $mul_add(self.0, factor.0, term.0) })
            }

            #[inline(always)]
            fn copysign(self, sign: Self) -> Self {
                const FIRST_CHOOSES_SECOND_OR_THIRD: i32 = 0xca;
                // SAFETY: the CPU has the instructions.
                Self(unsafe {
                    let sign_bit = $to_bits($splat(-0.0));
                    let sign = $to_bits(sign.0);
                    let value = $to_bits(self.0);
                    $from_bits(_mm512_ternarylogic_epi32::<FIRST_CHOOSES_SECOND_OR_THIRD>(sign_bit, sign, value))
                })
            }

            #[inline(always)]
            fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
                // SAFETY: the CPU has the instructions.
                Self(unsafe { $blend($compare::<_CMP_LT_OQ>(self.0, bound.0), otherwise.0, then.0) })
            }

            #[inline(always)]
            fn mantissa_as_exponent(self) -> Self {
                // SAFETY: the CPU has the instruction.
                Self(unsafe { $from_bits($shift::<{ <$element as Real>::MANTISSA_BITS }>($to_bits(self.0))) })
            }

            #[inline(always)]
            fn interleave(self, other: Self) -> (Self, Self) {
                let low = |lane: usize| lane / 2 + lane % 2 * $len;
                (self.permute(other, low), self.permute(other, |lane| low(lane) + $len / 2))
            }

            #[inline(always)]
            fn deinterleave(self, other: Self) -> (Self, Self) {
                (self.permute(other, |lane| 2 * lane), self.permute(other, |lane| 2 * lane + 1))
            }
        }
    };
}

vector! {
    F32x16(__m512): [f32; 16], indices: i32,
    operators: [
        Add::add = _mm512_add_ps, Sub::sub = _mm512_sub_ps, Mul::mul = _mm512_mul_ps, Div::div = _mm512_div_ps
    ],
    splat = _mm512_set1_ps, load = _mm512_maskz_loadu_ps, store = _mm512_mask_storeu_ps, mul_add = _mm512_fmadd_ps,
    compare = _mm512_cmp_ps_mask, blend = _mm512_mask_blend_ps, shift = _mm512_slli_epi32,
    permute = _mm512_permutex2var_ps, to_bits = _mm512_castps_si512, from_bits = _mm512_castsi512_ps,
}

vector! {
    F64x8(__m512d): [f64; 8], indices: i64,
    operators: [
        Add::add = _mm512_add_pd, Sub::sub = _mm512_sub_pd, Mul::mul = _mm512_mul_pd, Div::div = _mm512_div_pd
    ],
    splat = _mm512_set1_pd, load = _mm512_maskz_loadu_pd, store = _mm512_mask_storeu_pd, mul_add = _mm512_fmadd_pd,
    compare = _mm512_cmp_pd_mask, blend = _mm512_mask_blend_pd, shift = _mm512_slli_epi64,
    permute = _mm512_permutex2var_pd, to_bits = _mm512_castpd_si512, from_bits = _mm512_castsi512_pd,
}
