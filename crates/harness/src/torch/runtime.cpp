// Quick access to libtorch's tensors, threads and streams.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/accumulate.h>
#include <torch/version.h>

#include <cstdlib>

#include "boundary.h"
#include "pool.h"

using namespace lltm;

#ifdef LLTM_LIBTORCH_HAS_CUDA
// The linker drops libtorch_cuda.so unless something in it is used, and the GPU then seems absent.
// Unlike a linker flag, this reference also reaches crates that depend on this one.
namespace at::cuda {
int warp_size();
}
int (*volatile lltm_keep_cuda)();
__attribute__((constructor)) static void keep_cuda() { lltm_keep_cuda = at::cuda::warp_size; }
#endif

static thread_local std::string last_error;

const char* lltm_last_error() { return last_error.c_str(); }
void lltm_set_error(const char* message, unsigned long length) { last_error.assign(message, length); }

void lltm_clear_grad(const LltmTensor* tensor) { borrow(tensor).mutable_grad().reset(); }
bool lltm_grad_is_enabled() { return at::GradMode::is_enabled(); }
const char* lltm_libtorch_version() { return TORCH_VERSION; }

// cuBLAS and cuDNN read this variable themselves, and it overrules what libtorch asks of them.
static const char TF32_OVERRIDE[] = "NVIDIA_TF32_OVERRIDE";

bool lltm_allows_tf32() {
  if (const char* chosen = std::getenv(TF32_OVERRIDE)) return std::string(chosen) != "0";
  for (const at::Float32Op op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN}) {
    if (at::globalContext().float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32) return true;
  }
  return false;
}

bool lltm_set_tf32(bool allowed) {
  return without_exceptions([&] {
    // Replacing a value does not move the environment, which other threads may be reading.
    if (std::getenv(TF32_OVERRIDE)) setenv(TF32_OVERRIDE, allowed ? "1" : "0", true);
    at::globalContext().setAllowTF32CuBLAS(allowed);
    at::globalContext().setAllowTF32CuDNN(allowed);
    at::globalContext().setAllowFP16ReductionCuBLAS(false);
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
  });
}

bool lltm_view(const LltmTensor* pointer, LltmView* view) {
  return without_exceptions([&] {
    const at::Tensor& tensor = borrow(pointer);
    *view = {};
    if (!(view->defined = tensor.defined())) return;
    view->rank = tensor.dim();
    view->scalar_type = static_cast<int>(tensor.scalar_type());
    view->device = tensor.is_cuda() ? tensor.get_device() : tensor.is_cpu() ? -1 : -2;
    view->requires_grad = tensor.requires_grad();
    if (tensor.layout() != at::kStrided || tensor.is_nested() || view->device == -2) return;
    view->plain = tensor.has_storage() && !tensor.is_neg() && !tensor._is_zerotensor();
    view->contiguous = tensor.is_contiguous();
    if (view->plain) view->data = const_cast<void*>(tensor.const_data_ptr());
    for (int axis = 0; axis < std::min(view->rank, 3); ++axis) {
      view->sizes[axis] = tensor.size(axis);
      view->strides[axis] = tensor.stride(axis);
    }
  });
}

// The dispatcher would cost more than the allocation.
LltmTensor* lltm_empty(const long* sizes, int rank, int scalar_type, int device) {
  LltmTensor* tensor = nullptr;
  without_exceptions([&] {
    const at::IntArrayRef shape(sizes, rank);
    const auto dtype = static_cast<at::ScalarType>(scalar_type);
    if (device >= 0) {
      at::globalContext().lazyInitDevice(at::kCUDA);
      const c10::DeviceGuard on_device(at::Device(at::kCUDA, device));
      c10::Allocator* allocator = at::detail::getCUDAHooks().getCUDADeviceAllocator();
      tensor = give(at::detail::empty_generic(shape, allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype, std::nullopt));
      return;
    }
    const bool is_large = c10::multiply_integers(shape) * int64_t(c10::elementSize(dtype)) >= POOLED_FROM_BYTES;
    c10::Allocator* allocator = is_large ? pool() : c10::GetAllocator(at::kCPU);
    tensor = give(at::detail::empty_generic(shape, allocator, c10::DispatchKeySet(c10::DispatchKey::CPU), dtype, std::nullopt));
  });
  return tensor;
}

bool lltm_current_stream(int device, void** stream) {
  return without_exceptions([&] {
    *stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(at::Device(at::kCUDA, device)).native_handle();
  });
}

bool lltm_pooled_stream(int device, long long* stream) {
  return without_exceptions([&] {
    *stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStreamFromGlobalPool(at::Device(at::kCUDA, device)).id();
  });
}

bool lltm_exchange_stream(int device, long long* stream) {
  return without_exceptions([&] {
    const c10::Stream next = c10::Stream::unpack3(*stream, device, at::kCUDA);
    *stream = c10::impl::VirtualGuardImpl(at::kCUDA).exchangeStream(next).id();
  });
}

int lltm_threads() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

int lltm_exchange_threads(int threads) {
  const int before = at::get_num_threads();
#ifdef _OPENMP
  omp_set_num_threads(threads);
#endif
  return before;
}

// libtorch's workers spin between regions, so a pool of our own would fight them for the cores.
void lltm_parallel(int parts, void (*work)(const void*, int), const void* state) {
  at::parallel_for(0, parts, 1, [=](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) work(state, part);
  });
}
