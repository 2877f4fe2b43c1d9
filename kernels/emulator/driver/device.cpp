// The driver API's device, context and error calls. There is one device with one context.
#include <atomic>
#include <cstdio>

#include "api.h"
#include "launch.h"

namespace emulator {
namespace {

std::atomic<bool> initialised;
int primary_context;
thread_local void* current_context;

Result check_device(int device) { return !initialised ? ERROR_NOT_INITIALIZED : device == 0 ? SUCCESS : ERROR_INVALID_DEVICE; }

}  // namespace

bool has_context() { return current_context; }

EXPORT Result cuInit(unsigned flags) {
  if (flags) return ERROR_INVALID_VALUE;
  initialised = true;
  return SUCCESS;
}

EXPORT Result cuDeviceGetCount(int* count) {
  *count = 1;
  return check_device(0);
}

EXPORT Result cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return check_device(ordinal);
}

EXPORT Result cuDeviceGetName(char* name, int length, int device) {
  snprintf(name, length, "emulator");
  return check_device(device);
}

EXPORT Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  enum { MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76, MOST_SHARED = 97, MEMORY_POOLS = 115 };
  switch (attribute) {
    case MULTIPROCESSORS: *value = 1; break;
    case MAJOR: *value = 9; break;
    case MOST_SHARED: *value = MOST_SHARED_BYTES; break;
    case MINOR:
    case MEMORY_POOLS: *value = 0; break;
    default: return ERROR_INVALID_VALUE;
  }
  return check_device(device);
}

EXPORT Result cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &primary_context;
  return check_device(device);
}

EXPORT Result cuDevicePrimaryCtxRelease_v2(int device) { return check_device(device); }

EXPORT Result cuCtxGetCurrent(void** context) {
  *context = current_context;
  return check_device(0);
}

EXPORT Result cuCtxSetCurrent(void* context) {
  if (context && context != &primary_context) return ERROR_INVALID_CONTEXT;
  current_context = context;
  return check_device(0);
}

EXPORT Result cuGetErrorName(int result, const char** found) {
#define X(name, code, text) if (result == code) return *found = "CUDA_" #name, SUCCESS;
  LLTM_RESULTS(X)
#undef X
  return ERROR_INVALID_VALUE;
}

EXPORT Result cuGetErrorString(int result, const char** found) {
#define X(name, code, text) if (result == code) return *found = text, SUCCESS;
  LLTM_RESULTS(X)
#undef X
  return ERROR_INVALID_VALUE;
}

}  // namespace emulator
