// SwiGLU, silu(gate) * value, as a PyTorch extension. This file checks the arguments and binds the kernels.
#include <torch/extension.h>

at::Tensor swiglu_cuda_forward(const at::Tensor& gate, const at::Tensor& value);
std::vector<at::Tensor> swiglu_cuda_backward(const at::Tensor& grad, const at::Tensor& gate, const at::Tensor& value);

static void check_matrices(std::initializer_list<at::Tensor> tensors) {
  const at::Tensor& first = *tensors.begin();
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK(tensor.is_cuda(), "swiglu takes CUDA tensors");
    TORCH_CHECK(tensor.device() == first.device(), "swiglu takes tensors on one device");
    TORCH_CHECK(tensor.dim() == 2 && tensor.sizes() == first.sizes(), "swiglu takes matrices of one shape");
  }
}

static at::Tensor forward(const at::Tensor& gate, const at::Tensor& value) {
  check_matrices({gate, value});
  return swiglu_cuda_forward(gate, value);
}

static std::vector<at::Tensor> backward(const at::Tensor& grad, const at::Tensor& gate, const at::Tensor& value) {
  check_matrices({grad, gate, value});
  return swiglu_cuda_backward(grad, gate, value);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("forward", &forward, "silu(gate) * value");
  module.def("backward", &backward, "The gradients of gate and value");
}
