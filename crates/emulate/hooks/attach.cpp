// Replaces libtorch's CUDA kernels, and shows the emulator each tensor's own extent.
#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <dlfcn.h>

#include <mutex>
#include <set>

#include "virtual_gpu.h"

namespace lltm {

const LltmEmulatorServices* emulator;

void refuse(const std::string& what) {
  emulator->report_unsupported(what.c_str());
  TORCH_CHECK_NOT_IMPLEMENTED(false, "not supported on the virtual GPU: ", what);
}

namespace {

using c10::DispatchKey;

// They launch no kernel. Views are left alone too.
const std::set<std::string_view> LEFT_ALONE = {
    "aten::resize_", "aten::set_", "aten::record_stream", "aten::is_set_to", "aten::_local_scalar_dense",
    "aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::_use_cudnn_ctc_loss", "aten::_use_miopen_ctc_loss",
};

bool is_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
}

bool is_composite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

// What the CPU's slot holds is written in other operations, so it takes CUDA tensors as they are.
void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void run_nowhere(const c10::OperatorHandle& op, torch::jit::Stack*) {
  refuse(c10::toString(op.operator_name()) + ", which has no CPU kernel");
}

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void replace_kernels() {
  // libtorch warns of each kernel that is overridden.
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  const std::vector<std::string> special = register_special_cases(library);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || !op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    if (LEFT_ALONE.contains(name.name) || is_view(op->schema())) continue;
    const std::string full_name = c10::toString(name);
    if (std::ranges::count(special, full_name)) continue;
    // native_dropout takes no generator, so on host tensors it would draw from the CPU's.
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) && name.name != "aten::native_dropout") {
      library.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    } else if (op->hasKernelForDispatchKey(DispatchKey::CPU) || is_composite(*op)) {
      library.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_composite>());
    } else {
      library.impl(full_name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_nowhere>());
    }
  }
}

void follow_allocator(const c10::cuda::CUDACachingAllocator::TraceEntry& entry) {
  using Action = c10::cuda::CUDACachingAllocator::TraceEntry::Action;
  // A graph's private pool is used through pointers that the allocator does not know of, so its blocks stay whole.
  const bool is_private = entry.mempool_ != c10::MempoolId_t{0, 0};
  if (is_private) {
    if (entry.action_ == Action::SEGMENT_ALLOC) emulator->mark_written(reinterpret_cast<void*>(entry.addr_), entry.size_);
  } else if (entry.action_ == Action::SEGMENT_ALLOC) {
    emulator->take_over(entry.addr_);
  } else if (entry.action_ == Action::ALLOC) {
    emulator->hand_out(entry.addr_, entry.size_, "a tensor");
  } else if (entry.action_ == Action::FREE_REQUESTED) {
    emulator->take_back(entry.addr_);
  }
}

using Compile = int (*)(void* program, int count, const char* const* options);
Compile real_compile;

int compile_with_ptx(void* program, int count, const char* const* options) {
  std::vector<const char*> extended(options, options + count);
  extended.push_back("-lineinfo");
  return real_compile(program, count + 1, extended.data());
}

// libtorch has NVRTC compile fused TorchScript to machine code, which holds its PTX only with -lineinfo.
//
// It calls NVRTC through a table whose header is not installed. Each entry looks up its function on its first call,
// and NVRTC's functions all refuse null arguments, so calling an entry reveals its name.
void keep_ptx_of_fused_kernels() try {
  constexpr int NVRTC_ENTRIES = 12;
  using Entry = int (*)(void*, void*, void*, void*, void*, void*);
  Entry* table = reinterpret_cast<Entry*>(const_cast<at::cuda::NVRTC*>(&at::globalContext().getNVRTC()));
  for (Entry* entry = table; entry < table + NVRTC_ENTRIES; ++entry) {
    (*entry)(nullptr, nullptr, nullptr, nullptr, nullptr, nullptr);
    Dl_info found;
    const char* name = dladdr(reinterpret_cast<void*>(*entry), &found) ? found.dli_sname : nullptr;
    if (name && name == std::string_view("nvrtcCompileProgram")) {
      real_compile = reinterpret_cast<Compile>(reinterpret_cast<void*>(*entry));
      *entry = reinterpret_cast<Entry>(reinterpret_cast<void*>(compile_with_ptx));
      return;
    }
  }
} catch (const std::exception&) {
  // There is no NVRTC, and libtorch will say so if it needs one.
}

}  // namespace
}  // namespace lltm

#define EXPORT __attribute__((visibility("default")))

EXPORT const char* lltm_hooks_attach(const LltmEmulatorServices* services) {
  try {
    lltm::emulator = services;
    lltm::replace_kernels();
    // libtorch then chooses the plain forms of these.
    at::globalContext().setUserEnabledCuDNN(false);
    at::globalContext().setSDPUseCuDNN(false);
    at::globalContext().setSDPUseFlash(false);
    at::globalContext().setSDPUseMemEfficient(false);
    return nullptr;
  } catch (const std::exception& error) {
    static const std::string message = std::string("libtorch's CUDA kernels cannot be replaced: ") + error.what();
    return message.c_str();
  }
}

// The allocator takes a tracker only once it is set up, which is before its first block.
EXPORT void lltm_hooks_before_allocation() {
  static std::once_flag attached;
  c10::cuda::CUDACachingAllocator::CUDAAllocator* allocator = c10::cuda::CUDACachingAllocator::get();
  if (!allocator->initialized()) return;
  std::call_once(attached, [&] {
    if (allocator->name() == "native") allocator->attachAllocatorTraceTracker(lltm::follow_allocator);
    lltm::keep_ptx_of_fused_kernels();
  });
}
