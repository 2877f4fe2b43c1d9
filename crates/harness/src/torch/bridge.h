// The C interface to the parts of libtorch that tch lacks. A `LltmTensor*` is an `at::Tensor*`, as in tch.
//
// No exception crosses it: a call that can fail returns false or null, and lltm_last_error says why.
// A tensor that a call hands over belongs to the receiver. Null stands for an absent tensor.
#pragma once

struct LltmTensor;

struct LltmView {
  void* data;
  long long sizes[3], strides[3];  // Of the first three dimensions.
  int rank;
  int scalar_type;  // A c10::ScalarType.
  int device;       // A CUDA index, -1 for the CPU, or -2 for anything else.
  bool defined, plain, contiguous, requires_grad;  // `plain`: dense, and holding its own values.
};

extern "C" {

const char* lltm_last_error();
void lltm_set_error(const char* message, unsigned long length);

// torch.autograd.grad, with unused inputs allowed.
bool lltm_grad(const LltmTensor* const* outputs, const LltmTensor* const* incoming, int output_count,
               const LltmTensor* const* inputs, int input_count, bool keep_graph, LltmTensor** gradients);

// `tensor.grad = None`.
void lltm_clear_grad(const LltmTensor* tensor);

bool lltm_grad_is_enabled();
bool lltm_view(const LltmTensor* tensor, LltmView* view);
LltmTensor* lltm_empty(const long* sizes, int rank, int scalar_type, int device);
bool lltm_current_stream(int device, void** stream);

// A stream of libtorch's pool, and making one current on this thread. `stream` names it, and gets the name of the last.
bool lltm_pooled_stream(int device, long long* stream);
bool lltm_exchange_stream(int device, long long* stream);

const char* lltm_libtorch_version();

// The names of the arguments of a TorchScript file's `forward`, each followed by a space. The string is this thread's
// own, and lives until its next call.
const char* lltm_forward_arguments(const char* path);

// For the whole process: whether cuBLAS or cuDNN may round f32 operands to TF32, and choosing that.
// Either choice also keeps cuBLAS's sums of 16-bit products in f32.
bool lltm_allows_tf32();
bool lltm_set_tf32(bool allowed);

// libtorch's thread count here: 1 inside a parallel region.
int lltm_threads();

// Sets that count for this thread, and returns the last. Unlike at::set_num_threads, it rebuilds nothing.
int lltm_exchange_threads(int threads);

// Calls `work` for each part, on libtorch's own threads.
void lltm_parallel(int parts, void (*work)(const void* state, int part), const void* state);
}
