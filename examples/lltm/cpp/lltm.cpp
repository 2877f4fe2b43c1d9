// The LLTM cell in ATen operations, with its backward derived by hand.
#include <torch/extension.h>

// Returns new_h and new_cell, then the two tensors that backward needs besides.
static std::vector<at::Tensor> forward(const at::Tensor& input, const at::Tensor& weights, const at::Tensor& bias,
                                       const at::Tensor& old_h, const at::Tensor& old_cell) {
  const at::Tensor joined = at::cat({old_h, input}, 1);
  const at::Tensor gates = at::addmm(bias, joined, weights.t());
  const auto blocks = gates.chunk(3, 1);
  const at::Tensor &i = blocks[0], &o = blocks[1], &z = blocks[2];
  const at::Tensor new_cell = old_cell + at::elu(z) * i.sigmoid();
  return {new_cell.tanh() * o.sigmoid(), new_cell, joined, gates};
}

// Returns the gradients of forward's arguments, in their order.
static std::vector<at::Tensor> backward(const at::Tensor& grad_h, const at::Tensor& grad_cell,
                                        const at::Tensor& weights, const at::Tensor& new_cell,
                                        const at::Tensor& joined, const at::Tensor& gates) {
  const auto blocks = gates.chunk(3, 1);
  const at::Tensor &i = blocks[0], &o = blocks[1], &z = blocks[2];
  const at::Tensor input_gate = i.sigmoid(), output_gate = o.sigmoid(), squashed = new_cell.tanh();
  // Clamping first gives 1 for every z >= 0, and exp cannot overflow.
  const at::Tensor elu_slope = z.clamp_max(0).exp();

  const at::Tensor d_cell = grad_cell + grad_h * output_gate * (1 - squashed * squashed);
  const at::Tensor d_i = d_cell * at::elu(z) * input_gate * (1 - input_gate);
  const at::Tensor d_o = grad_h * squashed * output_gate * (1 - output_gate);
  const at::Tensor d_z = d_cell * input_gate * elu_slope;
  const at::Tensor d_gates = at::cat({d_i, d_o, d_z}, 1);

  const int64_t state = new_cell.size(1);
  const at::Tensor d_joined = d_gates.mm(weights);
  const at::Tensor d_old_h = d_joined.slice(1, 0, state), d_input = d_joined.slice(1, state);
  return {d_input, d_gates.t().mm(joined), d_gates.sum(0, /*keepdim=*/true), d_old_h, d_cell};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("forward", &forward, "One step of the cell");
  module.def("backward", &backward, "The gradients of one step");
}
