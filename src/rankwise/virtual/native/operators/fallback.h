// Runs an operator's CPU kernel on device tensors.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "../core/host_memory.h"
#include "boxed.h"

namespace rankwise {

// The CPU's counterpart of the key that a kernel of the device was called for.
c10::DispatchKey cpu_key_for(c10::DispatchKeySet keys);
void run_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);
void run_copy(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// While one lives, CPU operators are hidden from autograd, autocast, dispatch modes and the host checker.
class KernelScope {
  DeviceWork work_;
  c10::impl::ExcludeDispatchKeyGuard hidden_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset | c10::python_ks};
};

}  // namespace rankwise
