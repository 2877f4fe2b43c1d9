// The cell's node in libtorch's autograd graph. It is written as libtorch's own nodes are, since
// torch::autograd::Function's bookkeeping takes as long as a small step does.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <array>

#include "op.h"

namespace lltm {

using torch::autograd::variable_list;

// What backward reads. `new_h` is defined for sequences only, and `batch_sizes` for packed ones.
template <typename T>
struct KeptAs {
  T input, weights, bias, old_h, saved, new_h, batch_sizes;
  // Only a second derivative reads it, so it may otherwise be overwritten before backward.
  T old_cell;
};
using Kept = KeptAs<at::Tensor>;

class CellNode : public torch::autograd::Node {
 public:
  void keep(const Kept& kept) {
    tensors = {Saved(kept.input, false), Saved(kept.weights, false), Saved(kept.bias, false),
               Saved(kept.old_h, false), Saved(kept.saved, false),   Saved(kept.new_h, true),
               Saved(kept.batch_sizes, false), Saved(kept.old_cell, false)};
  }

  std::string name() const override { return "LltmCellBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (Saved* tensor : first_order(tensors)) tensor->reset_data();
    tensors.old_cell.reset_data();
  }

 protected:
  using Saved = torch::autograd::SavedVariable;

  // All but `old_cell`, in order.
  static auto first_order(auto& kept) -> std::array<decltype(&kept.input), 7> {
    return {&kept.input, &kept.weights, &kept.bias, &kept.old_h, &kept.saved, &kept.new_h, &kept.batch_sizes};
  }

  // Leaves out `old_cell`.
  Kept unpack() {
    return {tensors.input.unpack(), tensors.weights.unpack(),       tensors.bias.unpack(),        tensors.old_h.unpack(),
            tensors.saved.unpack(), tensors.new_h.unpack(getptr()), tensors.batch_sizes.unpack(), {}};
  }

  Wanted wanted() const {
    Wanted wanted;
    for (int index = 0; index < 5; ++index) wanted[index] = task_should_compute_output(index);
    return wanted;
  }

  KeptAs<Saved> tensors;
};

// PyTorch 2.11 holds nodes by shared_ptr, with a deleter that does not recurse, and 2.15 by intrusive_ptr.
template <typename Node, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...), [](Node* node) { deleteNode(node); });
  }
}

// Makes `new_h` and `new_cell` the outputs of the node, whose five inputs are given in order.
void record(const auto& node, const Kept& kept, const at::Tensor& new_h, const at::Tensor& new_cell, const auto&... inputs) {
  node->set_next_edges(torch::autograd::collect_next_edges(inputs...));
  torch::autograd::set_history(new_h, node);
  torch::autograd::set_history(new_cell, node);
  node->keep(kept);
}

}  // namespace lltm
