// Conversions at the edge of bridge.h.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstring>
#include <memory>

#include "bridge.h"

namespace lltm {

inline const at::Tensor& borrow(const LltmTensor* tensor) { return *reinterpret_cast<const at::Tensor*>(tensor); }

inline const LltmTensor* lend(const at::Tensor& tensor) {
  return tensor.defined() ? reinterpret_cast<const LltmTensor*>(&tensor) : nullptr;
}

inline LltmTensor* give(at::Tensor tensor) {
  return tensor.defined() ? reinterpret_cast<LltmTensor*>(new at::Tensor(std::move(tensor))) : nullptr;
}

inline at::Tensor take(LltmTensor* tensor) {
  const std::unique_ptr<at::Tensor> owner(reinterpret_cast<at::Tensor*>(tensor));
  return owner ? std::move(*owner) : at::Tensor();
}

// The kernels read what libtorch's products return as the inputs' dtype, so autocast must not narrow it.
struct WithoutAutocast {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset};
};

template <typename Work>
bool without_exceptions(Work work) noexcept {
  const auto record = [](const char* message) { lltm_set_error(message, strlen(message)); };
  try {
    work();
    return true;
  } catch (const c10::Error& error) {
    record(error.what_without_backtrace());
  } catch (const std::exception& error) {
    record(error.what());
  } catch (...) {
    record("an unknown C++ exception");
  }
  return false;
}

}  // namespace lltm
