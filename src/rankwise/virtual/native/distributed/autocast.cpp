// CUDA's autocast rules for the device.
#include <ATen/autocast_mode.h>

#include "../operators/aliases.h"
#include "../operators/boxed.h"

namespace rankwise {
namespace {

using at::autocast::CastPolicy;

constexpr auto kAutocastKey = c10::DispatchKey::AutocastPrivateUse1;

bool is_castable(const at::Tensor& tensor) {
  return is_on_device(tensor) && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

void cast_all(c10::IValue* begin, c10::IValue* end, at::ScalarType type) {
  for (c10::IValue* value = begin; value != end; ++value) {
    map_tensors(*value, [&](const at::Tensor& tensor) {
      return at::autocast::cached_cast(type, tensor, own_device_type);
    });
  }
}

at::ScalarType widest_type(c10::IValue* begin, c10::IValue* end) {
  at::ScalarType type = at::autocast::get_autocast_dtype(own_device_type);
  for (c10::IValue* value = begin; value != end; ++value) {
    for_each_tensor(*value, [&](const at::Tensor& tensor) {
      type = at::autocast::prioritize(type, tensor, own_device_type);
    });
  }
  return type;
}

template <CastPolicy policy>
void run_autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocastKey);
  const auto& arguments = op.schema().arguments();
  c10::IValue* end = stack->data() + stack->size();
  c10::IValue* begin = end - arguments.size();
  if (policy == CastPolicy::lower_precision_fp)
    cast_all(begin, end, at::autocast::get_autocast_dtype(own_device_type));
  if (policy == CastPolicy::fp32) cast_all(begin, end, at::kFloat);
  if (policy == CastPolicy::promote) cast_all(begin, end, widest_type(begin, end));
  if (policy == CastPolicy::fp32_set_opt_dtype && is_castable(begin->toTensor())) {
    c10::IValue& dtype = begin[op.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone()) dtype = at::kFloat;
  }
  op.callBoxed(stack);
}

void refuse_cross_entropy(const c10::OperatorHandle&, torch::jit::Stack*) {
  TORCH_CHECK(false, "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast, ",
              "on the virtual device as on CUDA. Use binary_cross_entropy_with_logits or BCEWithLogitsLoss.");
}

template <CastPolicy policy>
void register_policy(torch::Library& aten, std::initializer_list<const char*> operators) {
  for (std::string name : operators) {
    if (size_t comma = name.find(", "); comma != name.npos) name.replace(comma, 2, ".");
    aten.impl(name.c_str(), boxed<run_autocast<policy>>());
  }
}

}  // namespace

RANKWISE_EXPORT void rankwise_register_autocast() {
  if (own_device_type != c10::kPrivateUse1) return;  // Every build of torch has CUDA's rules and XPU's.
  library("_", kAutocastKey).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = library("aten", kAutocastKey);
#define RANKWISE_NAME(...) #__VA_ARGS__,
  register_policy<CastPolicy::lower_precision_fp>(aten, {AT_FORALL_LOWER_PRECISION_FP(RANKWISE_NAME)});
  register_policy<CastPolicy::fp32>(aten,
                                    {AT_FORALL_FP32(RANKWISE_NAME) "norm.Scalar", "norm.ScalarOpt_dim"});
  register_policy<CastPolicy::fp32_set_opt_dtype>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(RANKWISE_NAME)});
  register_policy<CastPolicy::promote>(aten, {AT_FORALL_PROMOTE(RANKWISE_NAME)});
#undef RANKWISE_NAME
  aten.impl("binary_cross_entropy", boxed<refuse_cross_entropy>());
}

}  // namespace rankwise
