// What every part shares: the device's identity, its one lock and its start-up.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/DispatchKey.h>

#include <mutex>

// Python calls these through ctypes, so they must not throw.
#define RANKWISE_EXPORT extern "C" __attribute__((visibility("default")))

namespace rankwise {

// Which of torch's devices this one is. Set from the profile before anything is registered, and then only
// read, so that one build serves every profile.
inline c10::DeviceType own_device_type = c10::DeviceType::PrivateUse1;
inline c10::DispatchKey own_dispatch_key = c10::DispatchKey::PrivateUse1;

constexpr int kMaxDevices = 127;
constexpr const char* kUnsupported = " is not supported on the virtual device; run this with --device cpu";

// For state that tensors may still need while the process exits.
template <class T>
T& immortal() {
  return *new T();
}

// Guards streams, allocations and access histories. Whoever holds it must not take Python's lock,
// release a tensor or wait for a peer. A function that takes a `const Lock&` needs it held.
inline std::mutex& state_mutex = immortal<std::mutex>();
struct Lock {
  std::lock_guard<std::mutex> guard{state_mutex};
};

int device_count();
size_t device_capacity();
c10::DeviceIndex current_device();
// The current device for a negative index. Throws if there is no such device.
c10::DeviceIndex resolve(c10::DeviceIndex index);
// Throws in a process that was forked after the device had been used.
void check_usable();

inline c10::Device device_at(c10::DeviceIndex index) { return {own_device_type, index}; }

}  // namespace rankwise
