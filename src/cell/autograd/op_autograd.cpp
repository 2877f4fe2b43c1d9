// The op under autograd, autocast and torch.func: its node, and the choice between the fused and the plain passes.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "boundary.h"
#include "graph.h"

namespace lltm {
namespace {

namespace compiled = torch::dynamo::autograd;

template <typename Kernel>
c10::TypedOperatorHandle<Kernel> find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Kernel>();
}

const auto& cell_operator() {
  static const auto cell = find<CellKernel>("lltm::cell");
  return cell;
}

Maybe if_defined(const Tensor& tensor) { return tensor.defined() ? Maybe(tensor) : std::nullopt; }
bool has_tangent(const Tensor& tensor) { return tensor.defined() && tensor._fw_grad(0).defined(); }

// Unlike node.cpp, this reaches the passes through the dispatcher, where a tracer sees them.
const auto fused_backward = [](const auto&... arguments) {
  static const auto pass = find<BackwardKernel>("lltm::cell_backward");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return pass.call(arguments...);
};

// One gradient for each input, undefined unless it is wanted.
variable_list gradients_by(const auto& pass, const Kept& kept, const variable_list& incoming, Wanted wanted) {
  variable_list found = pass(kept.input, kept.weights, kept.bias, kept.old_h, kept.saved, if_defined(kept.new_h),
                             if_defined(incoming[0]), if_defined(incoming[1]), wanted, if_defined(kept.batch_sizes));
  variable_list gradients(5);
  for (int index = 0, next = 0; index < 5; ++index) {
    if (wanted[index]) gradients[index] = std::move(found.at(next++));
  }
  return gradients;
}

class OpNode final : public CellNode {
 public:
  void compiled_args(compiled::CompiledNodeArgs& arguments) const override {
    for (const Saved* tensor : first_order(tensors)) arguments.collect(*tensor, /*is_output=*/tensor == &tensors.new_h);
  }

  // Compiled autograd swaps the kept tensors for proxies, and records one call of `apply_unpacked` on them.
  variable_list apply_with_saved(const variable_list& incoming, compiled::SwapSavedVariables& swap) override {
    for (Saved* tensor : first_order(tensors)) swap.before(*tensor);
    const Kept kept = unpack();
    compiled::PackedArgs arguments;
    std::vector<at::TypePtr> schema;
    const auto add = [&]<typename T>(const T& argument) {
      arguments.pack(argument);
      schema.push_back(compiled::IValuePacker<T>::packed_type());
    };
    for (const Tensor* tensor : first_order(kept)) add(if_defined(*tensor));
    for (const bool flag : wanted()) add(flag);
    auto outputs = compiled::get_input_metadata(next_edges());
    const auto& compiler = compiled::getPyCompilerInterface();
    // A custom function gets a new name each time, so that it may be bound again.
    const std::string function =
        compiler->bind_function(swap.get_py_compiler(), name(), apply_unpacked, schema, /*is_custom_function=*/true);
    variable_list gradients = compiler->call_function(swap.get_py_compiler(), "apply_functional", function, incoming,
                                                      arguments.vec(), compiled::IValuePacker<decltype(outputs)>::pack(outputs));
    for (Saved* tensor : first_order(tensors)) swap.after(*tensor);
    return gradients;
  }

 private:
  static variable_list apply_unpacked(const variable_list& incoming, const std::vector<at::IValue>& values) {
    compiled::PackedArgs arguments(values);
    Kept kept;
    for (Tensor* tensor : first_order(kept)) *tensor = arguments.unpack<Maybe>().value_or(Tensor());
    Wanted wanted;
    for (bool& flag : wanted) flag = arguments.unpack<bool>();
    return gradients_by(fused_backward, kept, incoming, wanted);
  }

  variable_list apply(variable_list&& incoming) override {
    const std::lock_guard lock(mutex_);
    Kept kept = unpack();
    if (at::GradMode::is_enabled()) {
      // The saved slopes have no history, so create_graph needs them computed again.
      std::tie(kept.new_h, std::ignore, kept.saved) = plain_forward(kept.input, kept.weights, kept.bias, kept.old_h,
                                                                    tensors.old_cell.unpack(), if_defined(kept.batch_sizes));
    } else if (std::none_of(incoming.begin(), incoming.end(), has_tangent)) {
      return gradients_by(fused_backward, kept, incoming, wanted());
    }
    return gradients_by(plain_backward, kept, incoming, wanted());
  }
};

void require_defined(std::initializer_list<const Tensor*> inputs) {
  for (const Tensor* tensor : inputs) TORCH_CHECK(tensor->defined(), "the fused LLTM cell needs all five tensors, and one is None");
}

}  // namespace

Outputs with_autograd(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                      const Tensor& old_cell, const Maybe& batch_sizes) {
  const auto inputs = {&input, &weights, &bias, &old_h, &old_cell};
  require_defined(inputs);
  bool differentiable = false;
  for (const Tensor* tensor : inputs) {
    if (has_tangent(*tensor)) return plain_cell(input, weights, bias, old_h, old_cell, batch_sizes);
    differentiable |= tensor->requires_grad();
  }
  if (!differentiable || !at::GradMode::is_enabled()) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return cell_operator().call(input, weights, bias, old_h, old_cell, batch_sizes);
  }
  auto [new_h, new_cell, saved] = [&] {
    static const auto pass = find<ForwardKernel>("lltm::cell_forward");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return pass.call(input, weights, bias, old_h, old_cell, batch_sizes);
  }();
  const Tensor kept_h = input.dim() == 3 || is_given(batch_sizes) ? new_h : Tensor();
  // A tensor made in inference mode cannot be saved.
  const Tensor kept_cell = old_cell.is_inference() ? old_cell.clone() : old_cell;
  const Kept kept{input, weights, bias, old_h, std::move(saved), kept_h, batch_sizes.value_or(Tensor()), kept_cell};
  record(make_node<OpNode>(), kept, new_h, new_cell, input, weights, bias, old_h, old_cell);
  return {std::move(new_h), std::move(new_cell)};
}

Outputs with_autocast(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                      const Tensor& old_cell, const Maybe& batch_sizes) {
  require_defined({&input, &weights, &bias, &old_h, &old_cell});
  const WithoutAutocast without_autocast;
  const c10::DeviceType device = input.is_cuda() ? at::kCUDA : at::kCPU;
  // As with torch.nn, a step or a packed batch on the CPU keeps an f32 state in f32.
  const bool stays_wide = device == at::kCPU && input.dim() == 2 && old_cell.scalar_type() == at::kFloat;
  const at::ScalarType dtype = stays_wide ? at::kFloat : at::autocast::get_autocast_dtype(device);
  const auto cast = [&](const Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, device); };
  return cell_operator().call(cast(input), cast(weights), cast(bias), cast(old_h), cast(old_cell), batch_sizes);
}

// torch.func's key comes before autocast's.
Outputs with_transforms(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                        const Tensor& old_cell, const Maybe& batch_sizes) {
  require_defined({&input, &weights, &bias, &old_h, &old_cell});
  const auto autocast = input.is_cuda() ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU;
  const auto kernel = c10::impl::tls_is_dispatch_key_excluded(autocast) ? plain_cell : with_autocast;
  return kernel(input, weights, bias, old_h, old_cell, batch_sizes);
}

}  // namespace lltm
