// The fibers that a block's threads run on. swapcontext makes a system call at each switch, which
// costs twenty times the kernel.
#pragma once

#include <cstddef>

namespace emulator {

constexpr size_t STACK_BYTES = 256 << 10;

// The lowest address of thread `index`'s stack, or null if it cannot be mapped.
char* fiber_stack(unsigned index);

// A stack pointer that starts `entry` when it is switched to. `entry` must never return.
void* fiber_prepare(char* stack, unsigned index, void (*entry)());

extern "C" void lltm_fiber_switch(void** save, void* resume);

}  // namespace emulator
