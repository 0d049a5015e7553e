// Sends scaled_dot_product_attention to the kernel that an H100 would use.
#include <ATen/native/transformers/attention.h>
#include <ATen/native/transformers/sdp_utils_cpp.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/where.h>
#include <torch/headeronly/version.h>

#include "../../../_native/python_frames.h"
#include "../operators/aliases.h"
#include "../operators/boxed.h"
#include "fused.h"

extern "C" __attribute__((visibility("default"))) int PyObject_HasAttrString(PyOpaque*, const char*);

namespace rankwise {
namespace {

using Kernel = at::SDPBackend;
using Call = sdp::sdp_params;
using Mask = std::optional<at::Tensor>;

constexpr bool kEfficientTakesGroups = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14;
constexpr int64_t kAlignment = 8;

bool is_enabled(Kernel kernel) {
  at::Context& context = at::globalContext();
  return (kernel == Kernel::math && context.userEnabledMathSDP()) ||
         (kernel == Kernel::flash_attention && context.userEnabledFlashSDP()) ||
         (kernel == Kernel::efficient_attention && context.userEnabledMemEfficientSDP()) ||
         (kernel == Kernel::cudnn_attention && context.userEnabledCuDNNSDP());
}

// Anything else goes to the unfused kernel, whose errors say what is wrong.
bool can_be_fused(const Call& call) {
  const auto& [query, key, value, mask] = std::tie(call.query, call.key, call.value, call.attn_mask);
  for (const at::Tensor& tensor : {query, key, value}) {
    if (tensor.is_nested() || tensor.dim() != 4 || tensor.dtype() != query.dtype() ||
        tensor.device() != query.device() || TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(0))) {
      return false;
    }
  }
  if (mask &&
      (mask->device() != query.device() || mask->dim() > 4 ||
       (mask->dtype() != at::kBool && mask->dtype() != at::kFloat && mask->dtype() != query.dtype()))) {
    return false;
  }
  return query.is_floating_point() && query.sym_size(3) == key.sym_size(3) &&
         key.sym_size(2) == value.sym_size(2) && sdp::check_batch_size_and_num_heads_dense<true>(call, false);
}

// Whether the operator's arguments and results can express the call.
bool can_express(Kernel kernel, const Call& call) {
  switch (kernel) {
    case Kernel::flash_attention:
      return !call.attn_mask && call.query.sym_size(3) == call.value.sym_size(3) &&
             (!call.is_causal || call.query.sym_size(2) == call.key.sym_size(2));
    case Kernel::efficient_attention:
      return kEfficientTakesGroups || call.query.sym_size(1) == call.key.sym_size(1);
    case Kernel::cudnn_attention:
      return !call.attn_mask || (call.attn_mask->dim() >= 2 && sdp::check_attn_mask_shape(call, false));
    default:
      return false;
  }
}

bool has_gpu_kernel(Kernel kernel, const Call& call) {
  at::ScalarType dtype = call.query.scalar_type();
  bool is_half = dtype == at::kHalf || dtype == at::kBFloat16;
  c10::SymInt width = call.query.sym_size(3), value_width = call.value.sym_size(3);
  auto are_multiples_of = [&](int64_t step) { return width % step == 0 && value_width % step == 0; };
  if (kernel == Kernel::flash_attention)
    return is_half && width <= 256 && sdp::check_last_dim_stride_equals_1_dense<true>(call, false);
  if (!sdp::check_last_dim_stride_equals_1_dense<false>(call, false)) return false;
  if (kernel == Kernel::efficient_attention)
    return is_half ? are_multiples_of(8) : dtype == at::kFloat && are_multiples_of(4);
  return is_half && are_multiples_of(8) && width <= 256 && value_width <= 256 && call.key.sym_size(2) != 1 &&
         !at::globalContext().deterministicAlgorithms();
}

bool is_dtensor(const at::Tensor& tensor) {
  auto* object = reinterpret_cast<PyOpaque*>(tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj());
  if (!object || !tensor.key_set().has(c10::DispatchKey::Python)) return false;
  python::Gil gil;
  return PyObject_HasAttrString(object, "placements");
}

Kernel choose(const Call& call) {
  if (!can_be_fused(call)) return Kernel::math;
  std::optional<Kernel> nearest;
  // torch cannot shard all of the unfused kernel's steps.
  bool may_be_unfused = is_enabled(Kernel::math) && !is_dtensor(call.query);
  for (Kernel kernel : at::globalContext().sDPPriorityOrder()) {
    if (kernel == Kernel::math && may_be_unfused) return kernel;
    if (!is_enabled(kernel) || !can_express(kernel, call)) continue;
    if (has_gpu_kernel(kernel, call)) return kernel;
    if (!nearest) nearest = kernel;
  }
  if (!is_enabled(Kernel::math)) {
    TORCH_WARN_ONCE(
        "none of the attention kernels that are switched on takes these tensors on a GPU, which "
        "raises \"No available kernel\"; the virtual device runs the call all the same");
  }
  return nearest.value_or(Kernel::math);
}

at::Tensor padded_to_alignment(const at::Tensor& tensor) {
  c10::SymInt excess = tensor.sym_size(-1) % kAlignment;
  return excess == 0 ? tensor : at::constant_pad_nd_symint(tensor, {0, kAlignment - excess});
}

Mask additive(const Mask& mask, const at::Tensor& query) {
  if (!mask || mask->dtype() != at::kBool) return mask;
  return at::where(*mask, 0.0, mask->new_full({}, -INFINITY, query.scalar_type()));
}

at::Tensor attend_with(Kernel kernel, const Call& call, std::optional<double> scale) {
  const auto& [query, key, value] = std::tie(call.query, call.key, call.value);
  Mask bias = additive(call.attn_mask, query);
  bool is_training = sdp::input_requires_grad(call) || (bias && bias->requires_grad());
  if (kernel == Kernel::cudnn_attention) {
    return std::get<0>(at::_scaled_dot_product_cudnn_attention(query, key, value, bias, is_training,
                                                               call.dropout, call.is_causal, false, scale));
  }
  if (kernel == Kernel::efficient_attention) {
    if (bias)
      bias = bias->expand_symint({query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)});
    return std::get<0>(at::_scaled_dot_product_efficient_attention(query, key, value, bias, is_training,
                                                                   call.dropout, call.is_causal, scale));
  }
  at::Tensor output = std::get<0>(at::_scaled_dot_product_flash_attention(
      padded_to_alignment(query), padded_to_alignment(key), padded_to_alignment(value), call.dropout,
      call.is_causal, false, sdp::calculate_scale(query, scale).guard_float(__FILE__, __LINE__)));
  return output.sym_size(3) == query.sym_size(3) ? output : output.slice_symint(3, 0, query.sym_size(3));
}

Mask if_defined(const Mask& mask) { return mask && mask->defined() ? mask : std::nullopt; }

// torch's own composite reaches CUDA's operators only for "cuda", and has no hook for "xpu" in other builds.
at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const Mask& mask,
                  double dropout, bool is_causal, std::optional<double> scale, bool gqa) {
  Call call{query, key, value, if_defined(mask), dropout, is_causal, gqa};
  Kernel kernel = is_on_device(query) ? choose(call) : Kernel::math;
  if (kernel != Kernel::math) return attend_with(kernel, call, scale);
  return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, is_causal, scale, gqa);
}

int64_t tell_choice(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const Mask& mask,
                    double dropout, bool is_causal, std::optional<double>, bool gqa) {
  return static_cast<int64_t>(choose({query, key, value, if_defined(mask), dropout, is_causal, gqa}));
}

}  // namespace

void register_attention_choice() {
  std::vector<int64_t> order;
  for (Kernel kernel : {Kernel::cudnn_attention, Kernel::flash_attention, Kernel::efficient_attention,
                        Kernel::math, Kernel::overrideable}) {
    order.push_back(static_cast<int64_t>(kernel));
  }
  at::globalContext().setSDPPriorityOrder(order);
  library("aten", c10::DispatchKey::CompositeImplicitAutograd).impl("scaled_dot_product_attention", attend);
  library("aten").impl("_fused_sdp_choice", tell_choice);
  // In a build for CUDA, the composite would ask a driver.
  if (own_device_type == c10::kCUDA) at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(tell_choice);
}

}  // namespace rankwise
