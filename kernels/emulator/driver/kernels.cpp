// The driver API's module and launch calls. They refuse what a real driver refuses.
#include <cstring>

#include "api.h"
#include "launch.h"

namespace emulator {
namespace {

thread_local std::vector<LltmExtent> declared_extents;
thread_local double declared_seconds;
thread_local std::string last_fault;
thread_local unsigned long launches, filled_bytes;

bool is_within(LltmIndex size, LltmIndex most) { return size.x - 1 < most.x && size.y - 1 < most.y && size.z - 1 < most.z; }

}  // namespace

EXPORT Result cuModuleLoad(Module** module, const char* path) {
  if (!has_context()) return ERROR_INVALID_CONTEXT;
  // As on a GPU, where loading may wait for the work that is queued.
  if (const Result result = wait_for_device()) return result;
  *module = Module::load(path).release();
  return *module ? SUCCESS : ERROR_INVALID_IMAGE;
}

EXPORT Result cuModuleUnload(Module* module) {
  if (!has_context()) return ERROR_INVALID_CONTEXT;
  delete module;
  return SUCCESS;
}

EXPORT Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
  if (!has_context()) return ERROR_INVALID_CONTEXT;
  *function = module->function(name);
  if (!*function) return ERROR_NOT_FOUND;
  return (*function)->parameter_bytes <= MOST_PARAMETER_BYTES ? SUCCESS : ERROR_INVALID_IMAGE;
}

EXPORT Result cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int MOST_DYNAMIC_SHARED = 8;
  if (attribute != MOST_DYNAMIC_SHARED || unsigned(value) > MOST_SHARED_BYTES) return ERROR_INVALID_VALUE;
  function->most_dynamic_shared = value;
  return SUCCESS;
}

EXPORT Result cuLaunchKernel(const Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                             unsigned block_y, unsigned block_z, unsigned shared_bytes, Stream* stream, void** parameters,
                             void** extra) {
  last_fault.clear();
  if (!has_context()) return ERROR_INVALID_CONTEXT;
  if (!function) return ERROR_INVALID_HANDLE;
  const LltmIndex grid = {grid_x, grid_y, grid_z}, block = {block_x, block_y, block_z};
  if (!is_within(grid, {0x7fffffff, 65535, 65535}) || !is_within(block, {1024, 1024, 64}) ||
      block_x * block_y * block_z > function->most_threads || shared_bytes > function->most_dynamic_shared || !parameters || extra) {
    return ERROR_INVALID_VALUE;
  }
  const char* bytes = static_cast<const char*>(parameters[0]);
  return submit(stream, [&] {
    ++launches;
    last_fault = run({function, grid, block, shared_bytes, {bytes, bytes + function->parameter_bytes}, declared_extents, declared_seconds});
    return last_fault.empty() ? SUCCESS : ERROR_LAUNCH_FAILED;
  });
}

EXPORT Result cuMemsetD8Async(void* start, unsigned char value, size_t bytes, Stream* stream) {
  if (!start) return ERROR_INVALID_VALUE;
  return submit(stream, [&] {
    memset(start, value, bytes);
    filled_bytes += bytes;
    return SUCCESS;
  });
}

EXPORT void lltm_emulator_declare(const LltmExtent* extents, unsigned long count, double seconds) {
  declared_extents.assign(extents, extents + count);
  declared_seconds = seconds;
}

EXPORT const char* lltm_emulator_fault() { return last_fault.c_str(); }
EXPORT unsigned long lltm_emulator_launches() { return launches; }
EXPORT unsigned long lltm_emulator_filled_bytes() { return filled_bytes; }

}  // namespace emulator
