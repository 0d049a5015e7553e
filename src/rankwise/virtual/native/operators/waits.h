// Where CUDA's kernels make the host wait for the stream, because it needs a value or a size at once.
#pragma once

#include "boxed.h"

namespace rankwise {

enum class Wait {
  kNever,
  kBefore,  // For a size. The kernel that writes the result is queued afterwards.
  kAfter,
};

// A rule looks at the arguments of one call.
using WaitRule = Wait (*)(c10::ArrayRef<c10::IValue> arguments);
WaitRule wait_rule_of(const c10::OperatorHandle& op, std::string_view name);

bool takes_indices(std::string_view name);

// For `x[index] = 0`, torch keeps the number on the host if x is on CUDA, and else makes a device tensor of
// it with `scalar_tensor`. That one is noted here, so that the call is judged as CUDA's.
void note_python_number(const at::Tensor& tensor);

}  // namespace rankwise
