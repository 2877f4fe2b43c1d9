// Offers the cell to PyTorch as torch.ops.lltm.cell. Its two passes are operators too, so that
// torch.compile can trace them. There is no maths here.
#include <ATen/DeviceGuard.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "boundary.h"
#include "graph.h"

namespace lltm {
namespace {

using at::Tensor;
using Maybe = std::optional<Tensor>;
using Outputs = std::tuple<Tensor, Tensor>;
using OutputsAndSaved = std::tuple<Tensor, Tensor, Tensor>;

LltmPasses passes;

const LltmTensor* lend_if_any(const Maybe& tensor) { return tensor ? lend(*tensor) : nullptr; }
Maybe if_defined(const Tensor& tensor) { return tensor.defined() ? Maybe(tensor) : std::nullopt; }

// The passes call libtorch for their large products, which must be neither recorded nor cast.
struct PlainCalls {
  explicit PlainCalls(const Tensor& input) : device(at::device_of(input)) {}
  c10::OptionalDeviceGuard device;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  WithoutAutocast without_autocast;
};

Outputs without_saved(OutputsAndSaved all) { return {std::move(std::get<0>(all)), std::move(std::get<1>(all))}; }

OutputsAndSaved run(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                    const Tensor& old_cell, bool save) {
  const PlainCalls plain(input);
  const LltmTensor* inputs[] = {lend(input), lend(weights), lend(bias), lend(old_h), lend(old_cell)};
  LltmTensor* outputs[3] = {};
  TORCH_CHECK(passes.forward(inputs, save, outputs), lltm_last_error());
  return {take(outputs[0]), take(outputs[1]), take(outputs[2])};
}

Outputs run_cell(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                 const Tensor& old_cell) {
  return without_saved(run(input, weights, bias, old_h, old_cell, false));
}

OutputsAndSaved run_forward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                            const Tensor& old_cell) {
  return run(input, weights, bias, old_h, old_cell, true);
}

variable_list run_backward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                           const Tensor& saved, const Maybe& new_h, const Maybe& grad_h, const Maybe& grad_cell,
                           Wanted wanted) {
  const PlainCalls plain(input);
  const LltmTensor* kept[] = {lend(input), lend(weights),      lend(bias),          lend(old_h),
                              lend(saved), lend_if_any(new_h), lend_if_any(grad_h), lend_if_any(grad_cell)};
  LltmTensor* found[5] = {};
  TORCH_CHECK(passes.backward(kept, wanted.data(), found), lltm_last_error());
  variable_list gradients;
  for (LltmTensor* gradient : found) {
    if (gradient) gradients.push_back(take(gradient));
  }
  return gradients;
}

// Sizes may be symbols here, so the rules of shape.rs cannot be asked.
void require_fit(const char* name, const Tensor& tensor, c10::SymIntArrayRef sizes, const Tensor& input) {
  bool fits = tensor.dim() == std::ssize(sizes);
  for (int axis = 0; fits && axis < tensor.dim(); ++axis) {
    fits = tensor.sym_size(axis).sym_eq(sizes[axis]).expect_true(__FILE__, __LINE__);
  }
  TORCH_CHECK(fits, "`", name, "` has shape ", tensor.sym_sizes(), "; expected ", sizes);
  TORCH_CHECK(tensor.dtype() == input.dtype() && tensor.device() == input.device(), "`", name, "` is ", tensor.dtype(),
              " on ", tensor.device(), "; expected ", input.dtype(), " on ", input.device(), ", like `input`");
}

OutputsAndSaved shape_forward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                              const Tensor& old_cell) {
  const at::ScalarType dtype = input.scalar_type();
  const bool is_16_bit = dtype == at::kHalf || dtype == at::kBFloat16;
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kDouble || is_16_bit, "`input` is ", dtype,
              "; expected f32 or f64, or f16 or bf16");
  TORCH_CHECK(input.dim() == 2 || input.dim() == 3, "`input` has shape ", input.sym_sizes(),
              "; expected [B, F] or [T, B, F]");
  TORCH_CHECK(old_h.dim() == 2, "`old_h` has shape ", old_h.sym_sizes(), "; expected [B, S]");
  const c10::SymInt batch = input.sym_size(-2), state = old_h.sym_size(1), gates = state * 3;
  require_fit("old_h", old_h, {batch, state}, input);
  require_fit("old_cell", old_cell, {batch, state}, input);
  require_fit("weights", weights, {gates, state + input.sym_size(-1)}, input);
  const c10::SymInt row[] = {1, gates};
  require_fit("bias", bias, c10::SymIntArrayRef(row).slice(bias.dim() == 2 ? 0 : 1), input);
  const auto per_step = [&](const c10::SymInt& width, at::ScalarType own_dtype) {
    std::vector<c10::SymInt> sizes = input.sym_sizes().vec();
    sizes.back() = width;
    return at::empty_symint(sizes, input.options().dtype(own_dtype));
  };
  return {per_step(state, dtype), at::empty_symint({batch, state}, input.options()),
          per_step(state * 4, is_16_bit ? at::kFloat : dtype)};
}

variable_list shape_backward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                             const Tensor&, const Maybe&, const Maybe&, const Maybe&, Wanted wanted) {
  const Tensor* shaped_like[] = {&input, &weights, &bias, &old_h, &old_h};
  variable_list gradients;
  for (int index = 0; index < 5; ++index) {
    if (wanted[index]) gradients.push_back(at::empty_symint(shaped_like[index]->sym_sizes(), input.options()));
  }
  return gradients;
}

Outputs shape_cell(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                   const Tensor& old_cell) {
  return without_saved(shape_forward(input, weights, bias, old_h, old_cell));
}

template <typename Signature>
c10::TypedOperatorHandle<Signature> find(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

const auto& cell_operator() {
  static const auto cell = find<decltype(shape_cell)>("lltm::cell");
  return cell;
}

// Unlike node.cpp, this reaches the passes through the dispatcher, where a tracer sees them.
variable_list dispatch_backward(const Kept& kept, const Tensor& grad_h, const Tensor& grad_cell, Wanted wanted) {
  static const auto pass = find<decltype(shape_backward)>("lltm::cell_backward");
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  variable_list found = pass.call(kept.input, kept.weights, kept.bias, kept.old_h, kept.saved, if_defined(kept.new_h),
                                  if_defined(grad_h), if_defined(grad_cell), wanted);
  variable_list gradients(5);
  for (int index = 0, next = 0; index < 5; ++index) {
    if (wanted[index]) gradients[index] = std::move(found.at(next++));
  }
  return gradients;
}

OutputsAndSaved dispatch_forward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                                 const Tensor& old_cell) {
  static const auto pass = find<decltype(shape_forward)>("lltm::cell_forward");
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  return pass.call(input, weights, bias, old_h, old_cell);
}

Outputs with_autograd(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                      const Tensor& old_cell) {
  bool differentiable = false;
  for (const Tensor* tensor : {&input, &weights, &bias, &old_h, &old_cell}) {
    TORCH_CHECK(tensor->defined(), "the fused LLTM cell needs all five tensors, and one is None");
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor->_fw_grad(0).defined(), "the fused LLTM cell has no forward-mode derivative");
    differentiable |= tensor->requires_grad();
  }
  if (differentiable && at::GradMode::is_enabled()) {
    auto [new_h, new_cell, saved] = dispatch_forward(input, weights, bias, old_h, old_cell);
    const Kept kept{input, weights, bias, old_h, std::move(saved), input.dim() == 3 ? new_h : Tensor()};
    record(&dispatch_backward, kept, new_h, new_cell, input, weights, bias, old_h, old_cell);
    return {std::move(new_h), std::move(new_cell)};
  }
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  return cell_operator().call(input, weights, bias, old_h, old_cell);
}

// Under autocast, the layers before this one hand it 16-bit floats.
Outputs with_autocast(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                      const Tensor& old_cell) {
  WithoutAutocast without_autocast;
  const auto widen = [](const Tensor& tensor) {
    return tensor.defined() && at::isReducedFloatingType(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
  };
  return cell_operator().call(widen(input), widen(weights), widen(bias), widen(old_h), widen(old_cell));
}

void define(torch::Library& library) {
  using Key = c10::DispatchKey;
  const std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
  library.def("cell(Tensor input, Tensor weights, Tensor bias, Tensor old_h, Tensor old_cell) -> (Tensor, Tensor)", tags);
  library.def(
      "cell_forward(Tensor input, Tensor weights, Tensor bias, Tensor old_h, Tensor old_cell) -> (Tensor, Tensor, Tensor)",
      tags);
  library.def(
      "cell_backward(Tensor input, Tensor weights, Tensor bias, Tensor old_h, Tensor saved, Tensor? new_h, "
      "Tensor? grad_h, Tensor? grad_cell, bool[5] wanted) -> Tensor[]",
      tags);
  for (const Key key : {Key::CPU, Key::CUDA, Key::Meta}) {
    const bool is_meta = key == Key::Meta;
    library.impl("cell", torch::dispatch(key, is_meta ? &shape_cell : &run_cell));
    library.impl("cell_forward", torch::dispatch(key, is_meta ? &shape_forward : &run_forward));
    library.impl("cell_backward", torch::dispatch(key, is_meta ? &shape_backward : &run_backward));
  }
  library.impl("cell", torch::dispatch(Key::Autograd, &with_autograd));
  for (const Key key : {Key::AutocastCPU, Key::AutocastCUDA}) library.impl("cell", torch::dispatch(key, &with_autocast));
  for (const char* pass : {"cell_forward", "cell_backward"}) {
    library.impl(pass, torch::dispatch(Key::Autograd, torch::autograd::autogradNotImplementedFallback()));
  }
}

}  // namespace
}  // namespace lltm

using namespace lltm;

void lltm_register_op(LltmPasses given) {
  passes = given;
  // TORCH_LIBRARY would abort a process that loads a second copy of this library.
  const bool registered = without_exceptions([] {
    static torch::Library library(torch::Library::DEF, "lltm", std::nullopt, __FILE__, __LINE__);
    define(library);
  });
  if (!registered) TORCH_WARN("this copy of liblltm does not provide torch.ops.lltm: ", lltm_last_error());
}
