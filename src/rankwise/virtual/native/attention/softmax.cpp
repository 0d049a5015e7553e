#include "softmax.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include <cmath>

namespace rankwise {
namespace {

int64_t causal_diagonal(const Attention& call) {
  return call.aligns_ends ? call.key.size(2) - call.query.size(2) : 0;
}

bool suits_cpu_kernel(const Attention& call) {
  return call.dropout == 0 && call.query.size(3) == call.value.size(3) &&
         !(call.is_causal && causal_diagonal(call) != 0);
}

at::Tensor with_dense_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

at::Tensor full_bias(const Attention& call) {
  return call.bias.expand({call.query.size(0), call.query.size(1), call.query.size(2), call.key.size(2)});
}

std::optional<at::Tensor> cpu_mask(const Attention& call) {
  return call.bias.defined() ? std::optional(full_bias(call)) : std::nullopt;
}

at::ScalarType wide_dtype(const Attention& call) { return at::toOpMathType(call.query.scalar_type()); }

// One head of one sample. The host holds the scores of only one at a time.
struct Head {
  int64_t sample, index, key_index;
  double scale;
  at::Tensor query{}, key{}, value{}, scores{};
  at::Tensor kept{};  // What dropout multiplies the weights by.

  at::Tensor weights(const at::Tensor& log_sum_exp) const {
    return scores.sub(log_sum_exp.unsqueeze(1)).exp_();
  }
};

template <class Visit>
void for_each_head(const Attention& call, int64_t seed, Visit visit) {
  at::Generator generator = at::detail::createCPUGenerator(seed);
  at::ScalarType wide = wide_dtype(call);
  int64_t group = call.query.size(1) / call.key.size(1);
  for (int64_t sample = 0; sample < call.query.size(0); ++sample) {
    for (int64_t index = 0; index < call.query.size(1); ++index) {
      Head head{sample, index, index / group, call.scale.value_or(1 / std::sqrt(call.query.size(3)))};
      head.query = call.query[sample][index].to(wide);
      head.key = call.key[sample][head.key_index].to(wide);
      head.value = call.value[sample][head.key_index].to(wide);
      head.scores = head.query.mm(head.key.t()).mul_(head.scale);
      if (call.bias.defined()) head.scores.add_(full_bias(call)[sample][index]);
      if (call.is_causal) {
        at::Tensor hidden = head.scores.new_ones(head.scores.sizes(), at::kBool);
        head.scores.masked_fill_(hidden.triu_(causal_diagonal(call) + 1), -INFINITY);
      }
      head.kept = head.scores.new_ones({});
      if (call.dropout > 0) {
        head.kept = head.scores.new_empty(head.scores.sizes()).bernoulli_(1 - call.dropout, generator);
        if (call.dropout < 1) head.kept.div_(1 - call.dropout);
      }
      visit(head);
    }
  }
}

void check_shapes(const Attention& call) {
  const at::Tensor &query = call.query, &key = call.key, &value = call.value;
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4 && query.size(0) == key.size(0) &&
                  query.size(3) == key.size(3) && key.sizes().slice(0, 3) == value.sizes().slice(0, 3) &&
                  key.numel() > 0 && query.size(1) % key.size(1) == 0,
              "fused attention cannot combine a query of shape ", query.sizes(), ", a key of shape ",
              key.sizes(), " and a value of shape ", value.sizes());
  TORCH_CHECK(query.dtype() == key.dtype() && query.dtype() == value.dtype(),
              "fused attention needs the query, the key and the value in one dtype");
}

}  // namespace

std::pair<at::Tensor, at::Tensor> Attention::forward(int64_t seed) const {
  check_shapes(*this);
  if (suits_cpu_kernel(*this)) {
    auto [output, log_sum_exp] = at::_scaled_dot_product_flash_attention_for_cpu(
        with_dense_rows(query), with_dense_rows(key), with_dense_rows(value), 0, is_causal, cpu_mask(*this),
        scale);
    return {output, log_sum_exp};
  }
  at::Tensor output = query.new_empty({query.size(0), query.size(1), query.size(2), value.size(3)});
  at::Tensor log_sum_exp = query.new_empty(query.sizes().slice(0, 3), wide_dtype(*this));
  for_each_head(*this, seed, [&](const Head& head) {
    at::Tensor sums = head.scores.logsumexp(1);
    sums.masked_fill_(sums.isneginf(), 0);  // A row that sees no key then has weights of zero.
    log_sum_exp[head.sample][head.index].copy_(sums);
    output[head.sample][head.index].copy_(head.weights(sums).mul_(head.kept).mm(head.value));
  });
  return {output, log_sum_exp};
}

std::array<at::Tensor, 4> Attention::backward(const at::Tensor& gradient, const at::Tensor& output,
                                              const at::Tensor& log_sum_exp, int64_t seed,
                                              bool wants_bias) const {
  check_shapes(*this);
  at::ScalarType wide = wide_dtype(*this);
  if (suits_cpu_kernel(*this) && !wants_bias) {
    auto [for_query, for_key, for_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, with_dense_rows(query), with_dense_rows(key), with_dense_rows(value),
        with_dense_rows(output), log_sum_exp.to(wide), 0, is_causal, cpu_mask(*this), scale);
    return {for_query, for_key, for_value};
  }
  at::Tensor for_query = query.new_empty(query.sizes(), wide), for_key = key.new_zeros(key.sizes(), wide),
             for_value = value.new_zeros(value.sizes(), wide), for_bias;
  if (wants_bias) for_bias = bias.new_empty(full_bias(*this).sizes());
  for_each_head(*this, seed, [&](const Head& head) {
    at::Tensor weights = head.weights(log_sum_exp[head.sample][head.index]);
    at::Tensor for_output = gradient[head.sample][head.index].to(wide);
    at::Tensor row_means = for_output.mul(output[head.sample][head.index]).sum(1, true);
    at::Tensor for_scores = for_output.mm(head.value.t()).mul_(head.kept).sub_(row_means).mul_(weights);
    for_query[head.sample][head.index].copy_(for_scores.mm(head.key).mul_(head.scale));
    for_key[head.sample][head.key_index].add_(for_scores.t().mm(head.query), head.scale);
    for_value[head.sample][head.key_index].add_(weights.mul_(head.kept).t().mm(for_output));
    if (wants_bias) for_bias[head.sample][head.index].copy_(for_scores);
  });
  return {for_query, for_key, for_value, wants_bias ? for_bias.sum_to_size(bias.sizes()) : for_bias};
}

}  // namespace rankwise
