#include "shapes.h"

#include <ATen/EmptyTensor.h>

#include "../operators/fallback.h"

namespace rankwise {
namespace {

// A program whose shapes never repeat must not fill the machine with them.
constexpr size_t kMostKnownShapes = 50'000;

auto& known_shapes = immortal<std::unordered_map<std::string, ShapesPtr>>();
auto& known_shapes_mutex = immortal<std::mutex>();

template <class... Parts>
void spell(std::string& key, Parts... parts) {
  (key.append(reinterpret_cast<const char*>(&parts), sizeof parts), ...);
}

void spell_value(std::string& key, const c10::IValue& value, bool do_reals_matter) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    spell(key, 't', tensor.scalar_type(), tensor.unsafeGetTensorImpl()->is_wrapped_number(), tensor.dim());
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) spell(key, tensor.size(dim), tensor.stride(dim));
  } else if (value.isList()) {
    spell(key, 'l', value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) spell_value(key, item, do_reals_matter);
  } else if (value.isInt()) {
    spell(key, 'i', value.toInt());
  } else if (value.isDouble()) {
    spell(key, 'd', do_reals_matter ? value.toDouble() : 0.0);
  } else if (value.isBool()) {
    spell(key, 'b', value.toBool());
  } else if (value.isString()) {
    key.append("s").append(value.toStringRef()).push_back('\0');
  } else {
    key.push_back(value.isNone() ? 'n' : '?');
  }
}

Shapes ask_meta_kernel(const c10::OperatorHandle& op, const Plan& plan, Values arguments) {
  Shapes shapes{arguments.vec(), {}};
  for (size_t index = 0; index < arguments.size(); ++index) {
    c10::IValue& value = shapes.results[index];
    if (plan.arguments[index].is_generator) value = c10::IValue();
    if (value.isDevice()) value = c10::Device(c10::kMeta);
    map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return shapes.arguments.emplace_back(tensor);
      return shapes.arguments.emplace_back(
          at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type()));
    });
  }
  KernelScope scope;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &shapes.results);
  return shapes;
}

}  // namespace

at::Tensor meta_tensor(at::IntArrayRef sizes, at::ScalarType dtype) {
  return at::detail::empty_meta(sizes, dtype);
}

ShapesPtr shapes_of(const c10::OperatorHandle& op, const Plan& plan, Values arguments) {
  std::string key = plan.qualified_name + '.' + op.schema().overload_name() + '\0';
  // A learning rate changes at every step, and changes no shape.
  bool is_in_place = !arguments.empty() && plan.arguments[0].is_written;
  for (const c10::IValue& value : arguments) spell_value(key, value, !is_in_place);
  {
    std::lock_guard guard(known_shapes_mutex);
    if (auto found = known_shapes.find(key); found != known_shapes.end()) return found->second;
  }
  // The kernel may be Python's, so no lock is held while it runs or while its tensors are released.
  ShapesPtr shapes = std::make_shared<Shapes>(ask_meta_kernel(op, plan, arguments));
  std::lock_guard guard(known_shapes_mutex);
  if (known_shapes.size() < kMostKnownShapes) known_shapes.emplace(std::move(key), shapes);
  return shapes;
}

}  // namespace rankwise
