// What the virtual GPU offers to the hooks. The driver's `hooks` module is the other side. Calls that return a number
// return a CUDA error code.
#pragma once

extern "C" {

struct LltmEmulatorServices {
  // Runs the work now, and sets `ran`, unless the stream is busy or capturing.
  unsigned (*run_if_idle)(void* stream, void (*work)(void*), void* data, bool* ran);
  // Queues or captures the work, which may run many times. `release` is called once, even on an error. Work that
  // fails returns a message, and that is a fault of the device.
  unsigned (*submit)(void* stream, const char* (*work)(void*), void (*release)(void*), void* data);
  void (*mark_written)(const void* start, unsigned long bytes);
  // An allocator takes over a whole block. Kernels may then use only the parts that it has handed out.
  void (*take_over)(unsigned long start);
  void (*hand_out)(unsigned long start, unsigned long bytes, const char* name);
  void (*take_back)(unsigned long start);
  void (*report_unsupported)(const char* what);
};

// Called once, when the runtime is first used. Returns null, or why the hooks cannot work in this process.
const char* lltm_hooks_attach(const LltmEmulatorServices* services);
// Called before each block is allocated.
void lltm_hooks_before_allocation();
}
