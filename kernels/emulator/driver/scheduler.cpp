// Runs a grid block by block, and a block warp by warp. Threads switch only where they wait for each other.
#include <algorithm>
#include <cstring>
#include <mutex>

#include "fiber.h"
#include "launch.h"

extern "C" {
__attribute__((visibility("default"))) LltmIndex threadIdx, blockIdx, blockDim, gridDim;
}

namespace emulator {

Running running;

namespace {

enum class State { ready, at_barrier, at_warp, finished };

struct Thread {
  void* stack_pointer;
  char* stack;
  LltmIndex index;
  State state;
  // What it waits for.
  LltmWarpOperation operation;
  unsigned mask;
  int site_or_source;
  uintptr_t where;
  unsigned long long value, result;
};

Thread threads[1024];
uint32_t last_meeting[1024][32];
unsigned thread_count;
void* scheduler_stack_pointer;

unsigned long long wait(State state, uintptr_t where) {
  Thread& thread = threads[running.thread];
  thread.state = state;
  thread.where = where;
  if (where) running.last_call = where;
  lltm_fiber_switch(&thread.stack_pointer, scheduler_stack_pointer);
  return thread.result;
}

void thread_main() {
  running.launch->function->entry(running.launch->parameters.data());
  wait(State::finished, 0);
}

void resume(unsigned index) {
  running.thread = index;
  running.stack = reinterpret_cast<uintptr_t>(threads[index].stack);
  running.last_meeting = last_meeting[index];
  threadIdx = threads[index].index;
  lltm_fiber_switch(&scheduler_stack_pointer, threads[index].stack_pointer);
}

template <typename Visit>
void for_lanes(unsigned mask, Visit visit) {
  for (; mask; mask &= mask - 1) visit(__builtin_ctz(mask));
}

template <typename Test>
unsigned lanes_where(unsigned mask, Test test) {
  unsigned found = 0;
  for_lanes(mask, [&](int lane) { found |= unsigned(test(lane)) << lane; });
  return found;
}

// Only __syncwarp orders memory. Shuffles and votes do not.
void record_meeting(unsigned first, unsigned group) {
  uint32_t joined[32] = {};
  ++running.now;
  for_lanes(group, [&](int lane) {
    for (int other = 0; other < 32; ++other) joined[other] = std::max(joined[other], last_meeting[first + lane][other]);
    joined[lane] = running.now;
  });
  for_lanes(group, [&](int lane) { memcpy(last_meeting[first + lane], joined, sizeof joined); });
}

void complete(unsigned first, unsigned group, LltmWarpOperation operation) {
  Thread* warp = threads + first;
  unsigned result = group;
  if (operation == LltmWarpOperation::sync) record_meeting(first, group);
  if (operation == LltmWarpOperation::ballot) result = lanes_where(group, [&](int lane) { return warp[lane].value != 0; });
  for_lanes(group, [&](int lane) {
    Thread& thread = warp[lane];
    thread.state = State::ready;
    thread.result = result;
    if (operation == LltmWarpOperation::shuffle) {
      // A lane that takes no part gives an undefined value. All ones is a NaN, which shows if it is used.
      thread.result = group >> thread.site_or_source & 1 ? warp[thread.site_or_source].value : ~0ull;
    }
  });
}

// Returns the lanes that can go on.
unsigned release_lanes(unsigned first, unsigned waiting, unsigned alive) {
  const Thread* warp = threads + first;
  unsigned released = 0;
  while (waiting) {
    const Thread& leader = warp[__builtin_ctz(waiting)];
    const bool by_site = leader.operation == LltmWarpOperation::active_mask;
    const unsigned group = lanes_where(waiting, [&](int lane) {
      return warp[lane].operation == leader.operation && (by_site ? warp[lane].value == leader.value : warp[lane].mask == leader.mask);
    });
    if (by_site || group == (leader.mask & alive)) {
      complete(first, group, leader.operation);
      released |= group;
    }
    waiting &= ~group;
  }
  return released;
}

// Until each lane has finished or reached a barrier.
void run_warp(unsigned first) {
  const Thread* warp = threads + first;
  unsigned alive = ~0u >> (32 - std::min(32u, thread_count - first));
  unsigned ready = lanes_where(alive, [&](int lane) { return warp[lane].state == State::ready; }), waiting = 0;
  while (ready) {
    for_lanes(ready, [&](int lane) {
      resume(first + lane);
      waiting |= unsigned(warp[lane].state == State::at_warp) << lane;
      alive &= ~(unsigned(warp[lane].state == State::finished) << lane);
    });
    ready = release_lanes(first, waiting, alive);
    waiting &= ~ready;
  }
  if (waiting) {
    running.thread = first + __builtin_ctz(waiting);
    const Thread& stuck = threads[running.thread];
    fail(stuck.where, "divergent warp operation: not every lane in mask 0x%08x reaches it with that mask", stuck.mask);
  }
}

// Returns false when every thread has finished.
bool release_barrier() {
  Thread* const end = threads + thread_count;
  const Thread* leader = std::find_if(threads, end, [](const Thread& thread) { return thread.state == State::at_barrier; });
  if (leader == end) return false;
  int votes = 0;
  for (const Thread* thread = threads; thread < end; ++thread) {
    const bool finished = thread->state == State::finished;
    if (finished || thread->site_or_source != leader->site_or_source) {
      running.thread = leader - threads;
      fail(leader->where, "divergent barrier: %s %s", describe_place(running.block, thread - threads, thread->where),
           finished ? "returned without reaching it" : "waits at another one");
    }
    votes += thread->value;
  }
  for (Thread* thread = threads; thread < end; ++thread) {
    thread->state = State::ready;
    thread->result = votes;
  }
  running.last_barrier = ++running.now;
  return true;
}

void run_grid() {
  const uint64_t blocks = uint64_t(gridDim.x) * gridDim.y * gridDim.z;
  for (running.block = 0; running.block < blocks; ++running.block) {
    blockIdx = unflatten(running.block, gridDim);
    for (unsigned index = 0; index < thread_count; ++index) {
      threads[index].stack_pointer = fiber_prepare(threads[index].stack, index, thread_main);
      threads[index].state = State::ready;
    }
    do {
      for (unsigned first = 0; first < thread_count; first += 32) run_warp(first);
    } while (release_barrier());
  }
}

}  // namespace

std::string run(const Launch& launch) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  running = {&launch};
  gridDim = launch.grid;
  blockDim = launch.block;
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  memset(last_meeting, 0, thread_count * sizeof *last_meeting);
  for (unsigned index = 0; index < thread_count; ++index) {
    threads[index].index = unflatten(index, blockDim);
    if (!(threads[index].stack = fiber_stack(index))) return "the emulator has no memory for the threads' stacks";
  }
  const bool checkable = !launch.function->module->checked() || begin_checks(launch);
  const std::string fault = checkable ? run_guarded(run_grid, launch.seconds) : "the emulator has no memory for its checks";
  end_checks();
  return fault;
}

EXPORT int lltm_emulator_barrier(int site, bool vote) {
  threads[running.thread].site_or_source = site;
  threads[running.thread].value = vote;
  return wait(State::at_barrier, CALLER);
}

EXPORT unsigned long long lltm_emulator_warp(LltmWarpOperation operation, unsigned mask, unsigned long long value, int source) {
  if (operation != LltmWarpOperation::active_mask && !(mask >> running.thread % 32 & 1)) {
    fail(CALLER, "divergent warp operation: lane %u is not in its own mask 0x%08x", running.thread % 32, mask);
  }
  Thread& thread = threads[running.thread];
  thread.operation = operation;
  thread.mask = mask;
  thread.value = value;
  thread.site_or_source = source;
  return wait(State::at_warp, CALLER);
}

EXPORT void* lltm_emulator_dynamic_shared() {
  // With room on both sides, so that a stray access is blamed on this and nothing else.
  alignas(64) static char area[3][256 << 10];
  return area[1];
}

}  // namespace emulator
