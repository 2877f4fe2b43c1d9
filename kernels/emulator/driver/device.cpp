// The driver API's device, context and error calls, and NVML's throttle query. There is one device with one context.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "api.h"
#include "launch.h"

namespace emulator {
namespace {

constexpr char BUS_ID[] = "0000:00:00.0";

std::atomic<bool> initialised, nvml_initialised;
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

EXPORT Result cuDeviceGetPCIBusId(char* id, int length, int device) {
  snprintf(id, length, "%s", BUS_ID);
  return check_device(device);
}

EXPORT Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  enum { MULTIPROCESSORS = 16, L2_BYTES = 38, MAJOR = 75, MINOR = 76, MOST_SHARED = 97, MEMORY_POOLS = 115 };
  switch (attribute) {
    case MULTIPROCESSORS: *value = 1; break;
    case L2_BYTES: *value = 1 << 20; break;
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

enum NvmlResult { NVML_SUCCESS = 0, NVML_UNINITIALIZED = 1, NVML_INVALID_ARGUMENT = 2, NVML_NOT_FOUND = 6 };

EXPORT NvmlResult nvmlInit_v2() {
  nvml_initialised = true;
  return NVML_SUCCESS;
}

EXPORT NvmlResult nvmlDeviceGetHandleByPciBusId_v2(const char* id, const void** device) {
  *device = BUS_ID;
  return !nvml_initialised ? NVML_UNINITIALIZED : strcmp(id, BUS_ID) ? NVML_NOT_FOUND : NVML_SUCCESS;
}

// Nothing slows this device, so the environment says what to report.
EXPORT NvmlResult nvmlDeviceGetCurrentClocksThrottleReasons(const void* device, unsigned long long* reasons) {
  const char* mask = getenv("LLTM_EMULATED_THROTTLE");
  *reasons = mask ? strtoull(mask, nullptr, 0) : 0;
  return device == BUS_ID ? NVML_SUCCESS : NVML_INVALID_ARGUMENT;
}

}  // namespace emulator
