// What the launcher tells the stand-in driver, and asks it, beyond the CUDA driver API.
// All of it is per calling thread.
#pragma once

#pragma GCC visibility push(default)

struct LltmExtent {
  const char* name;
  const void* start;
  unsigned long bytes;
  bool writable;
};

extern "C" {

// The tensors that the next launches may touch, and the CPU time that each may take.
// The names must outlive those launches.
void lltm_emulator_declare(const LltmExtent* extents, unsigned long count, double seconds);

// Why the last launch failed. `@{hex}` stands for that code address in the module.
const char* lltm_emulator_fault();

// How many launches this thread has made.
unsigned long lltm_emulator_launches();

// How many bytes this thread has filled with cuMemsetD8Async.
unsigned long lltm_emulator_filled_bytes();
}

#pragma GCC visibility pop
