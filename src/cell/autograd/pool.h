#pragma once

#include <c10/core/Allocator.h>

namespace lltm {

// Smaller blocks are malloc's to recycle.
constexpr long POOLED_FROM_BYTES = 16 << 10;

c10::Allocator* pool();

}  // namespace lltm
