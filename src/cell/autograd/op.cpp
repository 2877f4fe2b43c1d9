// Offers the cell to PyTorch as torch.ops.lltm.cell, and calls the fused passes. There is no maths here.
#include "op.h"

#include <ATen/DeviceGuard.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "autograd.h"
#include "boundary.h"

namespace lltm {
namespace {

LltmPasses passes;

const LltmTensor* lend_if_any(const Maybe& tensor) { return tensor ? lend(*tensor) : nullptr; }

// The passes call libtorch for their large products, which must be neither recorded nor cast.
struct Unrecorded {
  explicit Unrecorded(const Tensor& input) : device(at::device_of(input)) {}
  c10::OptionalDeviceGuard device;
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  WithoutAutocast without_autocast;
};

OutputsAndSaved run(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                    const Tensor& old_cell, const Maybe& batch_sizes, bool save) {
  const Unrecorded unrecorded(input);
  const LltmTensor* inputs[] = {lend(input), lend(weights), lend(bias), lend(old_h), lend(old_cell), lend_if_any(batch_sizes)};
  LltmTensor* outputs[3] = {};
  TORCH_CHECK(passes.forward(inputs, save, outputs), lltm_last_error());
  return {take(outputs[0]), take(outputs[1]), take(outputs[2])};
}

Outputs run_cell(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                 const Tensor& old_cell, const Maybe& batch_sizes) {
  return without_saved(run(input, weights, bias, old_h, old_cell, batch_sizes, false));
}

OutputsAndSaved run_forward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                            const Tensor& old_cell, const Maybe& batch_sizes) {
  return run(input, weights, bias, old_h, old_cell, batch_sizes, true);
}

std::vector<Tensor> run_backward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                                 const Tensor& saved, const Maybe& new_h, const Maybe& grad_h, const Maybe& grad_cell,
                                 Wanted wanted, const Maybe& batch_sizes) {
  const Unrecorded unrecorded(input);
  const LltmTensor* kept[] = {lend(input),         lend(weights),          lend(bias),
                              lend(old_h),         lend(saved),            lend_if_any(new_h),
                              lend_if_any(grad_h), lend_if_any(grad_cell), lend_if_any(batch_sizes)};
  LltmTensor* found[5] = {};
  TORCH_CHECK(passes.backward(kept, wanted.data(), found), lltm_last_error());
  std::vector<Tensor> gradients;
  for (LltmTensor* gradient : found) {
    if (gradient) gradients.push_back(take(gradient));
  }
  return gradients;
}

void define(torch::Library& library) {
  const auto define_operator = [&](const std::string& name, const std::string& arguments, const std::string& results) {
    const std::string schema = name + "(Tensor input, Tensor weights, Tensor bias, Tensor old_h, " + arguments +
                               ", Tensor? batch_sizes=None) -> " + results;
    const std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag};
    library.def(schema.c_str(), tags);
  };
  define_operator("cell", "Tensor old_cell", "(Tensor, Tensor)");
  define_operator("cell_forward", "Tensor old_cell", "(Tensor, Tensor, Tensor)");
  define_operator("cell_backward", "Tensor saved, Tensor? new_h, Tensor? grad_h, Tensor? grad_cell, bool[5] wanted", "Tensor[]");

  using Key = c10::DispatchKey;
  const auto implement = [&](Key key, CellKernel* cell, ForwardKernel* forward, BackwardKernel* backward) {
    if (cell) library.impl("cell", torch::dispatch(key, cell));
    if (forward) library.impl("cell_forward", torch::dispatch(key, forward));
    if (backward) library.impl("cell_backward", torch::dispatch(key, backward));
  };
  for (const Key key : {Key::CPU, Key::CUDA}) implement(key, run_cell, run_forward, run_backward);
  implement(Key::Meta, shape_cell, shape_forward, shape_backward);
  implement(Key::Autograd, with_autograd, nullptr, nullptr);
  for (const Key key : {Key::AutocastCPU, Key::AutocastCUDA}) implement(key, with_autocast, nullptr, nullptr);
  // This key precedes every transform of torch.func, which then sees only plain operations.
  implement(Key::FuncTorchDynamicLayerFrontMode, with_transforms, plain_forward, plain_backward);
  // `is_grads_batched` and `jacobian(vectorize=True)` batch the incoming gradients.
  implement(Key::Batched, plain_cell, plain_forward, plain_backward);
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
