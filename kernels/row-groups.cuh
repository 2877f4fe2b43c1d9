// How the blocks that share some rows meet, once a step. A group is one row of the grid. Whatever a
// block wrote before `arrive`, every other can read after `wait`. Making a group counts as arriving.

// In a cooperative launch, by a count in global memory. The launch clears only one count, so the first
// meeting is of the whole grid, once each group has cleared its own.
struct CountedGroup {
  unsigned *own_count, *count;
  unsigned expected, arrivals = 0;

  __device__ CountedGroup(unsigned* own_count, const LltmScratch& scratch) : own_count(own_count) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *own_count = 0;
    arrive_at(scratch.arrivals, gridDim.x * gridDim.y);
  }

  // The last warp has the fewest elements to ask for meanwhile.
  __device__ static bool signals() { return threadIdx.x == blockDim.x - 1; }

  __device__ void arrive_at(unsigned* place, unsigned total) {
    count = place;
    expected = total;
    __syncthreads();
    if (signals()) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(count)) : "memory");
  }

  __device__ void arrive() { arrive_at(own_count, arrivals += gridDim.x); }

  __device__ void wait() const {
    if (signals()) {
      unsigned now;
      do {
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(__cvta_generic_to_global(count)) : "memory");
      } while (int(now - expected) < 0);
    }
    __syncthreads();
  }

  __device__ void leave() const {}
};

// As a cluster, whose barrier saves two trips to L2.
struct ClusterGroup {
  __device__ ClusterGroup(unsigned*, const LltmScratch&) { arrive(); }
  __device__ void arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
  __device__ void wait() const { asm volatile("barrier.cluster.wait;" ::: "memory"); }
  __device__ void leave() const { wait(); }
};
