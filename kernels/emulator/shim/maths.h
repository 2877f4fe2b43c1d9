// CUDA's maths on top of the C library's. The fast intrinsics are as exact here as the slow ones.
#pragma once

#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

// glibc declares several of these names for its own use, hence macros.
#define __expf(x) expf(x)
#define __exp10f(x) exp10f(x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define __log10f(x) log10f(x)
#define __sinf(x) sinf(x)
#define __cosf(x) cosf(x)
#define __tanf(x) tanf(x)
#define __tanhf(x) tanhf(x)
#define __powf(x, y) powf(x, y)

#define LLTM_ROUNDED(prefix, T)                                \
  inline T __##prefix##add_rn(T a, T b) { return a + b; }      \
  inline T __##prefix##sub_rn(T a, T b) { return a - b; }      \
  inline T __##prefix##mul_rn(T a, T b) { return a * b; }      \
  inline T __##prefix##div_rn(T a, T b) { return a / b; }      \
  inline T __##prefix##rcp_rn(T a) { return 1 / a; }           \
  inline T __##prefix##sqrt_rn(T a) { return sqrt(a); }        \
  inline T rsqrt(T a) { return 1 / sqrt(a); }

LLTM_ROUNDED(f, float)
LLTM_ROUNDED(d, double)

inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float __fdividef(float a, float b) { return a / b; }
inline float fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float a) { return rsqrt(a); }
inline float __frsqrt_rn(float a) { return rsqrt(a); }
inline float __saturatef(float a) { return fminf(fmaxf(a, 0), 1); }

// As on the device, the floating-point forms drop a NaN.
template <typename A, typename B, typename T = std::common_type_t<A, B>>
constexpr T min(A a, B b) {
  return T(b) < T(a) || a != a ? T(b) : T(a);
}
template <typename A, typename B, typename T = std::common_type_t<A, B>>
constexpr T max(A a, B b) {
  return T(b) > T(a) || a != a ? T(b) : T(a);
}

inline int __float_as_int(float a) { return __builtin_bit_cast(int, a); }
inline unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
inline float __int_as_float(int a) { return __builtin_bit_cast(float, a); }
inline float __uint_as_float(unsigned a) { return __builtin_bit_cast(float, a); }
inline long long __double_as_longlong(double a) { return __builtin_bit_cast(long long, a); }
inline double __longlong_as_double(long long a) { return __builtin_bit_cast(double, a); }
inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __ffs(int a) { return __builtin_ffs(a); }
inline int __clz(int a) { return a ? __builtin_clz(a) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }
