// Atomics. Fibers switch only at barriers, so a plain update is atomic; checked mode is told that it is one.
#pragma once

#include "runtime.h"

#define LLTM_ATOMIC(name, T, result)                                                                 \
  __attribute__((no_sanitize("thread"), noinline)) inline T lltm_##name(T* address, T value, T expected) { \
    const T old = *address;                                                                          \
    *address = (result);                                                                             \
    return old;                                                                                      \
  }

#define LLTM_ATOMIC_UPDATE(name, T, result)          \
  LLTM_ATOMIC(name, T, result)                       \
  __forceinline__ T name(T* address, T value) {      \
    lltm_emulator_atomic(address, sizeof(T));        \
    return lltm_##name(address, value, value);       \
  }

#define LLTM_INTEGER_ATOMICS(T)                                    \
  LLTM_ATOMIC_UPDATE(atomicAdd, T, old + value)                    \
  LLTM_ATOMIC_UPDATE(atomicSub, T, old - value)                    \
  LLTM_ATOMIC_UPDATE(atomicExch, T, value)                         \
  LLTM_ATOMIC_UPDATE(atomicMin, T, old < value ? old : value)      \
  LLTM_ATOMIC_UPDATE(atomicMax, T, old < value ? value : old)      \
  LLTM_ATOMIC_UPDATE(atomicAnd, T, old & value)                    \
  LLTM_ATOMIC_UPDATE(atomicOr, T, old | value)                     \
  LLTM_ATOMIC_UPDATE(atomicXor, T, old ^ value)                    \
  LLTM_ATOMIC(atomicCAS, T, old == expected ? value : old)         \
  __forceinline__ T atomicCAS(T* address, T expected, T value) {   \
    lltm_emulator_atomic(address, sizeof(T));                      \
    return lltm_atomicCAS(address, value, expected);               \
  }

LLTM_INTEGER_ATOMICS(int)
LLTM_INTEGER_ATOMICS(unsigned)
LLTM_INTEGER_ATOMICS(unsigned long long)
LLTM_ATOMIC_UPDATE(atomicAdd, float, old + value)
LLTM_ATOMIC_UPDATE(atomicAdd, double, old + value)
LLTM_ATOMIC_UPDATE(atomicExch, float, value)
LLTM_ATOMIC_UPDATE(atomicInc, unsigned, old >= value ? 0 : old + 1)
LLTM_ATOMIC_UPDATE(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)

#define atomicAdd_block atomicAdd
