// The dtypes that the profile says the device cannot compute in, as an Arc card cannot in float64.
#pragma once

#include "plan.h"

namespace rankwise {

// Such a tensor can still be made, viewed, copied as it is and read, since none of that runs a kernel.
void check_dtypes(const c10::OperatorHandle& op, const Plan& plan, c10::ArrayRef<c10::IValue> arguments);
void check_dtypes_of_copy(const at::Tensor& target, const at::Tensor& source);

}  // namespace rankwise
