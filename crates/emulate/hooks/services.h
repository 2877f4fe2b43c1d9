// What the virtual GPU offers to the hooks. The driver's `hooks` module is the other side. Calls that return a number
// return a CUDA error code.
#pragma once

extern "C" {

// A tensor that an operation reads or writes. Its strides are in elements.
struct LltmTensorUse {
  const void* start;
  unsigned long element_bytes;
  unsigned long dimensions;
  const long* sizes;
  const long* strides;
  bool is_written;
  bool reaches_host;
};

// What reports call some work, and what it touches.
struct LltmOperation {
  const char* name;
  const LltmTensorUse* tensors;
  unsigned long tensor_count;
};

enum LltmPrecision : unsigned { LLTM_F64, LLTM_F32, LLTM_TF32, LLTM_F16, LLTM_BF16 };

struct LltmEmulatorServices {
  // Runs the work now, and sets `ran`, unless the stream is busy or capturing.
  unsigned (*run_if_idle)(void* stream, const LltmOperation*, void (*work)(void*), void* data, bool* ran);
  // Queues or captures the work, which may run many times. `release` is called once, even on an error. Work that
  // fails returns a message, and that is a fault of the device.
  unsigned (*submit)(void* stream, const LltmOperation*, const char* (*work)(void*), void (*release)(void*), void* data);
  // Waits for the stream where a card would not, so it does not count as synchronising.
  unsigned (*drain)(void* stream);
  // Where the hooks may touch the bytes of device or pinned memory. Any other address is its own twin.
  void* (*twin_of)(const void* address);
  // Makes the present Python line that of the thread's next work and allocations. If it returns true, the line must
  // be forgotten later. It takes the interpreter's lock.
  bool (*note_python_line)();
  void (*forget_python_line)();
  void (*mark_written)(const void* start, unsigned long bytes);
  // An allocator takes over a whole block. Kernels may then use only the parts that it has handed out.
  void (*take_over)(unsigned long start);
  void (*hand_out)(unsigned long start, unsigned long bytes, const char* name);
  void (*take_back)(unsigned long start);
  void (*report_unsupported)(const char* what);
  bool (*estimates)();
  // For a profile with estimates: one launch by libtorch, with the arithmetic of its products and all the bytes that it moves.
  void (*note_work)(const char* name, double flops, LltmPrecision, double bytes);
};

// Called once, when the runtime is first used. Returns null, or why the hooks cannot work in this process.
const char* lltm_hooks_attach(const LltmEmulatorServices* services);
// Called before each block is allocated.
void lltm_hooks_before_allocation();
}
