// What a kernel compiled for the CPU calls in the stand-in driver.
#pragma once

#pragma GCC visibility push(default)

struct LltmIndex {
  unsigned x, y, z;
};

enum class LltmWarpOperation { sync, shuffle, ballot, active_mask };

extern "C" {

// Returns how many threads arrived with `vote` set. `site` tells barriers apart.
int lltm_emulator_barrier(int site, bool vote);

// Waits for the lanes in `mask`. A shuffle returns the value of lane `source`.
unsigned long long lltm_emulator_warp(LltmWarpOperation operation, unsigned mask, unsigned long long value, int source);

void lltm_emulator_atomic(const void* address, unsigned long bytes);
void* lltm_emulator_dynamic_shared();
[[noreturn]] void lltm_emulator_trap(const char* reason);
}

#pragma GCC visibility pop
