// Shuffles, votes and __syncwarp.
#pragma once

#include "runtime.h"
#include "vectors.h"

__forceinline__ int lltm_lane() { return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32; }

// `position` counts from the start of the lane's own group of `width`.
template <typename T>
__forceinline__ T lltm_shuffle(unsigned mask, T value, int width, int position) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 8 bytes");
  if (width < 1 || width > 32 || (width & (width - 1))) lltm_emulator_trap("a shuffle's width is not a power of 2 up to 32");
  union {
    unsigned long long bits;
    T value;
  } word = {0};
  word.value = value;
  word.bits = lltm_emulator_warp(LltmWarpOperation::shuffle, mask, word.bits, (lltm_lane() & -width) + position);
  return word.value;
}

template <typename T>
__forceinline__ T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return lltm_shuffle(mask, value, width, source & (width - 1));
}

template <typename T>
__forceinline__ T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int own = lltm_lane() & (width - 1), other = own - int(delta % 32);
  return lltm_shuffle(mask, value, width, other >= 0 ? other : own);
}

template <typename T>
__forceinline__ T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int own = lltm_lane() & (width - 1), other = own + int(delta % 32);
  return lltm_shuffle(mask, value, width, other < width ? other : own);
}

// Earlier groups can be read, and later ones cannot.
template <typename T>
__forceinline__ T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = lltm_lane(), other = (lane ^ (bits & 31)) - (lane & -width);
  return lltm_shuffle(mask, value, width, other < width ? other : lane & (width - 1));
}

__forceinline__ unsigned __ballot_sync(unsigned mask, int vote) {
  return lltm_emulator_warp(LltmWarpOperation::ballot, mask, vote != 0, 0);
}
__forceinline__ int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
__forceinline__ int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
__forceinline__ void __syncwarp(unsigned mask = 0xffffffff) { lltm_emulator_warp(LltmWarpOperation::sync, mask, 0, 0); }

#define __activemask() unsigned(lltm_emulator_warp(LltmWarpOperation::active_mask, 0, __COUNTER__, 0))
