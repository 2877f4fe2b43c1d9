// The cell's node in libtorch's autograd graph. It is written as libtorch's own nodes are, since
// torch::autograd::Function's bookkeeping takes as long as a small step does.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <array>

namespace lltm {

using torch::autograd::variable_list;
using Wanted = std::array<bool, 5>;

// What backward reads. `new_h` is defined for sequences only.
struct Kept {
  at::Tensor input, weights, bias, old_h, saved, new_h;
};

// `Pass` is called with what was kept, the two incoming gradients and what is wanted, and gives five gradients.
template <typename Pass>
class CellBackward final : public torch::autograd::Node {
 public:
  explicit CellBackward(Pass pass) : pass(std::move(pass)) {}

  void keep(const Kept& kept) {
    tensors = {Saved(kept.input, false), Saved(kept.weights, false), Saved(kept.bias, false),
               Saved(kept.old_h, false), Saved(kept.saved, false),   Saved(kept.new_h, true)};
  }

  std::string name() const override { return "LltmCellBackward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (Saved& tensor : tensors) tensor.reset_data();
  }

 private:
  using Saved = torch::autograd::SavedVariable;

  variable_list apply(variable_list&& incoming) override {
    TORCH_CHECK(!at::GradMode::is_enabled(), "the fused LLTM cell has no second derivative, so create_graph cannot be used");
    const std::lock_guard lock(mutex_);
    const Kept kept{tensors[0].unpack(), tensors[1].unpack(), tensors[2].unpack(),
                    tensors[3].unpack(), tensors[4].unpack(), tensors[5].unpack(getptr())};
    Wanted wanted;
    for (int index = 0; index < 5; ++index) wanted[index] = task_should_compute_output(index);
    return pass(kept, incoming[0], incoming[1], wanted);
  }

  Pass pass;
  std::array<Saved, 6> tensors;
};

// PyTorch 2.11 holds nodes by shared_ptr, with a deleter that does not recurse, and 2.15 by intrusive_ptr.
template <typename Node, typename Pass>
auto make_node(Pass pass) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::move(pass));
  } else {
    return std::shared_ptr<Node>(new Node(std::move(pass)), [](Node* node) { deleteNode(node); });
  }
}

// Makes `new_h` and `new_cell` the outputs of one node, whose five inputs are given in order.
template <typename Pass, typename... Inputs>
void record(Pass pass, const Kept& kept, const at::Tensor& new_h, const at::Tensor& new_cell, const Inputs&... inputs) {
  const auto node = make_node<CellBackward<Pass>>(std::move(pass));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs...));
  torch::autograd::set_history(new_h, node);
  torch::autograd::set_history(new_cell, node);
  node->keep(kept);
}

}  // namespace lltm
