// Sparse and nested tensors are made of strided ones, and change device by changing those.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace rankwise {

using ConvertPart = c10::function_ref<at::Tensor(const at::Tensor&)>;

inline bool has_parts(const at::Tensor& tensor) {
  return tensor.layout() != at::kStrided || tensor.is_nested();
}

// A tensor like `source` on `device`, made of its converted parts.
at::Tensor convert_parts(const at::Tensor& source, c10::Device device, ConvertPart convert);
// Gives `target` the shape and the converted parts of `source`.
void assign_parts(const at::Tensor& target, const at::Tensor& source, ConvertPart convert);

}  // namespace rankwise
