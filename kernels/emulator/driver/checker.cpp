// Checked mode. A module is compiled with GCC's sanitizer instrumentation but linked without its
// runtime, and the hooks here judge each access by CUDA's rules before it happens.
#include <algorithm>
#include <cstdlib>

#include "fiber.h"
#include "launch.h"

namespace emulator {
namespace {

enum class Kind : uint8_t { read, write, atomic };
constexpr const char* KIND_NAMES[] = {"read", "write", "atomic update"};

struct Access {
  uint32_t block, time, code_offset;
  uint16_t thread;
  uint8_t bytes;  // A mask within the word; 0 for no access.
  Kind kind;
};

// The history of four bytes. Two reads are kept, so that a thread's own read cannot hide another's.
struct Word {
  Access write, reads[2];
  uint32_t shared_owner;
  uint8_t shared_written;
};

struct Region {
  std::string name;
  uintptr_t start;
  size_t bytes;
  bool shared;
  Word* words;  // Null when it is read-only.
  bool uncounted_static_shared;

  bool holds(uintptr_t address, size_t length) const { return address - start < bytes && length <= bytes - (address - start); }
};

std::vector<Region> regions;
size_t static_shared_bytes;

bool add_region(std::string name, uintptr_t start, size_t bytes, bool writable, bool shared = false, bool is_static = false) {
  auto* words = writable ? static_cast<Word*>(calloc(bytes / 4 + 2, sizeof(Word))) : nullptr;
  regions.push_back({std::move(name), start, bytes, shared, words, is_static});
  return words || !writable;
}

[[noreturn]] void fail_out_of_bounds(uintptr_t address, size_t bytes, Kind kind, uintptr_t where) {
  const auto distance = [&](const Region& region) {
    return address < region.start ? region.start - address : address + bytes - (region.start + region.bytes);
  };
  const Region& nearest = *std::min_element(regions.begin(), regions.end(), [&](auto& a, auto& b) { return distance(a) < distance(b); });
  const char* what = KIND_NAMES[int(kind)];
  if (distance(nearest) > 1 << 20) {
    fail(where, "out-of-bounds %s of %zu bytes at %s0x%lx", what, bytes, address < 1 << 20 ? "a null pointer plus " : "", address);
  }
  fail(where, "out-of-bounds %s of %zu bytes, reaching %zu bytes %s %s (%zu bytes)", what, bytes, distance(nearest),
       address < nearest.start ? "before the start of" : "past the end of", nearest.name.c_str(), nearest.bytes);
}

Region& region_of(uintptr_t address, size_t bytes, Kind kind, uintptr_t where) {
  // One line of code mostly stays with one tensor.
  static uint16_t guesses[512];
  uint16_t& guess = guesses[where % 512];
  if (guess < regions.size() && regions[guess].holds(address, bytes)) return regions[guess];
  for (guess = 0; guess < regions.size(); ++guess) {
    if (regions[guess].holds(address, bytes)) return regions[guess];
  }
  fail_out_of_bounds(address, bytes, kind, where);
}

bool is_ordered_before_now(const Access& earlier) {
  if (!earlier.bytes) return true;
  if (earlier.block != uint32_t(running.block)) return false;
  return earlier.thread == running.thread || earlier.time < running.last_barrier ||
         (earlier.thread / 32u == running.thread / 32 && earlier.time < running.last_meeting[earlier.thread % 32]);
}

void check_word(const Region& region, uintptr_t address, uint8_t bytes, Kind kind, uintptr_t where) {
  const uintptr_t base = running.launch->function->module->base;
  const Access access = {uint32_t(running.block), running.now, uint32_t(where - base), uint16_t(running.thread), bytes, kind};
  Word& word = region.words[address / 4 - region.start / 4];
  if (region.shared) {
    if (word.shared_owner != access.block) word = {{}, {}, access.block};
    if (kind != Kind::write && (bytes & ~word.shared_written)) {
      fail(where, "read of uninitialised shared memory: byte %zu of %s", address - region.start, region.name.c_str());
    }
    word.shared_written |= bytes;
  }
  const auto require_order = [&](const Access& earlier) {
    if (!(earlier.bytes & bytes) || (kind == Kind::atomic && earlier.kind == kind) || is_ordered_before_now(earlier)) return;
    fail(where, "race in %s memory on byte %zu of %s: no barrier separates this %s from the %s by %s", region.shared ? "shared" : "global",
         address - region.start, region.name.c_str(), KIND_NAMES[int(kind)], KIND_NAMES[int(earlier.kind)],
         describe_place(earlier.block, earlier.thread, base + earlier.code_offset));
  };
  require_order(word.write);
  if (kind == Kind::read) {
    word.reads[is_ordered_before_now(word.reads[0]) ? 0 : 1] = access;
    return;
  }
  for (const Access& read : word.reads) require_order(read);
  // An unordered atomic stays on record: this thread's next plain access would race with it.
  if (kind == Kind::write || is_ordered_before_now(word.write)) word.write = access;
}

void count_static_shared(Region& region, uintptr_t where) {
  region.uncounted_static_shared = false;
  static_shared_bytes += region.bytes;
  const Launch& launch = *running.launch;
  const size_t limit = std::min(DEFAULT_SHARED_BYTES, MOST_SHARED_BYTES - launch.dynamic_shared_bytes);
  if (static_shared_bytes > limit) fail(where, "too much static shared memory: %zu bytes, and the limit is %zu", static_shared_bytes, limit);
}

inline void check(const void* pointer, size_t bytes, Kind kind, uintptr_t where) {
  uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  running.last_call = where;
  // No regions means no launch: a module's initialisers are instrumented too.
  if (address - running.stack < STACK_BYTES || regions.empty()) return;
  Region& region = region_of(address, bytes, kind, where);
  if (!region.words) {
    if (kind != Kind::read) fail(where, "write to an input: byte %zu of %s", address - region.start, region.name.c_str());
    return;
  }
  if (region.uncounted_static_shared) count_static_shared(region, where);
  for (const uintptr_t end = address + bytes; address < end; address = (address | 3) + 1) {
    check_word(region, address, ((1 << std::min<size_t>(end - address, 4)) - 1) << address % 4 & 15, kind, where);
  }
}

}  // namespace

extern "C" LltmIndex threadIdx, blockIdx, blockDim, gridDim;

bool begin_checks(const Launch& launch) {
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const Module& module = *launch.function->module;
  static_shared_bytes = 0;
  bool fits = true;
  for (const LltmExtent& extent : launch.extents) {
    fits &= add_region("`" + std::string(extent.name) + "`", address(extent.start), extent.bytes, extent.writable);
  }
  for (const Span& array : module.shared_arrays) {
    fits &= add_region(array.name, address(module.find_anchor()) + array.offset, array.bytes, true, true, true);
  }
  fits &= add_region("dynamic shared memory", address(lltm_emulator_dynamic_shared()), launch.dynamic_shared_bytes, true, true);
  for (const Span& segment : module.segments) fits &= add_region(segment.name, module.base + segment.offset, segment.bytes, segment.writable);
  add_region("the kernel's arguments", address(launch.parameters.data()), launch.parameters.size(), false);
  for (const LltmIndex* index : {&threadIdx, &blockIdx, &blockDim, &gridDim}) add_region("a built-in index", address(index), sizeof *index, false);
  return fits;
}

void end_checks() {
  for (const Region& region : regions) free(region.words);
  regions.clear();
}

EXPORT void lltm_emulator_atomic(const void* address, unsigned long bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) fail(CALLER, "misaligned atomic update of %lu bytes", bytes);
  check(address, bytes, Kind::atomic, CALLER);
}

#define HOOKS(bytes)                                                                                            \
  EXPORT void __tsan_read##bytes(const void* address) { check(address, bytes, Kind::read, CALLER); }            \
  EXPORT void __tsan_write##bytes(const void* address) { check(address, bytes, Kind::write, CALLER); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

EXPORT void __tsan_read_range(const void* address, size_t bytes) { check(address, bytes, Kind::read, CALLER); }
EXPORT void __tsan_write_range(const void* address, size_t bytes) { check(address, bytes, Kind::write, CALLER); }
EXPORT void __tsan_init() {}

// The head of the record that GCC passes to a sanitizer's handler.
struct SanitizerSite {
  const char* file;
  uint32_t line, column;
  const struct {
    uint16_t kind, info;
    char name[1];
  }* type;
  uint8_t log_alignment;
};

EXPORT void __ubsan_handle_type_mismatch_v1(const SanitizerSite* site, uintptr_t address) {
  const unsigned alignment = 1u << site->log_alignment;
  fail(CALLER, "misaligned access: %s needs a multiple of %u bytes, and the address is %lu past one", site->type->name, alignment, address % alignment);
}

EXPORT void __ubsan_handle_out_of_bounds(const SanitizerSite* site, uintptr_t index) {
  fail(CALLER, "out-of-bounds index %d into an array of type %s", int(index), site->type->name);
}

}  // namespace emulator
