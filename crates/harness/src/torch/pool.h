#pragma once

#include <c10/core/Allocator.h>

namespace lltm {

// malloc is quick below this size. From here on, it first merges all its small free blocks.
constexpr long POOLED_FROM_BYTES = 1 << 10;

c10::Allocator* pool();

}  // namespace lltm
