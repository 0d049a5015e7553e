#include "waits.h"

#include <cmath>
#include <map>

namespace rankwise {
namespace {

using WaitArguments = c10::ArrayRef<c10::IValue>;

thread_local std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> last_number;

bool is_host_number(const at::Tensor& value) {
  if (value.numel() != 1) return false;
  if (value.is_cpu()) return true;
  return last_number && value.has_storage() &&
         last_number->_unsafe_get_target() == value.storage().unsafeGetStorageImpl();
}

struct Indices {
  int count = 0;
  int device_masks = 0;
  int host_positions = 0;

  explicit Indices(const c10::IValue& list) {
    for_each_tensor(list, [&](const at::Tensor& index) {
      bool is_mask = index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
      ++count;
      device_masks += is_mask && !index.is_cpu();
      host_positions += !is_mask && index.is_cpu() && index.numel() > 0;
    });
  }
};

// See expandTensors in torch's IndexingUtils.h. A device mask goes through nonzero, and positions on the host
// through a blocking copy. A mask on the host is expanded there, and copied without blocking.
Wait wait_to_read(WaitArguments arguments) {
  Indices indices(arguments[1]);
  return indices.device_masks || indices.host_positions ? Wait::kBefore : Wait::kNever;
}

// See canDispatchToMaskedFill in TensorAdvancedIndexingUtils.h. A host number under one device mask is a
// plain fill. With any other index it is sent to the device by a blocking copy.
Wait wait_to_write(WaitArguments arguments) {
  if (!is_host_number(arguments[2].toTensor())) return wait_to_read(arguments);
  Indices indices(arguments[1]);
  bool accumulates = arguments[3].toBool();
  return !accumulates && indices.count == 1 && indices.device_masks == 1 ? Wait::kNever : Wait::kBefore;
}

// See repeat_interleave_common in Repeat.h.
Wait wait_without_output_size(WaitArguments arguments) {
  return arguments[1].isNone() ? Wait::kBefore : Wait::kNever;
}

// The kernel takes a number, so a value that is on the device goes through item().
Wait wait_for_device_value(WaitArguments arguments) {
  return arguments.back().isTensor() && !arguments.back().toTensor().is_cpu() ? Wait::kBefore : Wait::kNever;
}

// The least of a tensor of deviations is checked on the host.
Wait wait_to_check_deviations(WaitArguments arguments) {
  return arguments[1].isTensor() && arguments[1].toTensor().numel() > 0 ? Wait::kBefore : Wait::kNever;
}

// With no range given, the host reads the least and the greatest value.
Wait wait_without_range(WaitArguments arguments) {
  return arguments[2].toScalar().toDouble() == arguments[3].toScalar().toDouble() ? Wait::kBefore
                                                                                  : Wait::kNever;
}

// See isin_Tensor_Tensor_out in TensorCompare.cpp. Many test elements are sorted, after unique().
Wait wait_to_sort(WaitArguments arguments) {
  if (!arguments[0].isTensor() || !arguments[1].isTensor() || arguments[2].toBool()) return Wait::kNever;
  auto elements = static_cast<double>(arguments[0].toTensor().numel());
  auto few = static_cast<int64_t>(10 * std::pow(elements, 0.145));
  return elements > 0 && arguments[1].toTensor().numel() >= few ? Wait::kBefore : Wait::kNever;
}

Wait wait_for_equal_shapes(WaitArguments arguments) {
  return arguments[0].toTensor().sizes() == arguments[1].toTensor().sizes() ? Wait::kAfter : Wait::kNever;
}

Wait wait_unless_empty(WaitArguments arguments) {
  return arguments[0].toTensor().numel() > 0 ? Wait::kBefore : Wait::kNever;
}

// No tag tells of these waits. benchmarks/gpu/operators.py shows them on a real GPU.
const std::map<std::string_view, WaitRule> kUntaggedWaits = {
    {"masked_fill_", wait_for_device_value},
    {"index_fill_", wait_for_device_value},
    {"normal", wait_to_check_deviations},
    {"histc", wait_without_range},
    {"isin", wait_to_sort},
    {"equal", wait_for_equal_shapes},
    {"_linalg_eigh", wait_unless_empty},
    {"_linalg_eigvals", wait_unless_empty},
    {"_linalg_svd", wait_unless_empty},
    {"_to_sparse", wait_unless_empty},
    {"cholesky", wait_unless_empty},
    {"linalg_eig", wait_unless_empty},
    {"linalg_eigvals", wait_unless_empty},
    {"linalg_ldl_solve", wait_unless_empty},
    {"linalg_matrix_exp", wait_unless_empty},
};

template <Wait wait>
Wait always(WaitArguments) {
  return wait;
}

}  // namespace

bool takes_indices(std::string_view name) {
  return name == "index" || name == "_unsafe_index" || name == "index_put_" || name == "_index_put_impl_";
}

WaitRule wait_rule_of(const c10::OperatorHandle& op, std::string_view name) {
  if (takes_indices(name)) return name.ends_with("index") ? wait_to_read : wait_to_write;
  if (name == "repeat_interleave") return wait_without_output_size;
  if (name == "masked_select") return always<Wait::kBefore>;
  if (auto found = kUntaggedWaits.find(name); found != kUntaggedWaits.end()) return found->second;
  bool is_data_dependent =
      op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
  return is_data_dependent || name == "_unique" ? always<Wait::kAfter> : always<Wait::kNever>;
}

void note_python_number(const at::Tensor& tensor) { last_number = tensor.storage().getWeakStorageImpl(); }

}  // namespace rankwise
