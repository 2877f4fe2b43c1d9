// Lets a host compiler build a .cu file. It is included ahead of the file, as nvcc does with its own.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define LLTM_EMULATOR 1
#define __CUDA_ARCH__ 900

#define __host__
#define __device__
#define __global__
#define __constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// A block's threads are fibers of one host thread, so its thread-local storage is shared memory.
#ifdef __SANITIZE_THREAD__
// Wide gaps keep an overrun of one array from landing in the next.
#define __shared__ thread_local __attribute__((aligned(65536)))
#else
#define __shared__ thread_local
#endif

#include "atomics.h"
#include "maths.h"
#include "runtime.h"
#include "vectors.h"
#include "warp.h"

// After the standard headers, which spell an attribute this way.
#define __noinline__

#define __syncthreads() ((void)lltm_emulator_barrier(__COUNTER__, false))
#define __syncthreads_count(vote) lltm_emulator_barrier(__COUNTER__, (vote))
#define __syncthreads_or(vote) int(__syncthreads_count(vote) != 0)
#define __syncthreads_and(vote) int(__syncthreads_count(!(vote)) == 0)
#define __trap() lltm_emulator_trap("__trap() was called")

template <typename T>
__forceinline__ T __ldg(const T* address) {
  return *address;
}
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg

// The C library's versions would hide their accesses from checked mode.
__forceinline__ void* lltm_memcpy(void* target, const void* source, size_t bytes) {
  for (size_t n = 0; n < bytes; ++n) static_cast<char*>(target)[n] = static_cast<const char*>(source)[n];
  return target;
}
__forceinline__ void* lltm_memset(void* target, int value, size_t bytes) {
  for (size_t n = 0; n < bytes; ++n) static_cast<char*>(target)[n] = char(value);
  return target;
}
#define memcpy lltm_memcpy
#define memset lltm_memset

#define LLTM_EXPORT extern "C" __attribute__((visibility("default")))

#define LLTM_ENTRY(entry, body, Arguments, threads)                                              \
  LLTM_EXPORT void entry(const void* lltm_parameters) {                                          \
    const Arguments lltm_arguments = *static_cast<const Arguments*>(lltm_parameters);            \
    body(lltm_arguments);                                                                        \
  }                                                                                              \
  LLTM_EXPORT const unsigned entry##_limits[2] = {sizeof(Arguments), threads};

#ifdef __SANITIZE_THREAD__
// Its presence marks a checked module, and its address leads the driver to the shared arrays.
thread_local char lltm_anchor;
LLTM_EXPORT char* lltm_find_anchor() { return &lltm_anchor; }
#endif
