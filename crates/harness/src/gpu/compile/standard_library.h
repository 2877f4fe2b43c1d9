// What kernels commonly take from C's and C++'s standard headers, for NVRTC, which has none.
#pragma once

#define INFINITY __builtin_huge_valf()
#define NAN __builtin_nanf("")
#define M_PI 3.14159265358979323846
#define FLT_MIN 0x1p-126f
#define FLT_MAX 0x1.fffffep127f
#define FLT_EPSILON 0x1p-23f
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_EPSILON 0x1p-52
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using intptr_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

namespace std {
using ::int32_t, ::int64_t, ::ptrdiff_t, ::size_t, ::uint32_t, ::uint64_t, ::uintptr_t;
using ::abs, ::exp, ::expm1, ::fabs, ::fma, ::fmax, ::fmin, ::isinf, ::isnan, ::log, ::log1p, ::pow, ::sqrt, ::tanh;

template <bool, typename Then, typename> struct conditional { using type = Then; };
template <typename Then, typename Else> struct conditional<false, Then, Else> { using type = Else; };
template <bool IF, typename Then, typename Else> using conditional_t = typename conditional<IF, Then, Else>::type;

template <bool, typename = void> struct enable_if {};
template <typename T> struct enable_if<true, T> { using type = T; };
template <bool IF, typename T = void> using enable_if_t = typename enable_if<IF, T>::type;

template <typename, typename> struct is_same { static constexpr bool value = false; };
template <typename T> struct is_same<T, T> { static constexpr bool value = true; };
template <typename A, typename B> constexpr bool is_same_v = is_same<A, B>::value;
}  // namespace std
