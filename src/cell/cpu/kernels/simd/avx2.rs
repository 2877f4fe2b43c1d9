//! What fearless_simd lacks of AVX2 and F16C.

use std::arch::x86_64::*;

use super::Narrow;

/// All ones in the first `count` elements.
///
/// # Safety
/// The CPU has AVX2.
#[inline(always)]
pub unsafe fn mask<T>(count: usize) -> __m256i {
    let words = (count * size_of::<T>() / 4) as i32;
    // SAFETY: the caller vouches for the instructions.
    unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(words), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
}

/// # Safety
/// The CPU has AVX2 and F16C, and 8 values are readable.
#[inline(always)]
pub unsafe fn widen(narrow: Narrow, source: *const u16) -> __m256 {
    // SAFETY: the caller vouches for the instructions and the values.
    unsafe {
        let bits = _mm_loadu_si128(source.cast());
        match narrow {
            Narrow::F16 => _mm256_cvtph_ps(bits),
            // One shuffle within each half, where a zero extension would cross them and need a shift.
            Narrow::Bf16 => {
                const ZERO: i8 = -1;
                #[rustfmt::skip]
                let into_high_halves = _mm256_setr_epi8(
                    ZERO, ZERO, 0, 1, ZERO, ZERO, 2, 3, ZERO, ZERO, 4, 5, ZERO, ZERO, 6, 7,
                    ZERO, ZERO, 8, 9, ZERO, ZERO, 10, 11, ZERO, ZERO, 12, 13, ZERO, ZERO, 14, 15,
                );
                _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits), into_high_halves))
            }
        }
    }
}

/// # Safety
/// The CPU has AVX2 and F16C, and 8 values are writable.
#[inline(always)]
pub unsafe fn round(narrow: Narrow, vector: __m256, target: *mut u16) {
    // SAFETY: the caller vouches for the instructions and the target.
    unsafe {
        let rounded = match narrow {
            Narrow::F16 => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector),
            Narrow::Bf16 => {
                let bits = _mm256_castps_si256(vector);
                let is_odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
                let raised = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), is_odd);
                let is_nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(vector, vector));
                let high = _mm256_srli_epi32::<16>(_mm256_or_si256(raised, is_nan));
                _mm_packus_epi32(_mm256_castsi256_si128(high), _mm256_extracti128_si256::<1>(high))
            }
        };
        _mm_storeu_si128(target.cast(), rounded)
    }
}
