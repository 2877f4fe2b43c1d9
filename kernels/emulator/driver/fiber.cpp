#include "fiber.h"

#include <sys/mman.h>

#if defined(__x86_64__)
// Six saved registers, the return address, and a slot that aligns the stack as a call would.
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(
  .text
  .globl lltm_fiber_switch
  .hidden lltm_fiber_switch
lltm_fiber_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(
  .text
  .globl lltm_fiber_switch
  .hidden lltm_fiber_switch
lltm_fiber_switch:
  stp x19, x20, [sp, #-160]!
  stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]; stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]; stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]; ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]; ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  ldp x19, x20, [sp], #160
  ret
)");
#else
#error "the emulator switches fibers on x86-64 and AArch64 only"
#endif

namespace emulator {

char* fiber_stack(unsigned index) {
  constexpr size_t GUARD_BYTES = 64 << 10;
  static char* stacks[1024];
  if (!stacks[index]) {
    void* area = mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (area == MAP_FAILED) return nullptr;
    char* stack = static_cast<char*>(area) + GUARD_BYTES;
    if (mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE) != 0) return nullptr;
    stacks[index] = stack;
  }
  return stacks[index];
}

void* fiber_prepare(char* stack, unsigned index, void (*entry)()) {
  // Staggered, or every stack's top would fall in the same cache sets.
  void** frame = reinterpret_cast<void**>(stack + STACK_BYTES - index % 64 * 320) - FRAME_WORDS;
  frame[RETURN_WORD] = reinterpret_cast<void*>(entry);
  return frame;
}

}  // namespace emulator
