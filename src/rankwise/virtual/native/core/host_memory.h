// Pinned host memory, and the host memory that CPU kernels allocate for the device.
#pragma once

#include <c10/core/Allocator.h>

#include "device.h"
#include "python_stack.h"

namespace rankwise {

void register_host_allocators();
// Its deleter must also free what the present one has given out.
void replace_host_allocator(c10::Allocator* allocator);
c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);
// Not so for a range that the program has registered.
bool is_from_pinned_allocator(const void* address);
// The size of the whole pages that the pinned allocator gave out at this address, or zero.
size_t pinned_pages_at(const void* address);

// While one lives, this thread's CPU operators are doing the device's work and not the user's.
class DeviceWork {
 public:
  DeviceWork();
  ~DeviceWork();
  static bool is_running();

 private:
  bool was_running_;
};

// While one lives, the larger buffers that this thread's CPU kernel allocates count as device memory.
class KernelMemory {
 public:
  KernelMemory(c10::DeviceIndex device, Site site);
  ~KernelMemory();
  // The block that counts the memory at `address`, if any. It does not own that memory yet.
  static c10::DataPtr take(const void* address);
  c10::DataPtr allocate(size_t size, c10::Allocator& host);

 private:
  c10::DeviceIndex device_;
  Site site_;
  KernelMemory* outer_;
  std::vector<c10::DataPtr> counted_;
};

}  // namespace rankwise
