// Tensor cores: D[16, 8] += A[16, 16] * B[16, 8] for a warp, with 16-bit operands and float sums.
//
// Lane l is in group g = l / 4, at place p = l % 4. It holds pairs of k: A[g], A[g + 8] and B[:, g] at
// k = 2p, and the same at k = 2p + 8. Its sums are D[g][2p], D[g][2p + 1], D[g + 8][2p] and D[g + 8][2p + 1].

struct FragmentA {
  unsigned top_left, bottom_left, top_right, bottom_right;
};
struct FragmentB {
  unsigned top, bottom;
};

__device__ __forceinline__ int lane_group() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int lane_place() { return threadIdx.x % 4; }

#if __CUDA_ARCH__ >= 800

#define MMA_16(type)                                                                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                   \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                 \
               : "r"(a.top_left), "r"(a.bottom_left), "r"(a.top_right), "r"(a.bottom_right), "r"(b.top), "r"(b.bottom))

__device__ __forceinline__ void mma(lltm_f16, float (&d)[4], FragmentA a, FragmentB b) { MMA_16("f16"); }
__device__ __forceinline__ void mma(lltm_bf16, float (&d)[4], FragmentA a, FragmentB b) { MMA_16("bf16"); }

#else

// sm_75 has the instruction for 8 values of k, in f16 only.
__device__ __forceinline__ void half_mma(lltm_f16, float (&d)[4], unsigned top, unsigned bottom, unsigned b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(top), "r"(bottom), "r"(b));
}

__device__ __forceinline__ void half_mma(lltm_bf16, float (&d)[4], unsigned top, unsigned bottom, unsigned b) {
#pragma unroll 1
  for (int place = 0; place < 4; ++place) {
    const unsigned rows[2] = {__shfl_sync(0xffffffff, top, place, 4), __shfl_sync(0xffffffff, bottom, place, 4)};
    const unsigned columns[2] = {__shfl_sync(0xffffffff, b, 8 * lane_place() + place),
                                 __shfl_sync(0xffffffff, b, 8 * lane_place() + 4 + place)};
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      d[n] += __uint_as_float(rows[n / 2] << 16) * __uint_as_float(columns[n % 2] << 16);
      d[n] += __uint_as_float(rows[n / 2] & 0xffff0000) * __uint_as_float(columns[n % 2] & 0xffff0000);
    }
  }
}

template <typename T>
__device__ __forceinline__ void mma(T type, float (&d)[4], FragmentA a, FragmentB b) {
  half_mma(type, d, a.top_left, a.bottom_left, b.top);
  half_mma(type, d, a.top_right, a.bottom_right, b.bottom);
}

#endif

// 32 values of k, of which each lane has 8 in a row. A sum does not depend on the order of k, so long
// as both operands have the same one, and so whole packs need no shuffle and no ldmatrix.
template <typename T>
__device__ __forceinline__ void mma_packs(float (&d)[4], const Pack<T>& top, const Pack<T>& bottom, const Pack<T>& b) {
  mma(T(), d, {top.word[0], bottom.word[0], top.word[1], bottom.word[1]}, {b.word[0], b.word[1]});
  mma(T(), d, {top.word[2], bottom.word[2], top.word[3], bottom.word[3]}, {b.word[2], b.word[3]});
}
