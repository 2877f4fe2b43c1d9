// Runs an operation's CPU kernel on CUDA tensors. Device memory has a twin that the host may touch, so each is
// passed as a CPU tensor over that, and only new results are copied.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/native/cuda/Resize.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/hash.h>

#include <map>

#include "virtual_gpu.h"
#include "work.h"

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
  void* data = emulator->twin_of(is_written ? device.mutable_data() : device.data());
  return {c10::Storage::use_byte_size_t(), device.nbytes(), c10::DataPtr(data, at::kCPU), c10::GetCPUAllocator(), true};
}

Tensor host_alias(const Tensor& device) {
  return host_tensor(device, host_storage(device.storage(), true), device.storage_offset());
}

bool has_twin(const Tensor& host) { return emulator->twin_of(host.storage().data()) != host.storage().data(); }

// The host's own view of pinned memory is closed while a copy may be using it. The alias keeps the memory.
Tensor pinned_alias(const Tensor& pinned) {
  const auto release = [](void* kept) { delete static_cast<c10::Storage*>(kept); };
  c10::DataPtr data(emulator->twin_of(pinned.storage().data()), new c10::Storage(pinned.storage()), release, at::kCPU);
  return host_tensor(pinned, {c10::Storage::use_byte_size_t(), pinned.storage().nbytes(), std::move(data)}, pinned.storage_offset());
}

// The tensors that some work touches. They must outlive it, and keep their shapes.
class Uses {
 public:
  explicit Uses(const c10::OperatorHandle& op) : name(op.operator_name().name.c_str()) {}

  void add(const Tensor& tensor, bool is_written, bool reaches_host = false) {
    if (tensor.layout() != at::kStrided || tensor.numel() == 0 || !tensor.has_storage()) return;
    const auto* start = static_cast<const char*>(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
    tensors.push_back({start, tensor.itemsize(), size_t(tensor.dim()), tensor.sizes().data(), tensor.strides().data(),
                       is_written, reaches_host});
  }

  const LltmOperation* described() { return &(operation = {name, tensors.data(), tensors.size()}); }

 private:
  const char* name;
  c10::SmallVector<LltmTensorUse, 6> tensors;
  LltmOperation operation;
};

// New device memory is free only in its stream's order: work that another thread has queued may still use it.
void copy_span_in_order(const c10::OperatorHandle& op, const Tensor& device, const Tensor& host) {
  struct Copy {
    Tensor to, from;
  };
  auto copy = std::make_unique<Copy>(Copy{host_alias(device), host});
  const auto run = [](void* data) { copy_span(static_cast<Copy*>(data)->to, static_cast<Copy*>(data)->from); };
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  Uses uses(op);
  uses.add(device, true);
  bool ran = false;
  C10_CUDA_CHECK(cudaError_t(emulator->run_if_idle(stream, uses.described(), run, copy.get(), &ran)));
  if (ran) return;
  const auto run_later = [](void* data) -> const char* {
    copy_span(static_cast<Copy*>(data)->to, static_cast<Copy*>(data)->from);
    return nullptr;
  };
  const auto release = [](void* data) { delete static_cast<Copy*>(data); };
  C10_CUDA_CHECK(cudaError_t(emulator->submit(stream, uses.described(), run_later, release, copy.release())));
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
    const auto read = [](const void* on_device) { return *static_cast<uint64_t*>(emulator->twin_of(on_device)); };
    const uint64_t seed = state.captured_ ? read(state.seed_.ptr) : state.seed_.val;
    const uint64_t offset = state.captured_ ? read(state.offset_.ptr) + state.offset_intragraph_ : state.offset_.val;
    return at::detail::createCPUGenerator(c10::twang_mix64(c10::twang_mix64(seed) + offset));
  }
};

// The operations that a card sums in f32 and the CPU in 16 bits, with how many of their results have the inputs' type.
const std::map<std::string_view, size_t> WIDENED = {
    {"aten::_adaptive_avg_pool2d", 1},       {"aten::_embedding_bag_dense_backward", 1},
    {"aten::embedding_dense_backward", 1},   {"aten::native_batch_norm_backward", 3},
    {"aten::native_group_norm_backward", 3}, {"aten::native_layer_norm", 1},
    {"aten::native_layer_norm_backward", 3}, {"aten::nll_loss2d_backward", 1},
    {"aten::nll_loss2d_forward", 2},         {"aten::nll_loss_backward", 1},
    {"aten::nll_loss_forward", 2},
};

// Runs the CPU kernel, in f32 where a card would.
void run_kernel(const c10::OperatorHandle& op, Stack& stack) {
  const c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  const auto is_narrow = [](const IValue& value) {
    return value.isTensor() && value.toTensor().defined() && at::isReducedFloatingType(value.toTensor().scalar_type());
  };
  const auto widened = is_narrow(stack.empty() ? IValue() : stack[0]) ? WIDENED.find(op.operator_name().name) : WIDENED.end();
  if (widened == WIDENED.end() || op.schema().is_mutable()) return op.redispatchBoxed(cpu, &stack);
  const at::ScalarType narrow = stack[0].toTensor().scalar_type();
  size_t narrowed = widened->second;
  // The gradients of a norm's f32 weights stay in f32.
  const auto weight = op.schema().argumentIndexWithName("weight");
  if (narrowed == 3 && weight && stack[*weight].isTensor() && stack[*weight].toTensor().defined() && !is_narrow(stack[*weight])) {
    narrowed = 1;
  }
  for (IValue& argument : stack) {
    if (is_narrow(argument)) argument = argument.toTensor().to(at::kFloat);
  }
  op.redispatchBoxed(cpu, &stack);
  for (size_t index = 0; index < narrowed; ++index) {
    stack[index] = map_tensors(stack[index], [&](const Tensor& result) { return result.to(narrow); });
  }
}

// These touch only the part of their first tensor that their indices choose, so it is left out of the order's checks.
bool is_indexed(std::string_view name) {
  return name.starts_with("aten::index") || name.starts_with("aten::_index_put") || name.starts_with("aten::scatter") ||
         name.starts_with("aten::_embedding_bag") || name == "aten::gather" || name == "aten::take" || name == "aten::put_";
}

// Who waits for an operation.
enum class Waiter { NOBODY, EMULATOR, HOST };

// The CPU kernel with its arguments. It owns no device memory, just as a launch does not.
struct HostCall {
  c10::OperatorHandle op;
  Stack stack;
  std::optional<Randomness> randomness;

  void run(Stack& arguments) const {
    if (randomness) arguments[randomness->argument] = randomness->generator();
    const PlainDispatch plain;
    run_kernel(op, arguments);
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

  void run(c10::Device device, Waiter waiter) {
    const c10::cuda::CUDAGuard guard(device);
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    draw_randomness();
    if (depends_on_data()) waiter = Waiter::HOST;
    HostCall call = prepare(std::nullopt);
    while (!run_if_idle(stream, call)) {
      if (waiter == Waiter::NOBODY) return submit(stream);
      C10_CUDA_CHECK(cudaError_t(emulator->drain(stream.stream())));
    }
    if (waiter == Waiter::HOST) stream.synchronize();
    deliver(call.stack, nullptr);
  }

 private:
  struct Pair {
    Tensor device, host;
    bool is_written;
  };

  bool is_copy() const { return op.operator_name().name == "aten::copy_"; }

  Uses uses_of_arguments() const {
    Uses uses(op);
    const bool is_download = is_copy() && !arguments[0].toTensor().is_cuda();
    for (size_t index = is_indexed(op.operator_name().name); index < arguments.size(); ++index) {
      visit_tensors(arguments[index], [&](const Tensor& tensor) {
        if (tensor.is_cuda() || is_copy()) uses.add(tensor, is_written(parameters[index]), is_download && index == 1);
      });
    }
    return uses;
  }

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
        if (!tensor.is_cuda() && is_copy() && has_twin(tensor)) return value ? stand_in(tensor, *value) : pinned_alias(tensor);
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

  bool run_if_idle(c10::cuda::CUDAStream stream, HostCall& call) const {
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
    C10_CUDA_CHECK(cudaError_t(emulator->run_if_idle(stream.stream(), uses_of_arguments().described(), work, &attempt, &ran)));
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
        if (tensor.is_cuda() || is_copy()) return tensor;
        const PlainDispatch plain;
        const Tensor kept = tensor.clone();
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) kept.unsafeGetTensorImpl()->set_wrapped_number(true);
        return kept;
      });
    }
    auto* later = new LaterCall{prepare(std::nullopt), std::move(destinations), {}};
    const auto release = [](void* data) { delete static_cast<LaterCall*>(data); };
    Uses uses = uses_of_arguments();
    for (const Tensor& result : new_results) uses.add(result, true);
    C10_CUDA_CHECK(cudaError_t(emulator->submit(stream.stream(), uses.described(), LaterCall::run, release, later)));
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

  Tensor result_on_device(const Tensor& host, std::vector<Tensor>* destinations) {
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
      new_results.push_back(device);
    } else {
      copy_span_in_order(op, device, host.is_conj() || host.is_neg() ? host.resolve_conj().resolve_neg() : host);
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
      if (has_moved && !destinations) copy_span_in_order(op, pair.device, pair.host);
      mark_written(pair.device);
    }
    Work work(op);
    for (size_t index = 0; index < arguments.size(); ++index) {
      visit_tensors(arguments[index], [&](const Tensor& tensor) { work.add(tensor, is_written(parameters[index])); });
    }
    if (is_copy()) {
      if (arguments[1].toTensor().is_cuda()) work.note();
      if (destinations) destinations->emplace_back();
      return stack.push_back(arguments[0]);
    }
    for (const IValue& result : results) {
      stack.push_back(map_tensors(result, [&](const Tensor& host) { return result_on_device(host, destinations); }));
      if (!op.schema().is_mutable()) visit_tensors(stack.back(), [&](const Tensor& tensor) { work.add(tensor, true); });
    }
    work.note();
  }

  const c10::OperatorHandle& op;
  const std::vector<c10::Argument>& parameters;
  Stack& stack;
  Stack arguments;
  c10::SmallVector<Pair, 6> pairs;
  std::vector<Tensor> new_results;
  std::optional<Randomness> randomness;
  const PythonLine line;
};

}  // namespace

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  Call call(op, *stack);
  call.run(call.common_device(), Waiter::NOBODY);
}

void copy_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  const Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  const bool non_blocking = arguments[2].toBool();
  if (from._is_zerotensor() || !to.has_storage() || !from.has_storage()) {
    // The usual kernel fills with zeros, or explains what is wrong.
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  const c10::Device device = (to.is_cuda() ? to : from).device();
  if (to.is_cuda() == from.is_cuda()) {
    if (to.device() == from.device()) return Call(op, *stack).run(device, Waiter::NOBODY);
    c10::cuda::getCurrentCUDAStream(from.get_device()).synchronize();
    return Call(op, *stack).run(device, Waiter::HOST);
  }
  const Tensor& host = to.is_cuda() ? from : to;
  if (!non_blocking || !host.is_pinned()) {
    // A card takes a pageable source's bytes with it, and need not wait.
    return Call(op, *stack).run(device, non_blocking && to.is_cuda() ? Waiter::EMULATOR : Waiter::HOST);
  }
  Call(op, *stack).run(device, Waiter::NOBODY);
  // As libtorch's own copy does, so that the memory is not handed out again before the copy has ended.
  const c10::DataPtr& memory = host.storage().data_ptr();
  at::getHostAllocator(at::kCUDA)->record_event(memory.get(), memory.get_context(), c10::cuda::getCurrentCUDAStream(device.index()));
}

}  // namespace lltm
