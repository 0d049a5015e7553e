#include "plan.h"

#include <set>

namespace rankwise {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// Filled before the device is registered, from _torch/device/operator_table.py.
auto& device_checked_operators = immortal<std::set<std::string>>();

// The host tensors that CUDA's kernels accept too.
bool may_be_on_host(std::string_view op, std::string_view argument) {
  return (takes_indices(op) && argument == "indices") ||
         (op.starts_with("_ctc_loss") && argument.ends_with("_lengths")) ||
         (op.starts_with("_nested_") && (argument.find("nested_") != argument.npos || argument == "offsets"));
}

// torch's table leaves the check to these kernels, and they refuse. See benchmarks/gpu/operators.py.
bool kernel_refuses_host_scalar(std::string_view op, std::string_view argument) {
  if (op.ends_with("_")) op.remove_suffix(1);
  return is_among(op, {"addcdiv", "binary_cross_entropy", "mse_loss", "smooth_l1_loss"}) ||
         (op == "addcmul" && argument != "tensor2") || (op == "lerp" && argument != "weight") ||
         (op == "masked_fill" && argument == "mask");
}

Extent extent_of(std::string_view op, std::string_view argument) {
  bool is_selective = takes_indices(op) ||
                      is_among(op, {"gather", "index_add_", "index_copy_", "index_fill_", "index_reduce_",
                                    "index_select", "masked_fill_", "masked_scatter_", "masked_select",
                                    "put_", "scatter_", "scatter_add_", "scatter_reduce_", "take"});
  return is_selective && argument == "self" ? Extent::kSomeElements : Extent::kWhole;
}

Plan make_plan(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  Plan plan{schema.name(), display_name(schema.name()), {}, schema.returns().size()};
  bool checks_devices = device_checked_operators.contains(c10::toString(op.operator_name()));
  for (const c10::Argument& argument : schema.arguments()) {
    const c10::TypePtr& type = argument.type();
    bool is_optional = type->kind() == c10::TypeKind::OptionalType;
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    plan.arguments.push_back({
        .is_written = is_written,
        .is_running_statistic = is_among(argument.name(), {"running_mean", "running_var"}),
        .is_generator = (is_optional ? type->containedType(0) : type)->kind() == c10::TypeKind::GeneratorType,
        .may_be_on_host = may_be_on_host(plan.name, argument.name()),
        // CUDA's check passes over arguments that are given only by keyword.
        .may_be_host_scalar = !is_written && (!checks_devices || argument.kwarg_only()) &&
                              !kernel_refuses_host_scalar(plan.name, argument.name()),
        .extent = extent_of(plan.name, argument.name()),
    });
  }
  plan.wait_rule = wait_rule_of(op, plan.name);
  std::string_view name = plan.name;
  plan.is_attention = name.starts_with("_scaled_dot_product_") || name.starts_with("flex_attention");
  // GPUs have kernels for these that need none of the CPU's copies.
  plan.counts_temporaries =
      !plan.is_attention &&
      !is_among(plan.name, {"_chunk_cat", "convolution", "_convolution", "convolution_backward"});
  return plan;
}

}  // namespace

const char* display_name(std::string_view qualified_name) {
  static auto& names = immortal<std::set<std::string, std::less<>>>();
  for (std::string_view prefix : {"aten::", "rankwise_virtual::"}) {
    if (qualified_name.starts_with(prefix)) qualified_name.remove_prefix(prefix.size());
  }
  Lock lock;
  return names.emplace(qualified_name).first->c_str();
}

RANKWISE_EXPORT void rankwise_set_device_checked_operators(const char* const* names, int count) {
  device_checked_operators.insert(names, names + count);
}

const Plan& plan_for(const c10::OperatorHandle& op) {
  thread_local std::unordered_map<const c10::FunctionSchema*, Plan> plans;
  const c10::FunctionSchema& schema = op.schema();
  auto found = plans.find(&schema);
  // A custom operator can be redefined at the same address; torch's own never are.
  if (found != plans.end() && found->second.qualified_name == schema.name() &&
      schema.name().starts_with("aten::")) {
    return found->second;
  }
  return plans.insert_or_assign(&schema, make_plan(op)).first->second;
}

}  // namespace rankwise
