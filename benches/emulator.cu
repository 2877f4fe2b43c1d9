// Prints the seconds that one 512³ product takes: `tiled` through shared memory, or `tensor-cores` by wmma.
#include <cuda_fp16.h>
#include <mma.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <vector>

constexpr int N = 512, TILE = 16;

__global__ void tiled(const float* a, const float* b, float* c) {
  __shared__ float left[TILE][TILE], right[TILE][TILE];
  const int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * TILE + y, column = blockIdx.x * TILE + x;
  float sum = 0;
  for (int first = 0; first < N; first += TILE) {
    left[y][x] = a[row * N + first + x];
    right[y][x] = b[(first + y) * N + column];
    __syncthreads();
    for (int k = 0; k < TILE; ++k) sum += left[y][k] * right[k][x];
    __syncthreads();
  }
  c[row * N + column] = sum;
}

__global__ void tensor_cores(const half* a, const half* b, float* c) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, TILE, TILE, TILE, half, row_major> left;
  fragment<matrix_b, TILE, TILE, TILE, half, row_major> right;
  fragment<accumulator, TILE, TILE, TILE, float> sum;
  fill_fragment(sum, 0);
  for (int first = 0; first < N; first += TILE) {
    load_matrix_sync(left, a + blockIdx.y * TILE * N + first, N);
    load_matrix_sync(right, b + first * N + blockIdx.x * TILE, N);
    mma_sync(sum, left, right, sum);
  }
  store_matrix_sync(c + blockIdx.y * TILE * N + blockIdx.x * TILE, sum, N, mem_row_major);
}

// Small whole numbers, whose products are exact.
float element(int row, int column) { return (row * 7 + column * 3) % 11 - 5; }

template <typename T>
int run(void (*kernel)(const T*, const T*, float*), dim3 block) {
  std::vector<T> factor(N * N);
  for (int index = 0; index < N * N; ++index) factor[index] = element(index / N, index % N);
  T *a, *b;
  float* c;
  for (T** operand : {&a, &b}) {
    cudaMalloc(operand, N * N * sizeof(T));
    cudaMemcpy(*operand, factor.data(), N * N * sizeof(T), cudaMemcpyHostToDevice);
  }
  cudaMalloc(&c, N * N * sizeof(float));
  const auto began = std::chrono::steady_clock::now();
  kernel<<<dim3(N / TILE, N / TILE), block>>>(a, b, c);
  if (cudaDeviceSynchronize() != cudaSuccess) return 1;
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;

  std::vector<float> found(N * N);
  cudaMemcpy(found.data(), c, N * N * sizeof(float), cudaMemcpyDeviceToHost);
  for (int index = 0; index < N * N; ++index) {
    float expected = 0;
    for (int k = 0; k < N; ++k) expected += element(index / N, k) * element(k, index % N);
    if (found[index] != expected) return fprintf(stderr, "element %d is wrong\n", index), 1;
  }
  printf("%f\n", seconds.count());
  return cudaFree(a) || cudaFree(b) || cudaFree(c);
}

int main(int, char** words) { return strcmp(words[1], "tiled") ? run(tensor_cores, 32) : run(tiled, dim3(TILE, TILE)); }
