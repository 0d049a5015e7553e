#include "dtypes.h"

#include "../core/profile.h"
#include "aliases.h"

namespace rankwise {
namespace {

bool lacks_any_dtype() {
  static const bool lacks = !profile::values_of("missing_dtypes").empty();
  return lacks;
}

void check_dtype(c10::ScalarType dtype, const char* op) {
  if (!profile::lists("missing_dtypes", dtype)) return;
  std::string name(c10::getDtypeNames(dtype).first);
  // Programs and logs know SYCL's words for it.
  bool is_aspect = own_device_type == c10::kXPU && c10::toRealValueType(dtype) == at::kDouble;
  TORCH_CHECK(!is_aspect, "Required aspect fp64 is not supported on the device (", op, " in ", name, ")");
  TORCH_CHECK(false, name, " is not supported on ", profile::text("kind"), " (in ", op, ")");
}

}  // namespace

void check_dtypes(const c10::OperatorHandle& op, const Plan& plan, c10::ArrayRef<c10::IValue> arguments) {
  if (!lacks_any_dtype() || plan.qualified_name == "aten::_local_scalar_dense") return;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if (is_on_device(tensor)) check_dtype(tensor.scalar_type(), plan.name);
    });
  }
  std::optional<int> asked = op.schema().argumentIndexWithName("dtype");
  if (asked && arguments[*asked].isInt()) check_dtype(arguments[*asked].toScalarType(), plan.name);
}

// To or from the host, the host converts.
void check_dtypes_of_copy(const at::Tensor& target, const at::Tensor& source) {
  if (!lacks_any_dtype() || !is_on_device(target) || !is_on_device(source)) return;
  if (target.scalar_type() == source.scalar_type()) return;
  check_dtype(target.scalar_type(), "copy_");
  check_dtype(source.scalar_type(), "copy_");
}

}  // namespace rankwise
