// Operations that libtorch has for CUDA alone, or that behave differently there, written in its other operations.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_native.h>
#include <ATen/ops/empty_strided_native.h>
#include <ATen/ops/zeros_like.h>

#include "virtual_gpu.h"

namespace lltm {
namespace {

using at::Tensor;
using torch::jit::Stack;
using Optional = std::optional<Tensor>;

bool is_given(const Optional& tensor) { return tensor && tensor->defined(); }
Tensor with_bias(const Tensor& gates, const Optional& bias) { return is_given(bias) ? gates.add(*bias) : gates; }
Tensor one_minus(const Tensor& value) { return value.neg().add(1); }
Tensor sigmoid_slope(const Tensor& result) { return result.mul(one_minus(result)); }
Tensor tanh_slope(const Tensor& result) { return one_minus(result.square()); }

// The third result holds the four gates, for the backward pass.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& old_cell,
                                             const Optional& input_bias, const Optional& hidden_bias) {
  const auto sums = with_bias(input_gates, input_bias).add(with_bias(hidden_gates, hidden_bias)).chunk(4, 1);
  const Tensor input = sums[0].sigmoid(), forget = sums[1].sigmoid(), candidate = sums[2].tanh(), output = sums[3].sigmoid();
  const Tensor cell = forget.mul(old_cell).addcmul(input, candidate);
  return {output.mul(cell.tanh()), cell, at::cat({input, forget, candidate, output}, 1)};
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(const Optional& grad_h, const Optional& grad_cell, const Tensor& old_cell,
                                                      const Tensor& cell, const Tensor& saved, bool has_bias) {
  if (!is_given(grad_h) && !is_given(grad_cell)) return {};
  const auto gates = saved.chunk(4, 1);
  const Tensor &input = gates[0], &forget = gates[1], &candidate = gates[2], &output = gates[3];
  const Tensor squashed = cell.tanh(), d_h = is_given(grad_h) ? *grad_h : at::zeros_like(cell);
  const Tensor d_cell = with_bias(d_h.mul(output).mul(tanh_slope(squashed)), grad_cell);
  const Tensor d_gates = at::cat({d_cell.mul(candidate).mul(sigmoid_slope(input)),
                                  d_cell.mul(old_cell).mul(sigmoid_slope(forget)),
                                  d_cell.mul(input).mul(tanh_slope(candidate)),
                                  d_h.mul(squashed).mul(sigmoid_slope(output))}, 1);
  return {d_gates, d_cell.mul(forget), has_bias ? d_gates.sum(0) : Tensor()};
}

// The second result holds the three gates, the old state and its term in the candidate, for the backward pass.
std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates, const Tensor& old_h,
                                    const Optional& input_bias, const Optional& hidden_bias) {
  const auto input = with_bias(input_gates, input_bias).chunk(3, 1), hidden = with_bias(hidden_gates, hidden_bias).chunk(3, 1);
  const Tensor reset = input[0].add(hidden[0]).sigmoid(), update = input[1].add(hidden[1]).sigmoid();
  const Tensor candidate = input[2].addcmul(reset, hidden[2]).tanh();
  return {candidate.addcmul(update, old_h.sub(candidate)), at::cat({reset, update, candidate, old_h, hidden[2]}, 1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad_h, const Tensor& saved, bool has_bias) {
  const auto parts = saved.chunk(5, 1);
  const Tensor &reset = parts[0], &update = parts[1], &candidate = parts[2], &old_h = parts[3], &hidden_term = parts[4];
  const Tensor d_candidate = grad_h.mul(one_minus(update)).mul(tanh_slope(candidate));
  const Tensor d_reset = d_candidate.mul(hidden_term).mul(sigmoid_slope(reset));
  const Tensor d_update = grad_h.mul(old_h.sub(candidate)).mul(sigmoid_slope(update));
  const Tensor d_input = at::cat({d_reset, d_update, d_candidate}, 1);
  const Tensor d_hidden = at::cat({d_reset, d_update, d_candidate.mul(reset)}, 1);
  return {d_input, d_hidden, grad_h.mul(update), has_bias ? d_input.sum(0) : Tensor(), has_bias ? d_hidden.sum(0) : Tensor()};
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& grad, const Tensor& input, at::IntArrayRef shape, const Tensor& scale,
                                             const Optional& weight, std::array<bool, 2> wanted) {
  const int64_t width = c10::multiply_integers(shape), rows = scale.numel();
  const at::ScalarType wide = c10::promoteTypes(input.scalar_type(), at::kFloat);
  const Tensor scales = scale.reshape({rows, 1}), d_output = grad.reshape({rows, width}).to(wide);
  const Tensor normalised = input.reshape({rows, width}).to(wide).mul(scales);
  const Tensor d_normalised = is_given(weight) ? d_output.mul(weight->reshape({width})) : d_output;
  const Tensor d_input = d_normalised.sub(normalised.mul(d_normalised.mul(normalised).mean(1, true))).mul(scales);
  return {wanted[0] ? d_input.reshape(input.sizes()).to(input.scalar_type()) : Tensor(),
          wanted[1] && is_given(weight) ? d_output.mul(normalised).sum(0).reshape(shape).to(weight->scalar_type()) : Tensor()};
}

std::tuple<Tensor, Tensor> fused_dropout(const Tensor& input, double keep, std::optional<at::Generator> generator) {
  const Tensor mask = at::empty_like(input, at::kByte).bernoulli_(keep, generator);
  return {input.mul(mask).div(keep), mask};
}

Tensor masked_scale(const Tensor& input, const Tensor& mask, double scale) { return input.mul(mask).mul(scale); }

Tensor mm_as(const Tensor& left, const Tensor& right, at::ScalarType type) { return left.to(type).mm(right.to(type)); }
Tensor bmm_as(const Tensor& left, const Tensor& right, at::ScalarType type) { return left.to(type).bmm(right.to(type)); }

Tensor addmm_as(const Tensor& added, const Tensor& left, const Tensor& right, at::ScalarType type, const at::Scalar& beta,
                const at::Scalar& alpha) {
  return added.to(type).addmm(left.to(type), right.to(type), beta, alpha);
}

Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout> layout,
             std::optional<at::Device> device, std::optional<bool> is_pinned, std::optional<at::MemoryFormat> format) {
  const PythonLine line;
  return at::native::empty_cuda(sizes, type, layout, device, is_pinned, format);
}

Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, std::optional<at::ScalarType> type,
                     std::optional<at::Layout> layout, std::optional<at::Device> device, std::optional<bool> is_pinned) {
  const PythonLine line;
  return at::native::empty_strided_cuda(sizes, strides, type, layout, device, is_pinned);
}

// The arguments of flash or memory-efficient attention, or of their backward passes, which the CPU's flash attention does.
class Attention {
 public:
  Attention(const c10::OperatorHandle& op, Stack& stack)
      : schema(op.schema()), stack(stack), arguments(torch::jit::pop(stack, schema.arguments().size())) {
    if (get("dropout_p").toDouble() != 0) refuse(schema.name() + " with dropout");
  }

  void forward() {
    const Tensor query = tensor("query");
    const auto [output, logsumexp] = at::_scaled_dot_product_flash_attention_for_cpu(
        query, tensor("key"), tensor("value"), 0, get("is_causal").toBool(), bias(), get("scale").toOptional<double>());
    torch::jit::push(stack, output, logsumexp.contiguous());
    // The rest is for dropout and for sequences of different lengths.
    for (const c10::Argument& result : c10::ArrayRef(schema.returns()).slice(2)) {
      if (result.name().starts_with("max_")) {
        stack.push_back(tensor(result.name() == "max_q" ? "query" : "key").size(2));
      } else if (result.name().starts_with("cum_seq")) {
        stack.push_back(Tensor());
      } else if (result.name() == "debug_attn_mask") {
        stack.push_back(query.new_empty({0}));
      } else {
        const at::ScalarType type = result.name().starts_with("philox") ? at::kLong : at::kUInt64;
        stack.push_back(result.name() == "rng_state" ? query.new_empty({2}, type) : query.new_empty({}, type));
      }
    }
  }

  void backward() {
    const bool has_bias_result = schema.returns().size() == 4;
    if (has_bias_result && bias() && get("grad_input_mask").toBoolList()[3]) refuse(schema.name() + " for the gradient of a bias");
    const auto [d_query, d_key, d_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        arguments[0].toTensor(), tensor("query"), tensor("key"), tensor("value"), tensor("out"), tensor("logsumexp"), 0,
        get("is_causal").toBool(), bias(), get("scale").toOptional<double>());
    torch::jit::push(stack, d_query, d_key, d_value);
    if (has_bias_result) stack.push_back(Tensor());
  }

 private:
  c10::IValue get(const char* name) const {
    const auto index = schema.argumentIndexWithName(name);
    return index ? arguments[*index] : c10::IValue();
  }

  Tensor tensor(const char* name) const { return get(name).toTensor(); }

  Optional bias() const {
    const Optional given = get("attn_bias").toOptional<Tensor>();
    return is_given(given) ? given : std::nullopt;
  }

  const c10::FunctionSchema& schema;
  Stack& stack;
  const Stack arguments;
};

void attention(const c10::OperatorHandle& op, Stack* stack) { Attention(op, *stack).forward(); }
void attention_backward(const c10::OperatorHandle& op, Stack* stack) { Attention(op, *stack).backward(); }

// Only CUDA's softmax can widen half precision as it goes.
void softmax(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue &input = torch::jit::peek(*stack, 0, 3), &half_to_float = stack->back();
  if (half_to_float.toBool()) input = input.toTensor().to(at::kFloat);
  half_to_float = false;
  run_on_host(op, stack);
}

void softmax_backward(const c10::OperatorHandle& op, Stack* stack) {
  const at::ScalarType input_type = stack->back().toScalarType();
  stack->back() = torch::jit::peek(*stack, 0, 4).toTensor().scalar_type();
  run_on_host(op, stack);
  stack->back() = stack->back().toTensor().to(input_type);
}

// The CPU's convolutions are far faster than the plain ones that libtorch would choose for CUDA. Those give
// contiguous results, which torch.compile relies on.
void convolution(const c10::OperatorHandle& op, Stack* stack) {
  run_on_host(op, stack);
  for (auto result = stack->end() - op.schema().returns().size(); result != stack->end(); ++result) {
    if (result->toTensor().defined()) *result = result->toTensor().contiguous();
  }
}

}  // namespace

std::vector<std::string> register_special_cases(torch::Library& library) {
  using torch::CppFunction;
  std::vector<std::string> names;
  const auto add = [&](const char* name, auto&& kernel) {
    library.impl(names.emplace_back(std::string("aten::") + name).c_str(), std::move(kernel));
  };
  add("copy_", CppFunction::makeFromBoxedFunction<copy_on_host>());
  for (const char* name : {"convolution", "_convolution", "convolution_backward"}) {
    add(name, CppFunction::makeFromBoxedFunction<convolution>());
  }
  for (const char* name : {"_softmax", "_log_softmax"}) add(name, CppFunction::makeFromBoxedFunction<softmax>());
  for (const char* name : {"_softmax_backward_data", "_log_softmax_backward_data"}) {
    add(name, CppFunction::makeFromBoxedFunction<softmax_backward>());
  }
  add("empty.memory_format", &empty);
  add("empty_strided", &empty_strided);
  for (const char* name : {"_scaled_dot_product_flash_attention", "_scaled_dot_product_efficient_attention"}) {
    add(name, CppFunction::makeFromBoxedFunction<attention>());
    add((std::string(name) + "_backward").c_str(), CppFunction::makeFromBoxedFunction<attention_backward>());
  }
  for (const char* name : {"_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"}) {
    add(name, CppFunction::makeFromBoxedFunction<run_on_host>());
  }
  add("_thnn_fused_lstm_cell", &lstm_cell);
  add("_thnn_fused_lstm_cell_backward_impl", &lstm_cell_backward);
  add("_thnn_fused_gru_cell", &gru_cell);
  add("_thnn_fused_gru_cell_backward", &gru_cell_backward);
  add("_fused_rms_norm_backward", &rms_norm_backward);
  add("_fused_dropout", &fused_dropout);
  add("_masked_scale", &masked_scale);
  add("mm.dtype", &mm_as);
  add("bmm.dtype", &bmm_as);
  add("addmm.dtype", &addmm_as);
  return names;
}

}  // namespace lltm
