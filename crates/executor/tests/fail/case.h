#define KERNEL extern "C" __global__ void
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

struct Mbarrier {
  unsigned long long state;

  __device__ void init(unsigned arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive(unsigned expected_bytes = 0) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(expected_bytes) : "memory");
  }

  __device__ void copy(void* to, const void* from, unsigned bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(this)) : "memory");
  }
};

// These are macros, so that a report names the case's line.
#define WAIT_FOR(barrier, parity) \
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }" \
               ::"r"(shared_address(&barrier)), "r"(parity) : "memory")
#define PTX(text) asm volatile(text ::: "memory")

// 64 by 16 halves times 16 by 8, where every 8 by 8 tile is the same 128 bytes.
#define MULTIPLY(sums, tile) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;" \
               : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w) : "l"((shared_address(tile) & 0x3ffffull) >> 4) : "memory")
#define WAIT_FOR_PRODUCTS(sums) \
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" \
               : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)::"memory")
