// Makes a fused operation one node of libtorch's autograd graph. There is no maths here.
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "boundary.h"

namespace lltm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Keeps the Rust side alive for as long as the graph needs it.
struct Operation : torch::CustomClassHolder {
  explicit Operation(LltmOperation callbacks) : callbacks(callbacks) {}
  ~Operation() override { callbacks.release(callbacks.state); }
  const LltmOperation callbacks;
};

}  // namespace

struct Cell : torch::autograd::Function<Cell> {
  static variable_list forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& weights,
                               const at::Tensor& bias, const at::Tensor& old_h, const at::Tensor& old_cell,
                               const c10::intrusive_ptr<torch::CustomClassHolder>& holder) {
    const LltmOperation& operation = static_cast<Operation&>(*holder).callbacks;
    const LltmTensor* inputs[] = {lend(input), lend(weights), lend(bias), lend(old_h), lend(old_cell)};
    LltmTensor* outputs[3] = {};
    TORCH_CHECK(operation.forward(operation.state, inputs, outputs), lltm_last_error());
    at::Tensor new_h = take(outputs[0]), new_cell = take(outputs[1]);
    context->save_for_backward({input, weights, old_h, take(outputs[2]), operation.saves_new_h ? new_h : at::Tensor()});
    context->saved_data["operation"] = c10::IValue::make_capsule(holder);
    context->set_materialize_grads(false);
    return {std::move(new_h), std::move(new_cell)};
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    refuse_second_derivative();
    WithoutAutocast without_autocast;
    const variable_list saved = context->get_saved_variables();
    const auto holder = context->saved_data["operation"].toCapsule();
    const LltmOperation& operation = static_cast<Operation&>(*holder).callbacks;
    const LltmTensor* kept[] = {lend(saved[0]), lend(saved[1]),    lend(saved[2]),   lend(saved[3]),
                                lend(saved[4]), lend(incoming[0]), lend(incoming[1])};
    bool wanted[5];
    for (int index = 0; index < 5; ++index) wanted[index] = context->needs_input_grad(index);
    LltmTensor* found[5] = {};
    TORCH_CHECK(operation.backward(operation.state, kept, wanted, found), lltm_last_error());
    variable_list gradients(6);  // The last is the operation's.
    for (int index = 0; index < 5; ++index) gradients[index] = take(found[index]);
    return gradients;
  }
};

}  // namespace lltm

using namespace lltm;

bool lltm_apply(LltmOperation operation, const LltmTensor* const* inputs, LltmTensor** outputs) {
  return without_exceptions([&] {
    const c10::intrusive_ptr<torch::CustomClassHolder> holder = c10::make_intrusive<Operation>(operation);
    variable_list found =
        Cell::apply(borrow(inputs[0]), borrow(inputs[1]), borrow(inputs[2]), borrow(inputs[3]), borrow(inputs[4]), holder);
    for (int index = 0; index < 2; ++index) outputs[index] = give(std::move(found[index]));
  });
}

bool lltm_grad(const LltmTensor* const* outputs, const LltmTensor* const* incoming, int output_count,
               const LltmTensor* const* inputs, int input_count, bool keep_graph, LltmTensor** gradients) {
  const auto list = [](const LltmTensor* const* tensors, int count) {
    variable_list found;
    for (int index = 0; index < count; ++index) found.push_back(borrow(tensors[index]));
    return found;
  };
  return without_exceptions([&] {
    variable_list found = torch::autograd::grad(list(outputs, output_count), list(inputs, input_count),
                                                list(incoming, output_count), keep_graph, false, true);
    for (int index = 0; index < input_count; ++index) gradients[index] = give(std::move(found[index]));
  });
}
