#include "softmax.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include <algorithm>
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

// The host holds this many scores at a time, or those of one head if that has more.
constexpr int64_t kScoresAtOnce = 1 << 17;

// Some heads of some samples, which are computed together.
struct Heads {
  int64_t first_sample, samples, first, count;
  int64_t group;  // How many heads of the query share one of the key.
  double scale;
  at::Tensor query{}, key{}, value{}, scores{};
  at::Tensor kept{};  // What dropout multiplies the weights by.

  at::Tensor part_of(const at::Tensor& whole) const {
    return whole.narrow(0, first_sample, samples).narrow(1, first, count);
  }

  // For the key, the value and their gradients.
  at::Tensor shared_part_of(const at::Tensor& whole) const {
    return whole.narrow(0, first_sample, samples).narrow(1, first / group, count / sharing());
  }

  int64_t sharing() const { return std::min(count, group); }

  at::Tensor spread(const at::Tensor& shared) const {
    return shared.unsqueeze(2).expand({-1, -1, sharing(), -1, -1}).flatten(1, 2);
  }

  at::Tensor gather(const at::Tensor& each) const {
    return sharing() == 1 ? each : each.unflatten(1, {count / sharing(), sharing()}).sum(2);
  }

  at::Tensor weights(const at::Tensor& log_sum_exp) const {
    return scores.sub(log_sum_exp.unsqueeze(-1)).exp_();
  }
};

template <class Visit>
void for_all_heads(const Attention& call, int64_t seed, Visit visit) {
  if (call.query.size(1) == 0) return;
  at::Generator generator = at::detail::createCPUGenerator(seed);
  at::ScalarType wide = wide_dtype(call);
  int64_t batch = call.query.size(0), total = call.query.size(1), group = total / call.key.size(1);
  int64_t fitting = kScoresAtOnce / std::max<int64_t>(1, call.query.size(2) * call.key.size(2));
  // Whole groups, or else single heads.
  int64_t heads_at_once = std::max<int64_t>(1, fitting / group * group);
  int64_t samples_at_once = std::max<int64_t>(1, fitting / total);
  double scale = call.scale.value_or(1 / std::sqrt(call.query.size(3)));
  for (int64_t sample = 0; sample < batch; sample += samples_at_once) {
    for (int64_t first = 0; first < total; first += heads_at_once) {
      Heads heads{sample, std::min(samples_at_once, batch - sample),
                  first,  std::min(heads_at_once, total - first),
                  group,  scale};
      heads.query = heads.part_of(call.query).to(wide).contiguous();
      heads.key = heads.spread(heads.shared_part_of(call.key).to(wide)).contiguous();
      heads.value = heads.spread(heads.shared_part_of(call.value).to(wide)).contiguous();
      heads.scores = heads.query.matmul(heads.key.mT()).mul_(scale);
      if (call.bias.defined()) heads.scores.add_(heads.part_of(full_bias(call)));
      if (call.is_causal) {
        at::Tensor hidden = heads.scores.new_ones(heads.scores.sizes().slice(2), at::kBool);
        heads.scores.masked_fill_(hidden.triu_(causal_diagonal(call) + 1), -INFINITY);
      }
      heads.kept = heads.scores.new_ones({});
      if (call.dropout > 0) {
        heads.kept = heads.scores.new_empty(heads.scores.sizes()).bernoulli_(1 - call.dropout, generator);
        if (call.dropout < 1) heads.kept.div_(1 - call.dropout);
      }
      visit(heads);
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
  for_all_heads(*this, seed, [&](const Heads& heads) {
    at::Tensor sums = heads.scores.logsumexp(-1);
    sums.masked_fill_(sums.isneginf(), 0);  // A row that sees no key then has weights of zero.
    heads.part_of(log_sum_exp).copy_(sums);
    heads.part_of(output).copy_(heads.weights(sums).mul_(heads.kept).matmul(heads.value));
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
  for_all_heads(*this, seed, [&](const Heads& heads) {
    at::Tensor weights = heads.weights(heads.part_of(log_sum_exp));
    at::Tensor for_output = heads.part_of(gradient).to(wide).contiguous();
    at::Tensor row_means = for_output.mul(heads.part_of(output)).sum(-1, true);
    at::Tensor for_scores =
        for_output.matmul(heads.value.mT()).mul_(heads.kept).sub_(row_means).mul_(weights);
    heads.part_of(for_query).copy_(for_scores.matmul(heads.key).mul_(heads.scale));
    heads.shared_part_of(for_key).add_(heads.gather(for_scores.mT().matmul(heads.query)), heads.scale);
    heads.shared_part_of(for_value).add_(heads.gather(weights.mul_(heads.kept).mT().matmul(for_output)));
    if (wants_bias) heads.part_of(for_bias).copy_(for_scores);
  });
  return {for_query, for_key, for_value, wants_bias ? for_bias.sum_to_size(bias.sizes()) : for_bias};
}

}  // namespace rankwise
