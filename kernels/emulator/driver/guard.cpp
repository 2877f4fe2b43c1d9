// Keeps a kernel that faults, crashes or never ends from taking the process with it.
#include <setjmp.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "launch.h"

namespace emulator {
namespace {

constexpr int TIME_OUT = SIGXCPU;
constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGABRT, TIME_OUT};

struct sigaction previous[NSIG];
long guarded_thread;
sigjmp_buf escape;
// Fixed buffers, since the heap is out of bounds in a signal handler.
char message[1024];

void on_signal(int signal, siginfo_t* info, void* raw_context) {
  if (syscall(SYS_gettid) != guarded_thread) {
    sigaction(signal, &previous[signal], nullptr);
    raise(signal);
    return;
  }
  const mcontext_t& context = static_cast<ucontext_t*>(raw_context)->uc_mcontext;
#ifdef __x86_64__
  uintptr_t where = context.gregs[REG_RIP];
#else
  uintptr_t where = context.pc;
#endif
  const Module& module = *running.launch->function->module;
  if (where - module.base - module.code.offset >= module.code.bytes) where = running.last_call;
  if (signal == TIME_OUT) fail(where, "time limit: still running after %.3g s (see --time-limit)", running.launch->seconds);
  if (signal == SIGSEGV || signal == SIGBUS) fail(where, "crash: bad address %p, or a stack overflow", info->si_addr);
  if (signal == SIGFPE) fail(where, "crash: integer division by zero");
  fail(where, "crash: %s", signal == SIGABRT ? "an assertion failed" : "a trap or an illegal instruction");
}

}  // namespace

const char* describe_place(uint64_t block, unsigned thread, uintptr_t where) {
  static char text[160];
  const Launch& launch = *running.launch;
  const LltmIndex b = unflatten(block, launch.grid), t = unflatten(thread, launch.block);
  const int length = snprintf(text, sizeof text, "block (%u, %u, %u), thread (%u, %u, %u)", b.x, b.y, b.z, t.x, t.y, t.z);
  const uintptr_t offset = where - launch.function->module->base;
  if (offset < launch.function->module->bytes) snprintf(text + length, sizeof text - length, ", at @{%lx}", offset);
  return text;
}

void fail(uintptr_t where, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message / 2, format, arguments);
  va_end(arguments);
  const size_t length = strlen(message);
  snprintf(message + length, sizeof message - length, "\n  in kernel %s, %s", running.launch->function->name.c_str(),
           describe_place(running.block, running.thread, where));
  siglongjmp(escape, 1);
}

std::string run_guarded(void (*work)(), double seconds) {
  guarded_thread = syscall(SYS_gettid);
  // CPU time, so that a busy machine does not turn a slow kernel into a hung one.
  sigevent event = {};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = TIME_OUT;
  event._sigev_un._tid = guarded_thread;
  timer_t timer;
  if (timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer) != 0) return "the emulator cannot create a timer";

  static char handler_stack[128 << 10];
  stack_t stack = {handler_stack, 0, sizeof handler_stack}, previous_stack;
  sigaltstack(&stack, &previous_stack);
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int signal : SIGNALS) sigaction(signal, &action, &previous[signal]);

  message[0] = 0;
  if (sigsetjmp(escape, 1) == 0) {
    const itimerspec limit = {{}, {time_t(seconds), long((seconds - time_t(seconds)) * 1e9)}};
    timer_settime(timer, 0, &limit, nullptr);
    work();
  }
  timer_delete(timer);
  for (int signal : SIGNALS) sigaction(signal, &previous[signal], nullptr);
  sigaltstack(&previous_stack, nullptr);
  return message;
}

EXPORT void lltm_emulator_trap(const char* reason) { fail(CALLER, "crash: %s", reason); }

}  // namespace emulator
