// Helpers for kernels that take their arguments as a stack of IValues.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "../core/device.h"

namespace rankwise {

// Replaces each defined tensor in a tensor, or in a list of tensors or of optional tensors.
template <class Convert>
void map_tensors(c10::IValue& value, Convert&& convert) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = convert(value.toTensor());
  } else if (value.isList() && (value.isTensorList() || value.isOptionalTensorList())) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t index = 0; index < list.size(); ++index) {
      c10::IValue item = list.get(index);
      if (item.isTensor() && item.toTensor().defined()) list.set(index, convert(item.toTensor()));
    }
    value = std::move(list);
  }
}

template <class Visit>
void for_each_tensor(const c10::IValue& value, Visit&& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_each_tensor(item, visit);
  }
}

// Registrations last as long as the process.
inline torch::Library& library(const char* name_space, c10::DispatchKey key = own_dispatch_key) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

template <auto kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

// Defines `rankwise_virtual::<schema>`, by which Python hands over what ctypes cannot.
template <c10::BoxedKernel::BoxedKernelFunction* kernel>
void define_for_python(const char* schema) {
  auto* fragment =
      new torch::Library(torch::Library::FRAGMENT, "rankwise_virtual", std::nullopt, __FILE__, __LINE__);
  fragment->def(schema, boxed<kernel>());
}

}  // namespace rankwise
