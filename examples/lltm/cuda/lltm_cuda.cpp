// The LLTM cell on a GPU. This file checks the arguments, leaves the products to ATen and launches the kernels.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#include "lltm_cuda_kernel.h"

// The kernels see only pointers, so whatever they assume is checked here.
static void check(const char* name, const at::Tensor& tensor, at::IntArrayRef sizes, const at::Tensor& weights) {
  TORCH_CHECK(tensor.is_cuda(), name, " is not a CUDA tensor");
  TORCH_CHECK(tensor.is_contiguous(), name, " is not contiguous");
  TORCH_CHECK(tensor.sizes() == sizes, name, " has shape ", tensor.sizes(), ", not ", sizes);
  TORCH_CHECK(tensor.device() == weights.device() && tensor.dtype() == weights.dtype(), name,
              " differs from weights in device or dtype");
}

// Returns new_h and new_cell, then the two tensors that backward needs besides.
static std::vector<at::Tensor> forward(const at::Tensor& input, const at::Tensor& weights, const at::Tensor& bias,
                                       const at::Tensor& old_h, const at::Tensor& old_cell) {
  const int64_t batch = input.size(0), features = input.size(1), state = old_h.size(1);
  check("weights", weights, {3 * state, state + features}, weights);
  check("bias", bias, {1, 3 * state}, weights);
  check("input", input, {batch, features}, weights);
  check("old_h", old_h, {batch, state}, weights);
  check("old_cell", old_cell, {batch, state}, weights);
  const c10::cuda::CUDAGuard guard(weights.device());

  const at::Tensor joined = at::cat({old_h, input}, 1);
  const at::Tensor gates = at::addmm(bias, joined, weights.t());
  const at::Tensor new_h = at::empty_like(old_cell), new_cell = at::empty_like(old_cell);
  AT_DISPATCH_FLOATING_TYPES(gates.scalar_type(), "lltm_forward", [&] {
    launch_forward(gates.data_ptr<scalar_t>(), old_cell.data_ptr<scalar_t>(), new_h.data_ptr<scalar_t>(),
                   new_cell.data_ptr<scalar_t>(), batch, state, c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  return {new_h, new_cell, joined, gates};
}

// Returns the gradients of forward's arguments, in their order.
static std::vector<at::Tensor> backward(const at::Tensor& grad_h, const at::Tensor& grad_cell,
                                        const at::Tensor& weights, const at::Tensor& new_cell,
                                        const at::Tensor& joined, const at::Tensor& gates) {
  const int64_t batch = new_cell.size(0), state = new_cell.size(1);
  check("grad_h", grad_h, {batch, state}, weights);
  check("grad_cell", grad_cell, {batch, state}, weights);
  check("new_cell", new_cell, {batch, state}, weights);
  check("gates", gates, {batch, 3 * state}, weights);
  const c10::cuda::CUDAGuard guard(weights.device());

  const at::Tensor d_gates = at::empty_like(gates), d_old_cell = at::empty_like(new_cell);
  AT_DISPATCH_FLOATING_TYPES(gates.scalar_type(), "lltm_backward", [&] {
    launch_backward(grad_h.data_ptr<scalar_t>(), grad_cell.data_ptr<scalar_t>(), gates.data_ptr<scalar_t>(),
                    new_cell.data_ptr<scalar_t>(), d_gates.data_ptr<scalar_t>(), d_old_cell.data_ptr<scalar_t>(),
                    batch, state, c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  const at::Tensor d_joined = d_gates.mm(weights);
  const at::Tensor d_old_h = d_joined.slice(1, 0, state), d_input = d_joined.slice(1, state);
  return {d_input, d_gates.t().mm(joined), d_gates.sum(0, /*keepdim=*/true), d_old_h, d_old_cell};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("forward", &forward, "One step of the cell");
  module.def("backward", &backward, "The gradients of one step");
}
