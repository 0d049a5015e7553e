#include "rules.h"

#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/arange.h>

#include "contents.h"

namespace rankwise {
namespace {

bool is_named(const Plan& plan, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), plan.name) != names.end();
}

bool is_mask(const c10::IValue& index) {
  if (!index.isTensor() || !index.toTensor().defined()) return false;
  return index.toTensor().scalar_type() == at::kBool || index.toTensor().scalar_type() == at::kByte;
}

bool reads_by_mask(const Plan& plan, Values arguments) {
  if (!is_named(plan, {"index", "_unsafe_index"})) return false;
  Values indices = arguments[1].toListRef();
  return std::any_of(indices.begin(), indices.end(), is_mask);
}

int64_t count_selected(const at::Tensor& mask, bool is_on_device) {
  if (contents_of(*mask.unsafeGetTensorImpl(), is_on_device) == Contents::kHollow) return mask.numel();
  return mask.count_nonzero().item<int64_t>();
}

// Each mask gives way to the positions that it selects, one list for each of its dimensions.
ShapesPtr shapes_of_masked_read(const c10::OperatorHandle& op, const Plan& plan, Values arguments,
                                bool is_on_device) {
  c10::List<std::optional<at::Tensor>> positions;
  for (const c10::IValue& index : arguments[1].toListRef()) {
    if (!is_mask(index)) {
      positions.push_back(index.toOptional<at::Tensor>());
      continue;
    }
    at::Tensor selected = meta_tensor({count_selected(index.toTensor(), is_on_device)}, at::kLong);
    for (int64_t dim = 0; dim < index.toTensor().dim(); ++dim) positions.push_back(selected);
  }
  return std::make_shared<Shapes>(Shapes{shapes_of(op, plan, {arguments[0], positions})->results, {}});
}

std::vector<c10::IValue> results_by_rule(const Plan& plan, Values arguments, bool is_on_device) {
  const at::Tensor& self = arguments[0].toTensor();
  if (is_named(plan, {"equal"})) return {self.sizes() == arguments[1].toTensor().sizes()};
  if (is_named(plan, {"nonzero"})) return {meta_tensor({self.numel(), self.dim()}, at::kLong)};
  if (is_named(plan, {"repeat_interleave"})) return {meta_tensor({self.numel()}, self.scalar_type())};
  if (is_named(plan, {"masked_select"})) {
    const at::Tensor& mask = arguments[1].toTensor();
    at::Tensor whole = mask.expand(at::infer_size(self.sizes(), mask.sizes()));
    return {meta_tensor({count_selected(whole, is_on_device)}, self.scalar_type())};
  }
  if (is_named(plan, {"bincount"})) {
    at::Tensor weights = arguments[1].toOptional<at::Tensor>().value_or(at::Tensor());
    at::ScalarType dtype = weights.defined() ? weights.scalar_type() : at::kLong;
    return {meta_tensor({std::max<int64_t>(arguments[2].toInt(), 1)}, dtype)};
  }
  TORCH_CHECK_NOT_IMPLEMENTED(is_named(plan, {"_unique", "_unique2", "unique_consecutive"}),
                              "the size of what ", plan.name,
                              " returns depends on values that a dry run does not have");
  std::vector<c10::IValue> results{meta_tensor({self.numel()}, self.scalar_type()),
                                   meta_tensor(self.sizes(), at::kLong),
                                   meta_tensor({self.numel()}, at::kLong)};
  results.resize(plan.result_count);
  return results;
}

// The rows take the positions in turn, so that each position is picked equally often.
void pick_evenly(const c10::OperatorHandle& op, const Plan& plan, Values arguments,
                 const at::Tensor& picked) {
  const at::Tensor& scores = arguments[0].toTensor();
  std::optional<int> dim_at = op.schema().argumentIndexWithName("dim");
  if (scores.dim() == 0 || (dim_at && arguments[*dim_at].isNone())) return;
  int64_t dim = at::maybe_wrap_dim(dim_at ? arguments[*dim_at].toInt() : -1, scores.dim());
  at::Tensor rows = picked.dim() == scores.dim() ? picked.movedim(dim, -1) : picked.unsqueeze(-1);
  at::Tensor turns = at::arange(rows.numel(), at::kLong);
  // A sorted row has every position, and a router takes its first few.
  if (is_named(plan, {"sort"})) turns += turns.floor_divide(scores.size(dim));
  rows.copy_(turns.remainder_(scores.size(dim)).view(rows.sizes()));
}

void count_evenly(int64_t total, const at::Tensor& counts) {
  counts.fill_(total / counts.numel());
  counts.narrow(0, 0, total % counts.numel()).add_(1);
}

}  // namespace

bool is_sized_by_values(const c10::OperatorHandle& op, const Plan& plan, Values arguments) {
  if (takes_indices(plan.name)) return reads_by_mask(plan, arguments);
  if (is_named(plan, {"repeat_interleave"})) return arguments[1].isNone();
  return is_named(plan, {"equal", "_unique"}) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && plan.qualified_name.starts_with("aten::"));
}

ShapesPtr shapes_by_rule(const c10::OperatorHandle& op, const Plan& plan, Values arguments,
                         bool is_on_device) {
  if (takes_indices(plan.name)) return shapes_of_masked_read(op, plan, arguments, is_on_device);
  TORCH_CHECK_NOT_IMPLEMENTED(!op.schema().is_mutable(), "a dry run cannot tell the size of out= in ",
                              plan.name);
  return std::make_shared<Shapes>(Shapes{results_by_rule(plan, arguments, is_on_device), {}});
}

bool picks_positions(const Plan& plan) {
  if (is_named(plan, {"max", "min"})) return plan.result_count == 2;
  return is_named(plan, {"topk", "sort", "argmax", "argmin", "multinomial"});
}

// One is safe to divide by and to take the logarithm of.
void make_up_numbers(const at::Tensor& result) {
  at::ScalarType dtype = result.scalar_type();
  bool is_number = c10::isFloatingType(dtype) || c10::isIntegralType(dtype, /*includeBool=*/false);
  if (is_number && result.storage().nbytes() < kSmallestMapping) result.fill_(1);
  mark_unknown(*result.unsafeGetTensorImpl());
}

void make_up(const c10::OperatorHandle& op, const Plan& plan, Values arguments, const at::Tensor& result) {
  if (result.numel() == 0) return;
  at::ScalarType dtype = result.scalar_type();
  bool is_small = result.storage().nbytes() < kSmallestMapping;
  if (picks_positions(plan) && dtype == at::kLong && is_worth_computing(result.nbytes(), dtype, true)) {
    pick_evenly(op, plan, arguments, result);
  } else if (is_small && is_named(plan, {"bincount", "histc"})) {
    count_evenly(arguments[0].toTensor().numel(), result);
  } else if (is_small && is_named(plan, {"all", "any"})) {
    // A program asks whether all is well, or whether anything is wrong.
    result.fill_(is_named(plan, {"all"}));
  } else {
    return make_up_numbers(result);
  }
  set_contents(result.storage().data(), Contents::kMadeUp);
}

}  // namespace rankwise
