// Recycles the memory of the cell's larger CPU tensors. glibc gives freed blocks back to the system,
// and faulting them in again can take longer than the pass that fills them. Contents are never reused.
#include "pool.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <algorithm>
#include <mutex>
#include <vector>

namespace lltm {
namespace {

constexpr size_t MOST_BLOCKS = 16, MOST_BYTES = 128 << 20;
// Holds a block's size, and keeps libtorch's alignment.
constexpr size_t HEADER_BYTES = 64;

void* header_of(void* data) { return static_cast<char*>(data) - HEADER_BYTES; }
size_t& size_of(void* data) { return *static_cast<size_t*>(header_of(data)); }

// A product touches many rows at once, and with small pages each misses the TLB. Only whole huge pages within the
// block are asked for, so it takes no more memory.
void ask_for_huge_pages(void* data, size_t bytes) {
  constexpr uintptr_t HUGE_PAGE = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE, end = (start + bytes) / HUGE_PAGE * HUGE_PAGE;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

class Pool final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = take(bytes);
    if (!data) {
      data = static_cast<char*>(c10::alloc_cpu(HEADER_BYTES + bytes)) + HEADER_BYTES;
      size_of(data) = bytes;
      ask_for_huge_pages(data, bytes);
    }
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, raw_deleter(), c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) { static_cast<Pool*>(pool())->keep(data); };
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { default_copy_data(target, source, bytes); }

 private:
  // The most recently freed, which is the likeliest to be in cache.
  void* take(size_t bytes) {
    const std::lock_guard lock(mutex);
    const auto found = std::find_if(blocks.rbegin(), blocks.rend(), [=](void* data) { return size_of(data) == bytes; });
    if (found == blocks.rend()) return nullptr;
    void* data = *found;
    blocks.erase(std::next(found).base());
    kept_bytes -= bytes;
    return data;
  }

  void keep(void* data) {
    c10::profiledCPUMemoryReporter().Delete(data);
    if (size_of(data) > MOST_BYTES) return c10::free_cpu(header_of(data));
    const std::lock_guard lock(mutex);
    blocks.push_back(data);
    kept_bytes += size_of(data);
    while (blocks.size() > MOST_BLOCKS || kept_bytes > MOST_BYTES) {
      kept_bytes -= size_of(blocks.front());
      c10::free_cpu(header_of(blocks.front()));
      blocks.erase(blocks.begin());
    }
  }

  std::mutex mutex;
  std::vector<void*> blocks;
  size_t kept_bytes = 0;
};

}  // namespace

c10::Allocator* pool() {
  // Never destroyed, since tensors may outlive static objects.
  static Pool* const instance = new Pool;
  return instance;
}

}  // namespace lltm
