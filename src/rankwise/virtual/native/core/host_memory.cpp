#include "host_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "../dry/contents.h"
#include "allocator.h"
#include "tripwire.h"

namespace rankwise {
namespace {

// Smaller outputs are counted when the kernel returns, and smaller temporaries never.
constexpr size_t kSmallestCounted = 64 << 10;

thread_local bool is_device_working = false;
thread_local KernelMemory* kernel_memory = nullptr;
c10::Allocator* host_allocator = nullptr;

struct PinnedRange {
  size_t size;
  bool is_registered;
};
auto& pinned_ranges = immortal<std::map<uintptr_t, PinnedRange>>();

bool overlaps_pinned(uintptr_t begin, size_t size, const Lock&) {
  auto after = pinned_ranges.lower_bound(begin + size);
  if (after == pinned_ranges.begin()) return false;
  auto& [start, range] = *std::prev(after);
  return begin < start + range.size;
}

void free_pinned(void* memory) {
  lift_tripwire(memory);
  {
    Lock lock;
    pinned_ranges.erase(reinterpret_cast<uintptr_t>(memory));
  }
  is_dry() ? free_dry(memory) : std::free(memory);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, c10::kCPU};
    check_usable();
    // Whole pages, so that a tripwire covers nothing else.
    size_t page = getpagesize();
    size = (size + page - 1) / page * page;
    void* memory = is_dry() ? map_unwritten(size) : std::aligned_alloc(page, size);
    TORCH_CHECK(memory, "can't allocate memory: you tried to allocate ", size, " bytes of pinned memory");
    Lock lock;
    pinned_ranges[reinterpret_cast<uintptr_t>(memory)] = {size, false};
    return {memory, memory, free_pinned, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

void free_counted(void* address) {
  KernelMemory::take(address);
  host_allocator->raw_deallocate(address);
}

struct CountingCpuAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    bool counts = size >= kSmallestCounted && kernel_memory && is_device_working;
    return counts ? kernel_memory->allocate(size, *host_allocator) : host_allocator->allocate(size);
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_counted; }
  bool is_simple_data_ptr(const c10::DataPtr& pointer) const override {
    return host_allocator->is_simple_data_ptr(pointer);
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    host_allocator->copy_data(target, source, size);
  }
};

}  // namespace

void register_host_allocators() {
  host_allocator = c10::GetCPUAllocator();
  if (host_allocator->raw_deleter()) c10::SetCPUAllocator(&immortal<CountingCpuAllocator>());
}

void replace_host_allocator(c10::Allocator* allocator) { host_allocator = allocator; }

c10::Allocator* pinned_allocator() {
  static auto& allocator = immortal<PinnedAllocator>();
  return &allocator;
}

bool is_pinned(const void* address) {
  Lock lock;
  return overlaps_pinned(reinterpret_cast<uintptr_t>(address), 1, lock);
}

bool is_from_pinned_allocator(const void* address) {
  Lock lock;
  auto byte = reinterpret_cast<uintptr_t>(address);
  return overlaps_pinned(byte, 1, lock) && !std::prev(pinned_ranges.upper_bound(byte))->second.is_registered;
}

size_t pinned_pages_at(const void* address) {
  Lock lock;
  auto found = pinned_ranges.find(reinterpret_cast<uintptr_t>(address));
  return found == pinned_ranges.end() || found->second.is_registered ? 0 : found->second.size;
}

DeviceWork::DeviceWork() : was_running_(std::exchange(is_device_working, true)) {}

DeviceWork::~DeviceWork() { is_device_working = was_running_; }

bool DeviceWork::is_running() { return is_device_working; }

KernelMemory::KernelMemory(c10::DeviceIndex device, Site site)
    : device_(device), site_(site), outer_(std::exchange(kernel_memory, this)) {}

KernelMemory::~KernelMemory() { kernel_memory = outer_; }

c10::DataPtr KernelMemory::allocate(size_t size, c10::Allocator& host) {
  auto raw_allocate = [&](size_t bytes) { return host.raw_allocate(bytes); };
  void* address = allocate_on_host(size, device_, raw_allocate, host.raw_deleter());
  c10::DataPtr memory(address, address, free_counted, c10::kCPU);
  counted_.push_back(adopt({address, c10::kCPU}, size, device_, site_));
  return memory;
}

c10::DataPtr KernelMemory::take(const void* address) {
  if (!kernel_memory) return {};
  auto& counted = kernel_memory->counted_;
  auto found =
      std::find_if(counted.begin(), counted.end(), [&](const auto& block) { return block.get() == address; });
  if (found == counted.end()) return {};
  c10::DataPtr block = std::move(*found);
  counted.erase(found);
  return block;
}

// False if any of it is pinned already.
RANKWISE_EXPORT int rankwise_host_register(uintptr_t address, size_t size) {
  Lock lock;
  if (overlaps_pinned(address, size, lock)) return false;
  pinned_ranges[address] = {size, true};
  return true;
}

// False unless a registered range starts there.
RANKWISE_EXPORT int rankwise_host_unregister(uintptr_t address) {
  Lock lock;
  auto found = pinned_ranges.find(address);
  if (found == pinned_ranges.end() || !found->second.is_registered) return false;
  pinned_ranges.erase(found);
  return true;
}

}  // namespace rankwise
