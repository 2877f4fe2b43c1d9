// The op's shapes, for meta tensors and tracers.
#include <ATen/ops/empty.h>

#include "op.h"

namespace lltm {
namespace {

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

}  // namespace

void require_fitting(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                     const Tensor& old_cell, const Maybe& batch_sizes) {
  const at::ScalarType dtype = input.scalar_type();
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kDouble || dtype == at::kHalf || dtype == at::kBFloat16, "`input` is ",
              dtype, "; expected f32 or f64, or f16 or bf16");
  const bool is_packed = is_given(batch_sizes);
  TORCH_CHECK(input.dim() == 2 || (input.dim() == 3 && !is_packed), "`input` has shape ", input.sym_sizes(),
              is_packed ? "; expected [N, F], as there are `batch_sizes`" : "; expected [B, F] or [T, B, F]");
  TORCH_CHECK(!is_packed || (batch_sizes->dim() == 1 && batch_sizes->scalar_type() == at::kLong), "`batch_sizes` is ",
              batch_sizes->dtype(), " of shape ", batch_sizes->sym_sizes(), "; expected Int64 of shape [T]");
  TORCH_CHECK(old_h.dim() == 2, "`old_h` has shape ", old_h.sym_sizes(), "; expected [B, S]");
  const c10::SymInt batch = is_packed ? old_h.sym_size(0) : input.sym_size(-2), state = old_h.sym_size(1), gates = state * 3;
  require_fit("old_h", old_h, {batch, state}, input);
  require_fit("old_cell", old_cell, {batch, state}, input);
  require_fit("weights", weights, {gates, state + input.sym_size(-1)}, input);
  const c10::SymInt row[] = {1, gates};
  require_fit("bias", bias, c10::SymIntArrayRef(row).slice(bias.dim() == 2 ? 0 : 1), input);
}

OutputsAndSaved shape_forward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                              const Tensor& old_cell, const Maybe& batch_sizes) {
  require_fitting(input, weights, bias, old_h, old_cell, batch_sizes);
  const auto per_step = [&](const c10::SymInt& width, at::ScalarType dtype) {
    std::vector<c10::SymInt> sizes = input.sym_sizes().vec();
    sizes.back() = width;
    return at::empty_symint(sizes, input.options().dtype(dtype));
  };
  const c10::SymInt state = old_h.sym_size(1);
  return {per_step(state, input.scalar_type()), at::empty_symint(old_h.sym_sizes(), input.options()),
          per_step(state * 4, wide_dtype(input))};
}

std::vector<Tensor> shape_backward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                                   const Tensor&, const Maybe&, const Maybe&, const Maybe&, Wanted wanted, const Maybe&) {
  const Tensor* shaped_like[] = {&input, &weights, &bias, &old_h, &old_h};
  std::vector<Tensor> gradients;
  for (int index = 0; index < 5; ++index) {
    if (wanted[index]) gradients.push_back(at::empty_symint(shaped_like[index]->sym_sizes(), input.options()));
  }
  return gradients;
}

Outputs shape_cell(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                   const Tensor& old_cell, const Maybe& batch_sizes) {
  return without_saved(shape_forward(input, weights, bias, old_h, old_cell, batch_sizes));
}

}  // namespace lltm
