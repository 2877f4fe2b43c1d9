// What the files that implement the CUDA driver API share.
#pragma once

namespace emulator {

#define LLTM_RESULTS(X)                                                     \
  X(SUCCESS, 0, "no error")                                                 \
  X(ERROR_INVALID_VALUE, 1, "invalid argument")                             \
  X(ERROR_NOT_INITIALIZED, 3, "initialization error")                       \
  X(ERROR_INVALID_DEVICE, 101, "invalid device ordinal")                    \
  X(ERROR_INVALID_IMAGE, 200, "device kernel image is invalid")             \
  X(ERROR_INVALID_CONTEXT, 201, "invalid device context")                   \
  X(ERROR_INVALID_HANDLE, 400, "invalid resource handle")                   \
  X(ERROR_NOT_FOUND, 500, "named symbol not found")                         \
  X(ERROR_LAUNCH_FAILED, 719, "unspecified launch failure")

enum Result {
#define X(name, code, text) name = code,
  LLTM_RESULTS(X)
#undef X
};

// Whether the calling thread has a current context.
bool has_context();

}  // namespace emulator
