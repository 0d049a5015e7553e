// Pinned host memory, and the host memory that CPU kernels allocate for the device.
#pragma once

#include <c10/core/Allocator.h>

#include "device.h"

namespace rankwise {

void register_host_allocators();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

// While one lives, this thread's CPU operators are doing the device's work and not the user's.
class DeviceWork {
 public:
  explicit DeviceWork(c10::DeviceIndex device);
  ~DeviceWork();
  static bool is_running();

 private:
  c10::DeviceIndex outer_;
};

}  // namespace rankwise
