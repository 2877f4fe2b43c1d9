// Calls into the autograd engine.
#include <torch/csrc/autograd/autograd.h>

#include "boundary.h"

using namespace lltm;
using torch::autograd::variable_list;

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
