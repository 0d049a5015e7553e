// The questions that torch asks of an accelerator outside the dispatcher.
#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>

#include "../core/allocator.h"
#include "../core/host_memory.h"
#include "generator.h"

namespace rankwise {
namespace {

// Pinned memory is not cached, so there is nothing to hold back, empty or count.
struct HostAllocator final : at::HostAllocator {
  c10::DataPtr allocate(size_t size) override { return pinned_allocator()->allocate(size); }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

template <class Interface>
struct CommonHooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  // The autograd engine asks this on the thread that called backward(), before its own threads take over.
  bool hasPrimaryContext(c10::DeviceIndex device) const override {
    if (device == 0) note_backward_call();
    return true;
  }
  c10::DeviceIndex deviceCount() const override { return static_cast<c10::DeviceIndex>(device_count()); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override { return new_generator(device); }
  bool isPinnedPtr(const void* address) const override { return is_pinned(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return at::getHostAllocator(own_device_type); }
  c10::Device getDeviceFromPtr(void* address) const override {
    Lock lock;
    for (const Block* block = first_block(lock); block; block = block->next) {
      if (Region(block->memory.get(), block->requested).contains(Region(address, 1)))
        return device_at(block->device());
    }
    return device_at(current_device());
  }
};

struct CudaHooks final : CommonHooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
};

struct XpuHooks final : CommonHooks<at::XPUHooksInterface> {
  bool hasXPU() const override { return true; }
  // torch asks SYCL, which knows nothing of a range that was imported into the driver.
  bool isPinnedPtr(const void* address) const override { return is_from_pinned_allocator(address); }
};

struct OutOfTreeHooks final : CommonHooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

// A build without the vendor has already made and cached an object that refuses everything.
template <class Hooks, class Interface>
void overwrite(const Interface& cached) {
  static_assert(sizeof(Hooks) == sizeof(Interface));
  new (const_cast<Interface*>(&cached)) Hooks;
}

void install_hooks() {
  if (own_device_type == c10::kCUDA) {
    overwrite<CudaHooks>(at::detail::getCUDAHooks());
  } else if (own_device_type == c10::kXPU) {
    overwrite<XpuHooks>(at::detail::getXPUHooks());
    // torch allows one accelerator, so a build for CUDA gets the hooks of a build without.
    overwrite<at::CUDAHooksInterface>(at::detail::getCUDAHooks());
  } else {
    at::RegisterPrivateUse1HooksInterface(new OutOfTreeHooks);
  }
}

}  // namespace

RANKWISE_EXPORT void rankwise_register_hooks() {
  at::setHostAllocator(own_device_type, &immortal<HostAllocator>(), /*priority=*/UINT8_MAX);
  install_hooks();
}

// Until this has run, torch says that no memory is pinned.
RANKWISE_EXPORT void rankwise_start_hooks() { at::globalContext().lazyInitDevice(own_device_type); }

}  // namespace rankwise
