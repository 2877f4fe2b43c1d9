// libtorch's own CUDA operations, run on the CPU.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "services.h"

namespace lltm {

extern const LltmEmulatorServices* emulator;

// While one lives, reports give the Python line at which it was made.
class PythonLine {
 public:
  PythonLine() : is_outermost(emulator->note_python_line()) {}
  PythonLine(const PythonLine&) = delete;
  ~PythonLine() {
    if (is_outermost) emulator->forget_python_line();
  }

 private:
  const bool is_outermost;
};

// Runs the CPU kernel on the device's memory, in the order of the current stream.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);
void copy_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Registers operations that need more than their CPU kernel, or have none, and returns their names.
std::vector<std::string> register_special_cases(torch::Library& library);

// Tells `emulate`, and raises an error.
[[noreturn]] void refuse(const std::string& what);

}  // namespace lltm
