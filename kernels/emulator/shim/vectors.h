// CUDA's vector types, with its alignments, and the built-in indices.
#pragma once

#include "runtime.h"

#define LLTM_VECTORS(name, T)                                                          \
  struct name##1 { T x; };                                                             \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                   \
  struct name##3 { T x, y, z; };                                                       \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; };        \
  inline name##1 make_##name##1(T x) { return {x}; }                                   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                           \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                   \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

LLTM_VECTORS(char, signed char)
LLTM_VECTORS(uchar, unsigned char)
LLTM_VECTORS(short, short)
LLTM_VECTORS(ushort, unsigned short)
LLTM_VECTORS(int, int)
LLTM_VECTORS(uint, unsigned)
LLTM_VECTORS(longlong, long long)
LLTM_VECTORS(ulonglong, unsigned long long)
LLTM_VECTORS(float, float)
LLTM_VECTORS(double, double)

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// Constant for any one fiber: the driver sets them at each switch.
extern "C" const uint3 threadIdx, blockIdx;
extern "C" const dim3 blockDim, gridDim;
constexpr int warpSize = 32;
