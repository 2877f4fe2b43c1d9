// Persistent: a whole sequence in one launch for each pass. Over the others it gains a launch and a
// read of the recurrent weights for every step, since they stay on chip. Every sum has a fixed order.
// Single steps, and sequences whose weights do not fit, take the gates-only kernels.
#include "lltm.h"

LLTM_CONTRACT(3);

#include "gates.cuh"
#include "gates-only.cuh"
#include "pack.cuh"
#include "mma.cuh"
#include "recurrent.cuh"
#include "in-block.cuh"
#include "warp-tiles.cuh"
#include "block-share.cuh"
#include "row-groups.cuh"
#include "across-blocks.cuh"

// The two widths of in-block.cuh, whose blocks have two threads for each column.
LLTM_CONSTANT(NARROW, 64);
LLTM_CONSTANT(WIDE, 128);

template <typename T>
__device__ void forward_block_64(const LltmSequenceForward<T>& a) { forward_in_block<ScalarWeights, NARROW>(a); }
template <typename T>
__device__ void forward_block_128(const LltmSequenceForward<T>& a) { forward_in_block<ScalarWeights, WIDE>(a); }
template <typename T>
__device__ void forward_block_mma(const LltmSequenceForward<T>& a) { forward_in_block<FragmentWeights, WIDE>(a); }
template <typename T>
__device__ void forward_across_blocks(const LltmSequenceForward<T>& a) { forward_across<CountedGroup>(a); }
template <typename T>
__device__ void backward_block_64(const LltmSequenceBackward<T>& a) { backward_in_block<ScalarWeights, NARROW>(a); }
template <typename T>
__device__ void backward_block_128(const LltmSequenceBackward<T>& a) { backward_in_block<ScalarWeights, WIDE>(a); }
template <typename T>
__device__ void backward_block_mma(const LltmSequenceBackward<T>& a) { backward_in_block<FragmentWeights, WIDE>(a); }
template <typename T>
__device__ void backward_across_blocks(const LltmSequenceBackward<T>& a) { backward_across<CountedGroup>(a); }

template <typename T>
__device__ void forward_cluster(const LltmSequenceForward<T>& a) {
#if __CUDA_ARCH__ >= 900
  forward_across<ClusterGroup>(a);
#endif
}
template <typename T>
__device__ void backward_cluster(const LltmSequenceBackward<T>& a) {
#if __CUDA_ARCH__ >= 900
  backward_across<ClusterGroup>(a);
#endif
}

// The memory of across-blocks.cuh, as forward has it. Backward's is no larger, but for its operands.
LLTM_SIZE(strip, element_bytes == 2 ? FRAGMENT_STRIP : SCALAR_STRIP);
LLTM_SIZE(chunk, 16 / element_bytes * (element_bytes == 2 ? FRAGMENT_CHUNK_PACKS : SCALAR_CHUNK_PACKS));
LLTM_SIZE(padded_state, ceil_div(state, chunk) * chunk);
LLTM_SIZE(sum_bytes, max(element_bytes, 4));
LLTM_SIZE(strip_bytes, 3 * strip * padded_state * element_bytes + 16 * STRIP_PADDING_PACKS);
LLTM_SIZE(partial_bytes, 3 * TILE_ROWS * (element_bytes == 2 ? FRAGMENT_STRIP : SCALAR_STRIPS * SCALAR_STRIP) * sum_bytes);
LLTM_SIZE(row_tiles, ceil_div(batch, TILE_ROWS));
LLTM_SIZE(record_bytes, LINE_BYTES + TILE_ROWS * padded_state * (2 * 3 * element_bytes + sum_bytes));
LLTM_SIZE(workspace_bytes, LINE_BYTES + row_tiles * record_bytes);

// A block reads the whole operand of each of its rows, so there are as many groups as have room for the weights.
LLTM_SIZE(strips, ceil_div(state, strip));
LLTM_SIZE(fewest_blocks, ceil_div(strips, max((shared_limit - GRID_WARPS * partial_bytes) / strip_bytes, 1)));
LLTM_SIZE(groups, ceil_div(row_tiles, ceil_div(row_tiles, max(multiprocessors / fewest_blocks, 1))));
LLTM_SIZE(block_strips, ceil_div(strips, multiprocessors / groups));
// Where the weights leave less room, fewer warps work.
LLTM_SIZE(shared_bytes, min(block_strips * strip_bytes + GRID_WARPS * partial_bytes, shared_limit));
// Thousands of multiply-adds in a step, for each multiprocessor, at which cuBLAS by steps is estimated to draw level.
// They are those of a T4, an A100, an H100 and an RTX 3090.
LLTM_SIZE(crossover, architecture < 80                          ? (element_bytes == 2 ? 750 : 250)
                     : architecture == 80                       ? (element_bytes == 2 ? 1200 : 480)
                     : architecture >= 90 && architecture < 110 ? (element_bytes == 2 ? 1900 : 2400)
                                                                : (element_bytes == 2 ? 570 : 200));
LLTM_SIZE(runs_across, block_strips * strip_bytes + 2 * partial_bytes <= shared_limit &&
                           3 * batch * state <= 1000 * crossover * multiprocessors / state);

// The most blocks that every card with clusters allows in one. A fifth of the card is left over, since a cluster
// lies within one part of it. With more strips in a block, more blocks and a count are faster.
LLTM_CONSTANT(CLUSTER_BLOCKS, 8);
LLTM_SIZE(cluster_strips, ceil_div(strips, CLUSTER_BLOCKS));
LLTM_SIZE(cluster_blocks, ceil_div(strips, cluster_strips));
LLTM_SIZE(runs_in_clusters, architecture >= 90 && cluster_strips <= 2 && 5 * row_tiles * cluster_blocks <= 4 * multiprocessors);

LLTM_SEQUENCE_FORWARD(forward_block_64, types(f32, f64), block(2 * NARROW), grid(min(batch, 4 * multiprocessors)),
                      when(state <= NARROW));
LLTM_SEQUENCE_FORWARD(forward_block_128, types(f32), block(2 * WIDE), grid(min(batch, multiprocessors)), when(state <= WIDE));
LLTM_SEQUENCE_FORWARD(forward_block_mma, types(f16, bf16), block(2 * WIDE),
                      grid(min(ceil_div(batch, FRAGMENT_ROWS), multiprocessors)), when(state <= WIDE));
LLTM_SEQUENCE_FORWARD(forward_cluster, types(f16, bf16), block(32 * GRID_WARPS), grid(cluster_blocks, row_tiles),
                      shared(cluster_strips * strip_bytes + GRID_WARPS * partial_bytes), workspace(workspace_bytes),
                      when(runs_in_clusters), cluster(cluster_blocks));
LLTM_SEQUENCE_FORWARD(forward_across_blocks, types(f32, f64, f16, bf16), block(32 * GRID_WARPS),
                      grid(ceil_div(strips, block_strips), groups), shared(shared_bytes), workspace(workspace_bytes),
                      when(runs_across), cooperative);

LLTM_SEQUENCE_BACKWARD(backward_block_64, types(f32, f64), block(2 * NARROW), grid(min(batch, 4 * multiprocessors)),
                       when(state <= NARROW));
LLTM_SEQUENCE_BACKWARD(backward_block_128, types(f32), block(2 * WIDE), grid(min(batch, multiprocessors)), when(state <= WIDE));
LLTM_SEQUENCE_BACKWARD(backward_block_mma, types(f16, bf16), block(2 * WIDE),
                       grid(min(ceil_div(batch, FRAGMENT_ROWS), multiprocessors)), when(state <= WIDE));
LLTM_SEQUENCE_BACKWARD(backward_cluster, types(f16, bf16), block(32 * GRID_WARPS), grid(cluster_blocks, row_tiles),
                       shared(cluster_strips * strip_bytes + GRID_WARPS * partial_bytes), workspace(workspace_bytes),
                       when(runs_in_clusters), cluster(cluster_blocks));
LLTM_SEQUENCE_BACKWARD(backward_across_blocks, types(f32, f64, f16, bf16), block(32 * GRID_WARPS),
                       grid(ceil_div(strips, block_strips), groups), shared(shared_bytes), workspace(workspace_bytes),
                       when(runs_across), cooperative);
