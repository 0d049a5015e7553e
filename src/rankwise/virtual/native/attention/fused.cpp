// Each operator gets a CPU kernel, whose results have the shapes and strides of CUDA's. So the device runs it
// as one launch under its own name, as it does any other.
#include "fused.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>
#include <c10/core/DeviceGuard.h>

#include <numeric>

#include "../core/streams.h"
#include "../operators/fallback.h"
#include "../operators/generator.h"
#include "softmax.h"

namespace rankwise {
namespace {

constexpr int64_t kEfficientRowStep = 32;
constexpr int64_t kEfficientBiasStep = 16;
constexpr std::array<int64_t, 4> kLengthBeforeHeads{0, 2, 1, 3};

int64_t round_up(int64_t count, int64_t step) { return (count + step - 1) / step * step; }

// The operators give their arguments the same names, in different orders.
class NamedArguments {
 public:
  NamedArguments(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : schema_(op.schema()), values_(torch::jit::pop(*stack, schema_.arguments().size())) {}

  c10::IValue operator[](std::string_view name) const {
    std::optional<int> index = schema_.argumentIndexWithName(name);
    return index ? values_[*index] : c10::IValue();
  }
  at::Tensor tensor(std::string_view name) const {
    return (*this)[name].toOptional<at::Tensor>().value_or(at::Tensor());
  }
  Attention attention() const {
    const NamedArguments& named = *this;
    c10::IValue returns_debug_mask = named["return_debug_mask"];
    TORCH_CHECK_NOT_IMPLEMENTED(returns_debug_mask.isNone() || !returns_debug_mask.toBool(),
                                "fused attention's debug mask", kUnsupported);
    return {tensor("query"),
            tensor("key"),
            tensor("value"),
            tensor("attn_bias"),
            named["dropout_p"].toDouble(),
            named["is_causal"].toBool(),
            named["scale"].toOptional<double>(),
            schema_.name().find("flash") != std::string::npos};
  }

 private:
  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> values_;
};

// With its dimensions in the order of the model's, and with its dtype.
at::Tensor laid_out_like(const at::Tensor& model, const at::Tensor& result) {
  if (model.sizes() == result.sizes()) return at::empty_like(model).copy_(result);
  std::vector<int64_t> order(model.dim());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t first, int64_t second) { return model.stride(first) > model.stride(second); });
  return at::empty_permuted(result.sizes(), order, model.options()).copy_(result);
}

at::Tensor with_length_before_heads(const at::Tensor& result, at::TensorOptions options) {
  return at::empty_permuted(result.sizes(), kLengthBeforeHeads, options).copy_(result);
}

struct Forward {
  explicit Forward(const NamedArguments& arguments) : call(arguments.attention()) {
    seed = call.query.new_zeros({}, at::kLong);
    if (call.dropout > 0) seed.random_(draw_from(default_generator(-1)));
    std::tie(output, log_sum_exp) = call.forward(seed.item<int64_t>());
    log_sum_exp = log_sum_exp.new_empty(log_sum_exp.sizes(), at::kFloat).copy_(log_sum_exp);
  }

  Attention call;
  at::Tensor seed, output, log_sum_exp;
};

void run_flash(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Forward ran({op, stack});
  const at::Tensor &query = ran.call.query, none;
  torch::jit::push(*stack, laid_out_like(query, ran.output), ran.log_sum_exp, none, none, query.size(2),
                   ran.call.key.size(2), ran.seed.repeat({2}).view(at::kUInt64),
                   ran.seed.clone().view(at::kUInt64), query.new_empty({0}));
}

void run_cudnn(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  NamedArguments arguments(op, stack);
  Forward ran(arguments);
  const at::Tensor &query = ran.call.query, none;
  at::Tensor log_sum_exp = arguments["compute_log_sumexp"].toBool() ? ran.log_sum_exp.unsqueeze(3) : none;
  torch::jit::push(*stack, laid_out_like(query, ran.output), log_sum_exp, none, none, query.size(2),
                   ran.call.key.size(2), ran.seed, ran.seed.clone(), none);
}

void run_efficient(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  NamedArguments arguments(op, stack);
  Forward ran(arguments);
  const at::Tensor& query = ran.call.query;
  int64_t rows = arguments["compute_log_sumexp"].toBool() ? query.size(2) : 0;
  at::Tensor padded =
      ran.log_sum_exp.new_full({query.size(0), query.size(1), round_up(rows, kEfficientRowStep)}, INFINITY);
  padded.narrow(2, 0, rows).copy_(ran.log_sum_exp.narrow(2, 0, rows));
  torch::jit::push(*stack, with_length_before_heads(ran.output, query.options()), padded, ran.seed,
                   ran.seed.clone());
}

std::array<at::Tensor, 4> gradients(const NamedArguments& arguments, const char* gradient, bool wants_bias) {
  Attention call = arguments.attention();
  at::Tensor log_sum_exp = arguments.tensor("logsumexp").flatten(2).narrow(2, 0, call.query.size(2));
  int64_t seed =
      call.dropout > 0 ? arguments.tensor("philox_seed").view(at::kLong).flatten()[0].item<int64_t>() : 0;
  return call.backward(arguments.tensor(gradient), arguments.tensor("out"), log_sum_exp, seed, wants_bias);
}

void run_flash_or_cudnn_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  NamedArguments arguments(op, stack);
  auto [for_query, for_key, for_value, for_bias] = gradients(arguments, "grad_out", false);
  torch::jit::push(*stack, laid_out_like(arguments.tensor("query"), for_query),
                   laid_out_like(arguments.tensor("key"), for_key),
                   laid_out_like(arguments.tensor("value"), for_value));
}

void run_efficient_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  NamedArguments arguments(op, stack);
  bool wants_bias = arguments.tensor("attn_bias").defined() && arguments["grad_input_mask"].toBoolList()[3];
  auto [for_query, for_key, for_value, for_bias] = gradients(arguments, "grad_out_", wants_bias);
  if (wants_bias) {
    std::vector<int64_t> padded = for_bias.sizes().vec();
    padded.back() = round_up(padded.back(), kEfficientBiasStep);
    for_bias = for_bias.new_zeros(padded).narrow(-1, 0, for_bias.size(-1)).copy_(for_bias);
  }
  for (const at::Tensor& gradient : {for_query, for_key, for_value}) {
    stack->emplace_back(with_length_before_heads(gradient, arguments.tensor("query").options()));
  }
  stack->emplace_back(for_bias);
}

// These operators take no generator, so the kernel draws from the current device's. It must do so once, and
// on this thread, so a call with dropout is never put off.
void run_forward_on_device(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  c10::Device device = arguments[0].toTensor().device();
  c10::OptionalDeviceGuard guard;
  if (device.type() == own_device_type &&
      arguments[*op.schema().argumentIndexWithName("dropout_p")].toDouble() > 0) {
    guard.reset_device(device);
    catch_up(current_stream(device.index()));
  }
  run_on_host(op, keys, stack);
}

template <auto forward, auto backward>
void add_operator(const std::string& kernel) {
  std::string name = "_scaled_dot_product_" + kernel + "_attention";
  torch::Library& host = library("aten", c10::DispatchKey::CPU);
  host.impl(name.c_str(), boxed<forward>());
  host.impl((name + "_backward").c_str(), boxed<backward>());
  library("aten").impl(name.c_str(), boxed<run_forward_on_device>());
}

}  // namespace

void register_fused_attention() {
  add_operator<run_flash, run_flash_or_cudnn_backward>("flash");
  add_operator<run_cudnn, run_flash_or_cudnn_backward>("cudnn");
  add_operator<run_efficient, run_efficient_backward>("efficient");
}

}  // namespace rankwise
