// SwiGLU's kernels: a block for each row, whose threads stride over its columns.
#include <ATen/Dispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/ops/empty_like.h>
#include <c10/cuda/CUDAGuard.h>

namespace {

constexpr int THREADS = 128;

template <typename scalar_t>
using Matrix = at::PackedTensorAccessor32<scalar_t, 2, at::RestrictPtrTraits>;

template <typename scalar_t>
Matrix<scalar_t> matrix(const at::Tensor& tensor) {
  return tensor.packed_accessor32<scalar_t, 2, at::RestrictPtrTraits>();
}

template <typename scalar_t>
__device__ scalar_t sigmoid(scalar_t x) {
  return 1 / (1 + exp(-x));
}

template <typename scalar_t>
__global__ void swiglu_forward(const Matrix<scalar_t> gate, const Matrix<scalar_t> value, Matrix<scalar_t> output) {
  const int row = blockIdx.x;
  for (int column = threadIdx.x; column < gate.size(1); column += blockDim.x) {
    const scalar_t x = gate[row][column];
    output[row][column] = x * sigmoid(x) * value[row][column];
  }
}

template <typename scalar_t>
__global__ void swiglu_backward(const Matrix<scalar_t> grad, const Matrix<scalar_t> gate, const Matrix<scalar_t> value,
                                Matrix<scalar_t> d_gate, Matrix<scalar_t> d_value) {
  const int row = blockIdx.x;
  for (int column = threadIdx.x; column < gate.size(1); column += blockDim.x) {
    const scalar_t x = gate[row][column], s = sigmoid(x), incoming = grad[row][column];
    d_gate[row][column] = incoming * value[row][column] * s * (1 + x * (1 - s));
    d_value[row][column] = incoming * x * s;
  }
}

}  // namespace

at::Tensor swiglu_cuda_forward(const at::Tensor& gate, const at::Tensor& value) {
  const c10::cuda::CUDAGuard guard(gate.device());
  const at::Tensor output = at::empty_like(gate);
  if (gate.numel() == 0) return output;
  AT_DISPATCH_FLOATING_TYPES(gate.scalar_type(), "swiglu_forward", [&] {
    swiglu_forward<scalar_t><<<gate.size(0), THREADS, 0, at::cuda::getCurrentCUDAStream()>>>(
        matrix<scalar_t>(gate), matrix<scalar_t>(value), matrix<scalar_t>(output));
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  return output;
}

std::vector<at::Tensor> swiglu_cuda_backward(const at::Tensor& grad, const at::Tensor& gate, const at::Tensor& value) {
  const c10::cuda::CUDAGuard guard(gate.device());
  const at::Tensor d_gate = at::empty_like(gate), d_value = at::empty_like(value);
  if (gate.numel() == 0) return {d_gate, d_value};
  AT_DISPATCH_FLOATING_TYPES(gate.scalar_type(), "swiglu_backward", [&] {
    swiglu_backward<scalar_t><<<gate.size(0), THREADS, 0, at::cuda::getCurrentCUDAStream()>>>(
        matrix<scalar_t>(grad), matrix<scalar_t>(gate), matrix<scalar_t>(value), matrix<scalar_t>(d_gate), matrix<scalar_t>(d_value));
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  });
  return {d_gate, d_value};
}
