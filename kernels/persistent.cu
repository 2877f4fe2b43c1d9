// Persistent: a whole sequence in one launch for each pass. Over the others it gains a launch and a
// read of the recurrent weights for every step, since they stay on chip. Every sum has a fixed order.
// Single steps, and sequences whose weights do not fit, take the gates-only kernels.
#include "lltm.h"

LLTM_CONTRACT(2);

#include "gates.cuh"
#include "gates-only.cuh"
#include "pack.cuh"
#include "mma.cuh"
#include "recurrent.cuh"
#include "in-block.cuh"
#include "across-blocks.cuh"

template <typename T>
__device__ void forward_block_64(const LltmSequenceForward<T>& a) { forward_in_block<ScalarWeights<T, 64>>(a); }
template <typename T>
__device__ void forward_block_128(const LltmSequenceForward<T>& a) { forward_in_block<ScalarWeights<T, 128>>(a); }
template <typename T>
__device__ void forward_block_mma(const LltmSequenceForward<T>& a) { forward_in_block<FragmentWeights<T>>(a); }
template <typename T>
__device__ void backward_block_64(const LltmSequenceBackward<T>& a) { backward_in_block<ScalarWeights<T, 64>>(a); }
template <typename T>
__device__ void backward_block_128(const LltmSequenceBackward<T>& a) { backward_in_block<ScalarWeights<T, 128>>(a); }
template <typename T>
__device__ void backward_block_mma(const LltmSequenceBackward<T>& a) { backward_in_block<FragmentWeights<T>>(a); }

// The grid of across-blocks.cuh.
LLTM_SIZE(tile_columns, element_bytes == 2 ? 16 : 4);
LLTM_SIZE(tile_bytes, 3 * tile_columns * (ceil_div(state * element_bytes, 128) * 128 + (element_bytes == 2 ? 64 : 16)));
LLTM_SIZE(tiles, ceil_div(state, tile_columns));
LLTM_SIZE(fewest_blocks, ceil_div(tiles, max(shared_limit / tile_bytes, 1)));
LLTM_SIZE(row_groups, max(1, min(multiprocessors / fewest_blocks, ceil_div(batch, 8))));
LLTM_SIZE(tiles_per_block, ceil_div(tiles, multiprocessors / row_groups));
// With more multiply-adds in a step, cuBLAS's better products should outweigh its launches. This is an estimate.
LLTM_SIZE(is_bound_by_latency, 3 * batch * state <= (1 << 28) / state);

LLTM_SEQUENCE_FORWARD(forward_block_64, types(f32, f64), block(128), grid(min(batch, 4 * multiprocessors)), when(state <= 64));
LLTM_SEQUENCE_FORWARD(forward_block_128, types(f32), block(256), grid(min(batch, multiprocessors)), when(state <= 128));
LLTM_SEQUENCE_FORWARD(forward_block_mma, types(f16, bf16), block(256), grid(min(ceil_div(batch, 2), multiprocessors)),
                      when(state <= 128));
LLTM_SEQUENCE_FORWARD(forward_across_blocks, types(f32, f64, f16, bf16), block(256),
                      grid(ceil_div(tiles, tiles_per_block), row_groups), shared(tiles_per_block * tile_bytes),
                      workspace(batch * state * max(element_bytes, 4)), when(is_bound_by_latency), cooperative);

LLTM_SEQUENCE_BACKWARD(backward_block_64, types(f32, f64), block(128), grid(min(batch, 4 * multiprocessors)), when(state <= 64));
LLTM_SEQUENCE_BACKWARD(backward_block_128, types(f32), block(256), grid(min(batch, multiprocessors)), when(state <= 128));
LLTM_SEQUENCE_BACKWARD(backward_block_mma, types(f16, bf16), block(256), grid(min(ceil_div(batch, 2), multiprocessors)),
                       when(state <= 128));
LLTM_SEQUENCE_BACKWARD(backward_across_blocks, types(f32, f64, f16, bf16), block(256),
                       grid(ceil_div(tiles, tiles_per_block), row_groups), shared(tiles_per_block * tile_bytes),
                       workspace(batch * state * max(element_bytes, 4)), when(is_bound_by_latency), cooperative);
