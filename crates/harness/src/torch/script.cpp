// What tch does not tell of a TorchScript module.
#include <torch/csrc/jit/serialization/import.h>

#include "boundary.h"

const char* lltm_forward_arguments(const char* path) {
  thread_local std::string names;
  names.clear();
  const bool found = lltm::without_exceptions([&] {
    const torch::jit::Module module = torch::jit::load(path, at::kCPU);
    const auto& arguments = module.get_method("forward").function().getSchema().arguments();
    // The first is `self`.
    for (size_t index = 1; index < arguments.size(); ++index) names += arguments[index].name() + " ";
  });
  return found ? names.c_str() : nullptr;
}
