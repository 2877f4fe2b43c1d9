// libtorch's own CUDA operations, run on the CPU.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "services.h"

namespace lltm {

extern const LltmEmulatorServices* emulator;

// Runs the CPU kernel on the device's memory, in the order of the current stream.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);
void copy_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Registers operations that need more than their CPU kernel, or have none, and returns their names.
std::vector<std::string> register_special_cases(torch::Library& library);

// Tells `emulate`, and raises an error.
[[noreturn]] void refuse(const std::string& what);

}  // namespace lltm
