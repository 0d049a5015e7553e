// Runs a CPU kernel in a dry run, or only gives its results their shapes.
#pragma once

#include "../operators/boxed.h"

namespace rankwise {

// The stack holds host tensors. `is_on_device` says that they are aliases of the device's.
void run_dry(const c10::OperatorHandle& op, torch::jit::Stack* stack, bool is_on_device);

}  // namespace rankwise
