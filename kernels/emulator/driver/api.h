// What the files that implement the CUDA driver API share.
#pragma once

#include <functional>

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
  X(ERROR_ILLEGAL_STATE, 401, "operation not valid in the present state")   \
  X(ERROR_NOT_READY, 600, "device not ready")                               \
  X(ERROR_LAUNCH_FAILED, 719, "unspecified launch failure")                 \
  X(ERROR_NOT_PERMITTED, 800, "operation not permitted")                    \
  X(ERROR_STREAM_CAPTURE_UNSUPPORTED, 900, "not permitted while capturing") \
  X(ERROR_STREAM_CAPTURE_INVALIDATED, 901, "an error ended the capture")    \
  X(ERROR_CAPTURED_EVENT, 907, "the event was recorded in a capture")       \
  X(ERROR_STREAM_CAPTURE_WRONG_THREAD, 908, "another thread began the capture")

enum Result {
#define X(name, code, text) name = code,
  LLTM_RESULTS(X)
#undef X
};

// Whether the calling thread has a current context.
bool has_context();

struct Stream;

// Does `work` now, and puts the time that it took on the stream, or in the graph that the stream is capturing.
Result submit(Stream* stream, const std::function<Result()>& work);

// Waits for this thread's null stream.
Result wait_for_device();

}  // namespace emulator
