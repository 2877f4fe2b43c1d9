// What an operation costs on a card, for a profile's roofline.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <map>

#include "virtual_gpu.h"

namespace lltm {

class Work {
 public:
  explicit Work(const c10::OperatorHandle& op) : name(op.operator_name().name) {}

  // The arguments come first, in order.
  void add(const at::Tensor& tensor, bool is_written) {
    if (!tensor.is_cuda() || tensor.layout() != at::kStrided) return;
    double elements = 1;
    for (int64_t axis = 0; axis < tensor.dim(); ++axis) elements *= tensor.stride(axis) == 0 ? 1 : tensor.size(axis);
    bytes += elements * tensor.itemsize();
    writes |= is_written && tensor.numel() > 0;
    tensors.push_back(tensor);
  }

  void note() const {
    // For each product, the place of its first factor among the tensors.
    static const std::map<std::string_view, size_t> PRODUCTS = {
        {"aten::mm", 0},    {"aten::bmm", 0},    {"aten::mv", 0},      {"aten::_scaled_mm", 0}, {"aten::_int_mm", 0},
        {"aten::addmm", 1}, {"aten::addmm_", 1}, {"aten::baddbmm", 1}, {"aten::baddbmm_", 1},   {"aten::addmv", 1},
        {"aten::addmv_", 1}, {"aten::_addmm_activation", 1},
    };
    if (!writes || !emulator->estimates()) return;
    const auto product = PRODUCTS.find(name);
    if (product == PRODUCTS.end() || tensors.size() < product->second + 2) {
      return emulator->note_work(name.c_str(), 0, LLTM_F32, bytes);
    }
    const at::Tensor& left = tensors[product->second];
    const at::Tensor& right = tensors[product->second + 1];
    emulator->note_work(name.c_str(), 2.0 * left.numel() * (right.dim() > 1 ? right.size(-1) : 1), precision(left), bytes);
  }

 private:
  // libtorch refuses to say once its newer setting has been used, which programs do to allow it.
  static bool allows_tf32() {
    try {
      return at::globalContext().allowTF32CuBLAS();
    } catch (const c10::Error&) {
      return true;
    }
  }

  static LltmPrecision precision(const at::Tensor& factor) {
    if (factor.scalar_type() == at::kFloat) return allows_tf32() ? LLTM_TF32 : LLTM_F32;
    if (factor.scalar_type() == at::kBFloat16) return LLTM_BF16;
    return factor.itemsize() >= 8 ? LLTM_F64 : LLTM_F16;
  }

  const std::string& name;
  c10::SmallVector<at::Tensor, 6> tensors;
  double bytes = 0;
  bool writes = false;
};

}  // namespace lltm
