// One launch, and the state of the one that is running. Launches run one at a time.
#pragma once

#include <string>
#include <vector>

#include "../control.h"
#include "../shim/runtime.h"
#include "module.h"

#define EXPORT extern "C" __attribute__((visibility("default")))
#define CALLER (reinterpret_cast<uintptr_t>(__builtin_return_address(0)) - 1)

namespace emulator {

struct Launch {
  const Function* function;
  LltmIndex grid, block;
  unsigned dynamic_shared_bytes;
  std::vector<char> parameters;
  std::vector<LltmExtent> extents;
  double seconds;
};

// Runs every block. Returns the fault that stopped it, or nothing.
std::string run(const Launch& launch);

struct Running {
  const Launch* launch;
  uint64_t block;
  unsigned thread;
  uintptr_t stack;
  // A counter that ticks at each synchronisation. An access is ordered before this thread's if it
  // is older than the block's last barrier, or than this thread's last meeting with that lane.
  uint32_t now, last_barrier;
  const uint32_t* last_meeting;
  // Where the kernel last called the driver. A signal that arrives outside its code is blamed on this.
  uintptr_t last_call;
};
extern Running running;

// Runs `work`, and turns a crash, a time-out or a call of `fail` in it into a message.
std::string run_guarded(void (*work)(), double seconds);

// Stops the launch, and blames the running thread at code address `where`.
[[noreturn]] void fail(uintptr_t where, const char* format, ...) __attribute__((format(printf, 2, 3)));

// `block (x, y, z), thread (x, y, z), at ...`, in a buffer that the next call reuses.
const char* describe_place(uint64_t block, unsigned thread, uintptr_t where);

inline LltmIndex unflatten(uint64_t index, LltmIndex size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

// Checked mode. `begin_checks` fails for lack of memory only.
bool begin_checks(const Launch& launch);
void end_checks();

}  // namespace emulator
