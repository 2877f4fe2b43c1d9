// Makes a fused operation one node of libtorch's autograd graph. There is no maths here.
#include "autograd.h"
#include "boundary.h"
#include "graph.h"

using namespace lltm;

namespace {

// Keeps the Rust side alive for as long as the graph needs it.
class OperationNode final : public CellNode {
 public:
  explicit OperationNode(LltmOperation callbacks) : callbacks(callbacks), state(callbacks.state, callbacks.release) {}

 private:
  variable_list apply(variable_list&& incoming) override {
    TORCH_CHECK(!at::GradMode::is_enabled(), "the fused LLTM cell has no second derivative, so create_graph cannot be used");
    const std::lock_guard lock(mutex_);
    const WithoutAutocast without_autocast;
    const Kept kept = unpack();
    const LltmTensor* lent[] = {lend(kept.input), lend(kept.weights), lend(kept.old_h), lend(kept.saved),
                                lend(kept.new_h), lend(incoming[0]),  lend(incoming[1])};
    LltmTensor* found[5] = {};
    TORCH_CHECK(callbacks.backward(state.get(), lent, wanted().data(), found), lltm_last_error());
    variable_list gradients(5);
    for (int index = 0; index < 5; ++index) gradients[index] = take(found[index]);
    return gradients;
  }

  LltmOperation callbacks;
  std::unique_ptr<void, void (*)(void*)> state;
};

}  // namespace

bool lltm_apply(LltmOperation callbacks, const LltmTensor* const* inputs, LltmTensor** outputs) {
  return without_exceptions([&] {
    const auto node = make_node<OperationNode>(callbacks);
    LltmTensor* found[3] = {};
    {
      const at::NoGradGuard without_graph;
      TORCH_CHECK(callbacks.forward(callbacks.state, inputs, found), lltm_last_error());
    }
    at::Tensor new_h = take(found[0]), new_cell = take(found[1]);
    const at::Tensor &input = borrow(inputs[0]), &weights = borrow(inputs[1]), &old_h = borrow(inputs[3]);
    const Kept kept{input, weights, {}, old_h, take(found[2]), callbacks.saves_new_h ? new_h : at::Tensor(), {}, {}};
    record(node, kept, new_h, new_cell, input, weights, borrow(inputs[2]), old_h, borrow(inputs[4]));
    outputs[0] = give(std::move(new_h));
    outputs[1] = give(std::move(new_cell));
  });
}
