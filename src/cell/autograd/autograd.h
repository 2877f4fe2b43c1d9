// The C interface to the cell's autograd node and PyTorch operator. bridge.h has its rules.
#pragma once

struct LltmTensor;

// A fused operation, implemented in Rust. A callback fails after calling lltm_set_error.
struct LltmOperation {
  void* state;
  bool saves_new_h;
  // inputs: input, weights, bias, old_h, old_cell. outputs: new_h, new_cell, saved.
  bool (*forward)(void* state, const LltmTensor* const* inputs, LltmTensor** outputs);
  // kept: input, weights, old_h, saved, new_h, grad_h, grad_cell. Five gradients are wanted or not.
  bool (*backward)(void* state, const LltmTensor* const* kept, const bool* wanted, LltmTensor** gradients);
  void (*release)(void* state);
};

// The two passes behind torch.ops.lltm, implemented in Rust. They fail as an operation's callbacks do.
struct LltmPasses {
  // As in LltmOperation, with batch_sizes as a sixth input. Without `save`, the third output is absent.
  bool (*forward)(const LltmTensor* const* inputs, bool save, LltmTensor** outputs);
  // kept: input, weights, bias, old_h, saved, new_h, grad_h, grad_cell, batch_sizes.
  bool (*backward)(const LltmTensor* const* kept, const bool* wanted, LltmTensor** gradients);
};

extern "C" {

// Runs the operation as one autograd node, giving new_h and new_cell. Releases it in every case.
// Gradients must be enabled, and an input must require one.
bool lltm_apply(LltmOperation operation, const LltmTensor* const* inputs, LltmTensor** outputs);

// Adds torch.ops.lltm to libtorch's dispatcher, or warns that it cannot. To be called once.
void lltm_register_op(LltmPasses passes);
}
