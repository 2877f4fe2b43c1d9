// Runs an operation's CPU kernel on CUDA tensors. Device memory is host memory, so each is passed as a CPU tensor
// over the same bytes, and only new results are copied.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/native/cuda/Resize.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/hash.h>

#include "virtual_gpu.h"

namespace lltm {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

// What a CPU kernel calls in turn must meet no autograd, autocast or Python mode.
struct PlainDispatch {
  c10::impl::ForceDispatchKeyGuard guard{c10::default_included_set,
                                         c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

size_t span_bytes(const Tensor& tensor, size_t offset = 0) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
}

void copy_span(const Tensor& to, const Tensor& from) {
  if (from.numel() > 0) std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(), span_bytes(from));
}

// The tensor's shape and type, over other storage.
Tensor host_tensor(const Tensor& like, c10::Storage storage, int64_t offset) {
  const c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  Tensor host = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  host.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), offset);
  host._set_conj(like.is_conj());
  host._set_neg(like.is_neg());
  return host;
}

// A kernel that resizes it moves it to memory of the CPU's.
c10::Storage host_storage(const c10::Storage& device, bool is_written) {
  void* data = is_written ? device.mutable_data() : const_cast<void*>(device.data());
  return {c10::Storage::use_byte_size_t(), device.nbytes(), c10::DataPtr(data, at::kCPU), c10::GetCPUAllocator(), true};
}

Tensor host_alias(const Tensor& device) {
  return host_tensor(device, host_storage(device.storage(), true), device.storage_offset());
}

// New device memory is free only in its stream's order: work that another thread has queued may still use it.
void copy_span_in_order(const Tensor& device, const Tensor& host) {
  struct Copy {
    Tensor to, from;
  };
  auto copy = std::make_unique<Copy>(Copy{host_alias(device), host});
  const auto run = [](void* data) { copy_span(static_cast<Copy*>(data)->to, static_cast<Copy*>(data)->from); };
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  bool ran = false;
  C10_CUDA_CHECK(cudaError_t(emulator->run_if_idle(stream, run, copy.get(), &ran)));
  if (ran) return;
  const auto run_later = [](void* data) -> const char* {
    copy_span(static_cast<Copy*>(data)->to, static_cast<Copy*>(data)->from);
    return nullptr;
  };
  const auto release = [](void* data) { delete static_cast<Copy*>(data); };
  C10_CUDA_CHECK(cudaError_t(emulator->submit(stream, run_later, release, copy.release())));
}

// Replaces each tensor in the value, which may be a list.
template <typename Change>
IValue map_tensors(const IValue& value, Change&& change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& element : value.toListRef()) list.push_back(map_tensors(element, change));
  return list;
}

// Calls `visit` with each tensor in the value.
template <typename Visit>
void visit_tensors(const IValue& value, Visit&& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return;
  for (const IValue& element : value.toListRef()) visit_tensors(element, visit);
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// Where a random operation is in the CUDA generator's sequence.
struct Randomness {
  size_t argument;
  at::PhiloxCudaState state;

  at::Generator generator() const {
    const uint64_t seed = state.captured_ ? *state.seed_.ptr : state.seed_.val;
    const uint64_t offset = state.captured_ ? *state.offset_.ptr + state.offset_intragraph_ : state.offset_.val;
    return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(seed) + offset));
  }
};

// The CPU kernel with its arguments. It owns no device memory, just as a launch does not.
struct HostCall {
  c10::OperatorHandle op;
  Stack stack;
  std::optional<Randomness> randomness;

  void run(Stack& arguments) const {
    if (randomness) arguments[randomness->argument] = randomness->generator();
    const PlainDispatch plain;
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
  }
};

// A call that is queued or captured.
struct LaterCall {
  HostCall call;
  // For each tensor among the results, where it goes. Undefined for one that is an argument.
  std::vector<Tensor> destinations;
  std::string failure;

  static const char* run(void* data) {
    LaterCall& later = *static_cast<LaterCall*>(data);
    try {
      Stack stack = later.call.stack;
      later.call.run(stack);
      const PlainDispatch plain;
      size_t index = 0;
      for (const IValue& result : stack) {
        visit_tensors(result, [&](const Tensor& tensor) {
          const Tensor& destination = later.destinations.at(index++);
          if (!destination.defined()) return;
          TORCH_CHECK(tensor.sizes() == destination.sizes(), "the size of its result depends on its data");
          if (tensor.strides() == destination.strides()) return copy_span(destination, tensor.resolve_conj().resolve_neg());
          destination.copy_(tensor);
        });
      }
      return nullptr;
    } catch (const std::exception& error) {
      const std::string_view text = error.what();
      later.failure = c10::str(later.call.op.operator_name(), ": ", text.substr(0, text.find('\n')));
      return later.failure.c_str();
    }
  }
};

// One call of an operation, on the thread that makes it.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack& stack) : op(op), parameters(op.schema().arguments()), stack(stack) {
    arguments = torch::jit::pop(stack, parameters.size());
    // A script may turn it on again, but there is no cuDNN here.
    at::globalContext().setUserEnabledCuDNN(false);
  }

  // As on a card, only scalars and indices may lie elsewhere.
  c10::Device common_device() const {
    std::optional<c10::Device> common, other;
    for (size_t index = 0; index < arguments.size(); ++index) {
      const IValue& argument = arguments[index];
      if (argument.isDevice() && argument.toDevice().is_cuda()) common = argument.toDevice();
      visit_tensors(argument, [&](const Tensor& tensor) {
        const bool is_exempt = (tensor.dim() == 0 && !is_written(parameters[index])) || argument.isOptionalTensorList() ||
                               parameters[index].name().ends_with("_lengths");
        if (tensor.is_cuda() && !common) common = tensor.device();
        if (tensor.is_cuda() ? tensor.device() != common : !is_exempt) other = tensor.device();
      });
    }
    const c10::Device device = common.value_or(at::kCUDA);
    TORCH_CHECK(!other, "Expected all tensors to be on the same device, but found at least two devices, ", device, " and ",
                *other, "! (in ", op.operator_name(), ")");
    return device;
  }

  bool depends_on_data() const {
    const auto is_number = [](const c10::Argument& result) {
      return result.type()->isSubtypeOf(*c10::NumberType::get()) || result.type() == c10::BoolType::get();
    };
    if (op.hasTag(at::Tag::data_dependent_output) || std::ranges::any_of(op.schema().returns(), is_number)) return true;
    if (op.operator_name().name != "aten::index") return op.hasTag(at::Tag::dynamic_output_shape);
    bool has_mask = false;
    visit_tensors(arguments[1], [&](const Tensor& index) { has_mask |= index.itemsize() == 1; });
    return has_mask;
  }

  void run(c10::Device device, bool must_wait) {
    const c10::cuda::CUDAGuard guard(device);
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    draw_randomness();
    if (must_wait) stream.synchronize();
    HostCall call = prepare(std::nullopt);
    while (!run_if_idle(stream, call)) {
      if (!must_wait && !depends_on_data()) return submit(stream);
      stream.synchronize();
    }
    deliver(call.stack, nullptr);
  }

 private:
  struct Pair {
    Tensor device, host;
    bool is_written;
  };

  void draw_randomness() {
    for (size_t index = 0; index < parameters.size(); ++index) {
      if (parameters[index].name() != "generator") continue;
      auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(arguments[index].toOptional<at::Generator>(),
                                                                            at::cuda::detail::getDefaultCUDAGenerator());
      // The least by which libtorch lets its offset grow.
      constexpr uint64_t STEP = 4;
      const std::lock_guard lock(generator->mutex_);
      randomness = {index, generator->philox_cuda_state(STEP)};
    }
  }

  // Tensors that share storage must still do so, for libtorch's checks of overlap.
  Tensor alias(const Tensor& device, bool is_written) const {
    const auto sharing = std::ranges::find_if(pairs, [&](const Pair& pair) { return pair.device.is_alias_of(device); });
    c10::Storage storage = sharing == pairs.end() ? host_storage(device.storage(), is_written) : sharing->host.storage();
    return host_tensor(device, std::move(storage), device.storage_offset());
  }

  static Tensor stand_in(const Tensor& like, int value) {
    const PlainDispatch plain;
    const int64_t elements = span_bytes(like) / like.itemsize();
    const Tensor filled = Tensor(at::detail::empty_cpu({elements}, like.scalar_type())).fill_(value);
    return host_tensor(like, filled.storage(), 0);
  }

  // With a value, the kernel gets stand-ins that are filled with it.
  HostCall prepare(std::optional<int> value) {
    pairs.clear();
    HostCall call{op, {}, randomness};
    if (value && randomness) call.randomness->state = {};
    call.stack.reserve(arguments.size());
    for (size_t index = 0; index < arguments.size(); ++index) {
      const bool written = is_written(parameters[index]);
      const auto on_host = [&](const Tensor& tensor) {
        if (!tensor.is_cuda()) return value && written ? stand_in(tensor, *value) : tensor;
        const auto same = std::ranges::find_if(pairs, [&](const Pair& pair) { return pair.device.is_same(tensor); });
        if (same != pairs.end()) {
          same->is_written |= written;
          return same->host;
        }
        pairs.push_back({tensor, value ? stand_in(tensor, *value) : alias(tensor, written), written});
        return pairs.back().host;
      };
      call.stack.push_back(arguments[index].isDevice() ? c10::Device(at::kCPU) : map_tensors(arguments[index], on_host));
    }
    return call;
  }

  static bool run_if_idle(c10::cuda::CUDAStream stream, HostCall& call) {
    struct Attempt {
      HostCall& call;
      std::exception_ptr error;
    } attempt{call, nullptr};
    const auto work = [](void* data) {
      Attempt& attempt = *static_cast<Attempt*>(data);
      try {
        attempt.call.run(attempt.call.stack);
      } catch (...) {
        attempt.error = std::current_exception();
      }
    };
    bool ran = false;
    C10_CUDA_CHECK(cudaError_t(emulator->run_if_idle(stream.stream(), work, &attempt, &ran)));
    if (attempt.error) std::rethrow_exception(attempt.error);
    return ran;
  }

  // The real arguments may not have been computed yet, so the results' shapes come from a run on stand-ins. Zero is
  // a valid index, and one is a valid divisor.
  Stack rehearse() {
    const auto run_on = [&](int value) {
      HostCall call = prepare(value);
      call.run(call.stack);
      return call.stack;
    };
    try {
      return run_on(0);
    } catch (const c10::Error&) {
      return run_on(1);
    }
  }

  void submit(c10::cuda::CUDAStream stream) {
    std::vector<Tensor> destinations;
    deliver(rehearse(), &destinations);
    // A launch takes the values of scalars and indices with it. Pinned memory is read when the work runs.
    for (IValue& argument : arguments) {
      argument = map_tensors(argument, [&](const Tensor& tensor) {
        if (tensor.is_cuda() || op.operator_name().name == "aten::copy_") return tensor;
        const PlainDispatch plain;
        const Tensor kept = tensor.clone();
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) kept.unsafeGetTensorImpl()->set_wrapped_number(true);
        return kept;
      });
    }
    auto* later = new LaterCall{prepare(std::nullopt), std::move(destinations), {}};
    const auto release = [](void* data) { delete static_cast<LaterCall*>(data); };
    C10_CUDA_CHECK(cudaError_t(emulator->submit(stream.stream(), LaterCall::run, release, later)));
  }

  static void take_shape(const Tensor& device, const Tensor& host) {
    if (device.sizes() == host.sizes() && device.strides() == host.strides()) return;
    const size_t bytes = span_bytes(host, device.storage_offset());
    if (bytes > device.storage().nbytes()) at::native::resize_bytes_cuda(device.storage().unsafeGetStorageImpl(), bytes);
    device.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
  }

  static void mark_written(const Tensor& device) {
    if (device.numel() > 0) emulator->mark_written(device.const_data_ptr(), span_bytes(device));
  }

  Tensor result_on_device(const Tensor& host, std::vector<Tensor>* destinations) const {
    const auto pair = std::ranges::find_if(pairs, [&](const Pair& pair) { return pair.host.is_same(host); });
    if (pair != pairs.end()) {
      if (destinations) destinations->emplace_back();
      return pair->device;
    }
    if (host.layout() != at::kStrided || host.is_nested() || host.is_quantized()) {
      refuse(c10::toString(op.operator_name()) + ", whose result is not a dense tensor");
    }
    const Tensor device = at::detail::empty_strided_cuda(host.sizes(), host.strides(), host.scalar_type(), at::kCUDA);
    if (destinations) {
      destinations->push_back(host_alias(device));
    } else {
      copy_span_in_order(device, host.is_conj() || host.is_neg() ? host.resolve_conj().resolve_neg() : host);
    }
    mark_written(device);
    return device;
  }

  // Gives the caller its results. After a rehearsal they get only their shapes, and `destinations` is filled.
  void deliver(const Stack& results, std::vector<Tensor>* destinations) {
    for (const Pair& pair : pairs) {
      if (!pair.is_written) continue;
      const bool has_moved = pair.host.numel() > 0 && pair.host.storage().data() != pair.device.storage().data();
      take_shape(pair.device, pair.host);
      if (has_moved && !destinations) copy_span_in_order(pair.device, pair.host);
      mark_written(pair.device);
    }
    if (op.operator_name().name == "aten::copy_") {
      if (destinations) destinations->emplace_back();
      return stack.push_back(arguments[0]);
    }
    for (const IValue& result : results) {
      stack.push_back(map_tensors(result, [&](const Tensor& host) { return result_on_device(host, destinations); }));
    }
  }

  const c10::OperatorHandle& op;
  const std::vector<c10::Argument>& parameters;
  Stack& stack;
  Stack arguments;
  c10::SmallVector<Pair, 6> pairs;
  std::optional<Randomness> randomness;
};

}  // namespace

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  Call call(op, *stack);
  call.run(call.common_device(), false);
}

void copy_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  const Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  const bool non_blocking = arguments[2].toBool();
  if (from._is_zerotensor() || !to.has_storage() || !from.has_storage()) {
    // The usual kernel fills with zeros, or explains what is wrong.
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  bool must_wait = false;
  if (to.is_cuda() != from.is_cuda()) {
    must_wait = !non_blocking || !(to.is_cuda() ? from : to).is_pinned();
  } else if (to.device() != from.device()) {
    c10::cuda::getCurrentCUDAStream(from.get_device()).synchronize();
    must_wait = true;
  }
  Call(op, *stack).run((to.is_cuda() ? to : from).device(), must_wait);
}

}  // namespace lltm
