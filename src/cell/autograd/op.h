// The kernels of torch.ops.lltm.cell, for each of the dispatcher's keys. Its two passes are operators too, so that
// torch.compile can trace them.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <tuple>
#include <vector>

namespace lltm {

using at::Tensor;
using Maybe = std::optional<Tensor>;
using Outputs = std::tuple<Tensor, Tensor>;
using OutputsAndSaved = std::tuple<Tensor, Tensor, Tensor>;
using Wanted = std::array<bool, 5>;

using CellKernel = Outputs(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                           const Tensor& old_cell, const Maybe& batch_sizes);
using ForwardKernel = OutputsAndSaved(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                                      const Tensor& old_cell, const Maybe& batch_sizes);
// It returns only the wanted gradients.
using BackwardKernel = std::vector<Tensor>(const Tensor& input, const Tensor& weights, const Tensor& bias,
                                           const Tensor& old_h, const Tensor& saved, const Maybe& new_h,
                                           const Maybe& grad_h, const Maybe& grad_cell, Wanted wanted,
                                           const Maybe& batch_sizes);

// op_shapes.cpp
CellKernel shape_cell;
ForwardKernel shape_forward;
BackwardKernel shape_backward;
void require_fitting(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                     const Tensor& old_cell, const Maybe& batch_sizes);

// op_plain.cpp
CellKernel plain_cell;
ForwardKernel plain_forward;
BackwardKernel plain_backward;

// op_autograd.cpp
CellKernel with_autograd, with_autocast, with_transforms;

inline Outputs without_saved(OutputsAndSaved all) { return {std::move(std::get<0>(all)), std::move(std::get<1>(all))}; }
inline bool is_given(const Maybe& tensor) { return tensor && tensor->defined(); }

// The dtype of sums, and of the saved slopes.
inline at::ScalarType wide_dtype(const Tensor& tensor) {
  return at::isReducedFloatingType(tensor.scalar_type()) ? at::kFloat : tensor.scalar_type();
}

}  // namespace lltm
