// What an operator returns, worked out without its values.
#pragma once

#include "../operators/plan.h"

namespace rankwise {

using Values = c10::ArrayRef<c10::IValue>;

// Its tensors are on the meta device.
struct Shapes {
  std::vector<c10::IValue> results;
  // The arguments' tensors as the call leaves them, in the order of for_each_tensor.
  std::vector<at::Tensor> arguments;
};
using ShapesPtr = std::shared_ptr<const Shapes>;

at::Tensor meta_tensor(at::IntArrayRef sizes, at::ScalarType dtype);
// By the operator's meta kernel, which is asked once for each set of shapes. Throws what that kernel throws.
ShapesPtr shapes_of(const c10::OperatorHandle& op, const Plan& plan, Values arguments);

}  // namespace rankwise
