// Both passes in libtorch's own operations, which can be differentiated again and batched. They serve second and
// forward-mode derivatives and torch.func, and nothing else. Sizes may be symbols here.
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/elu.h>
#include <ATen/ops/elu_backward.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>

#include "boundary.h"
#include "op.h"

namespace lltm {
namespace {

using Tensors = std::vector<Tensor>;

// One step, a sequence or a packed batch, as the rows of one matrix.
class Steps {
 public:
  Steps(const Tensor& input, const Tensor& old_h, const Maybe& batch_sizes) : dtype(wide_dtype(input)) {
    if (!is_given(batch_sizes)) {
      rows.assign(input.dim() == 3 ? input.sym_size(0).guard_int(__FILE__, __LINE__) : 1, old_h.sym_size(0));
      TORCH_CHECK(!rows.empty(), "`input` has shape ", input.sym_sizes(), "; expected at least one step");
      return;
    }
    for (const Tensor& size : batch_sizes->unbind()) rows.emplace_back(size.item<int64_t>());
    TORCH_CHECK(!rows.empty() && rows.front() == old_h.sym_size(0) && rows.back() > 0 && std::is_sorted(rows.rbegin(), rows.rend()),
                "`batch_sizes` is ", rows, "; expected positive sizes that start at ", old_h.sym_size(0), " and never grow");
  }

  Tensor widen(const Tensor& tensor) const { return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype); }

  Tensor flatten(const Tensor& tensor) const {
    if (tensor.dim() == 2) return widen(tensor);
    return widen(tensor).reshape_symint({tensor.sym_size(0) * tensor.sym_size(1), tensor.sym_size(2)});
  }

  Tensors split(const Tensor& tensor) const { return flatten(tensor).split_with_sizes_symint(rows); }

 private:
  at::ScalarType dtype;
  std::vector<c10::SymInt> rows;
};

// The rows of a state that take part in a step.
Tensor running(const Tensor& state, const Tensor& step) { return state.slice_symint(0, 0, step.sym_size(0)); }

// A state with those rows replaced.
Tensor updated(const Tensor& state, const Tensor& step) {
  return step.sym_size(0) == state.sym_size(0) ? step : at::cat({step, state.slice_symint(0, step.sym_size(0))});
}

Tensor shaped_per_step(const Tensors& steps, const Tensor& input) {
  std::vector<c10::SymInt> sizes = input.sym_sizes().vec();
  sizes.back() = steps[0].sym_size(1);
  return at::cat(steps).reshape_symint(sizes);
}

// The columns that multiply `old_h`, and those that multiply `input`.
std::pair<Tensor, Tensor> split_weights(const Tensor& weights, const Tensor& old_h) {
  return {weights.slice_symint(1, 0, old_h.sym_size(1)), weights.slice_symint(1, old_h.sym_size(1))};
}

// The slopes are those that kernels/gates.cuh describes.
OutputsAndSaved run(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                    const Tensor& old_cell, const Maybe& batch_sizes, bool save) {
  require_fitting(input, weights, bias, old_h, old_cell, batch_sizes);
  const WithoutAutocast without_autocast;
  const Steps steps(input, old_h, batch_sizes);
  const auto [recurrent, projection] = split_weights(steps.widen(weights), old_h);
  Tensor h = steps.widen(old_h), cell = steps.widen(old_cell);
  Tensors outputs, slopes;
  for (const Tensor& projected : steps.split(at::addmm(steps.widen(bias), steps.flatten(input), projection.t()))) {
    const Tensors gates = at::addmm(projected, running(h, projected), recurrent.t()).chunk(3, 1);
    const Tensor input_gate = gates[0].sigmoid(), output_gate = gates[1].sigmoid(), candidate = at::elu(gates[2]);
    const Tensor new_cell = running(cell, projected).add(candidate.mul(input_gate)), squashed = new_cell.tanh();
    h = outputs.emplace_back(squashed.mul(output_gate));
    cell = updated(cell, new_cell);
    if (!save) continue;
    slopes.push_back(at::cat({at::sigmoid_backward(candidate, input_gate), at::sigmoid_backward(squashed, output_gate),
                              at::elu_backward(input_gate, 1, 1, 1, false, gates[2]), at::tanh_backward(output_gate, squashed)},
                             1));
  }
  const at::ScalarType dtype = input.scalar_type();
  return {shaped_per_step(outputs, input).to(dtype), cell.to(dtype), save ? shaped_per_step(slopes, input) : Tensor()};
}

}  // namespace

Outputs plain_cell(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                   const Tensor& old_cell, const Maybe& batch_sizes) {
  return without_saved(run(input, weights, bias, old_h, old_cell, batch_sizes, false));
}

OutputsAndSaved plain_forward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                              const Tensor& old_cell, const Maybe& batch_sizes) {
  return run(input, weights, bias, old_h, old_cell, batch_sizes, true);
}

Tensors plain_backward(const Tensor& input, const Tensor& weights, const Tensor& bias, const Tensor& old_h,
                       const Tensor& saved, const Maybe& new_h, const Maybe& grad_h, const Maybe& grad_cell,
                       Wanted wanted, const Maybe& batch_sizes) {
  const WithoutAutocast without_autocast;
  const Steps steps(input, old_h, batch_sizes);
  const auto [recurrent, projection] = split_weights(steps.widen(weights), old_h);
  const Tensors slopes = steps.split(saved), incoming = is_given(grad_h) ? steps.split(*grad_h) : Tensors();
  TORCH_CHECK(slopes.size() == 1 || is_given(new_h), "`new_h` is None; expected a tensor");

  Tensor d_h = at::zeros_like(steps.widen(old_h)), d_cell = is_given(grad_cell) ? steps.widen(*grad_cell) : d_h;
  Tensors d_gates_of_step(slopes.size());
  for (size_t time = slopes.size(); time-- > 0;) {
    const Tensors slope = slopes[time].chunk(4, 1);
    const Tensor from_later = running(d_h, slopes[time]);
    const Tensor d_new_h = incoming.empty() ? from_later : from_later.add(incoming[time]);
    const Tensor d_new_cell = running(d_cell, slopes[time]).add(d_new_h.mul(slope[3]));
    d_gates_of_step[time] = at::cat({d_new_cell.mul(slope[0]), d_new_h.mul(slope[1]), d_new_cell.mul(slope[2])}, 1);
    d_h = updated(d_h, d_gates_of_step[time].mm(recurrent));
    d_cell = updated(d_cell, d_new_cell);
  }

  const Tensor d_gates = at::cat(d_gates_of_step);
  const auto operands = [&] {
    Tensors earlier_h = {steps.widen(old_h)};
    const Tensors outputs = is_given(new_h) ? steps.split(*new_h) : Tensors();
    for (size_t time = 1; time < slopes.size(); ++time) earlier_h.push_back(running(outputs[time - 1], slopes[time]));
    return at::cat({at::cat(earlier_h), steps.flatten(input)}, 1);
  };
  const auto [wants_input, wants_weights, wants_bias, wants_old_h, wants_old_cell] = wanted;
  Tensors gradients;
  if (wants_input) gradients.push_back(d_gates.mm(projection).reshape_symint(input.sym_sizes()));
  if (wants_weights) gradients.push_back(d_gates.t().mm(operands()));
  if (wants_bias) gradients.push_back(d_gates.sum(0, /*keepdim=*/bias.dim() == 2));
  if (wants_old_h) gradients.push_back(d_h);
  if (wants_old_cell) gradients.push_back(d_cell);
  for (Tensor& gradient : gradients) gradient = gradient.to(input.scalar_type());
  return gradients;
}

}  // namespace lltm
