// The one computation behind all three of CUDA's fused attention operators, on host tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

namespace rankwise {

// Tensors are [batch, heads, length, width]. The key and the value may have fewer heads than the query.
struct Attention {
  at::Tensor query, key, value;
  at::Tensor bias;  // Undefined for none.
  double dropout;
  bool is_causal;
  std::optional<double> scale;
  // Flash attention lines the last query up with the last key. The others line up the first ones.
  bool aligns_ends = false;

  // The output, and the logarithm of each row's sum of exponentials. `seed` decides what is dropped.
  std::pair<at::Tensor, at::Tensor> forward(int64_t seed) const;
  // For the query, the key, the value and, if wanted, the bias.
  std::array<at::Tensor, 4> backward(const at::Tensor& gradient, const at::Tensor& output,
                                     const at::Tensor& log_sum_exp, int64_t seed, bool wants_bias) const;
};

}  // namespace rankwise
