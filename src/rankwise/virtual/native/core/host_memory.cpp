#include "host_memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <map>

#include "allocator.h"

namespace rankwise {
namespace {

// A kernel's outputs are counted once it returns. Beyond this size that is too late for the real machine.
constexpr size_t kCheckedBeforeUse = 256 << 20;

thread_local c10::DeviceIndex working_for = -1;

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
  {
    Lock lock;
    pinned_ranges.erase(reinterpret_cast<uintptr_t>(memory));
  }
  c10::free_cpu(memory);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, c10::kCPU};
    check_usable();
    void* memory = c10::alloc_cpu(size);
    Lock lock;
    pinned_ranges[reinterpret_cast<uintptr_t>(memory)] = {size, false};
    return {memory, memory, free_pinned, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

struct GuardedCpuAllocator final : c10::Allocator {
  c10::Allocator* inner = c10::GetCPUAllocator();

  c10::DataPtr allocate(size_t size) override {
    if (size > kCheckedBeforeUse && working_for >= 0) check_fits(size, working_for);
    return inner->allocate(size);
  }
  c10::DeleterFnPtr raw_deleter() const override { return inner->raw_deleter(); }
  bool is_simple_data_ptr(const c10::DataPtr& pointer) const override { return inner->is_simple_data_ptr(pointer); }
  void copy_data(void* target, const void* source, size_t size) const override {
    inner->copy_data(target, source, size);
  }
};

}  // namespace

void register_host_allocators() {
  c10::SetCPUAllocator(&immortal<GuardedCpuAllocator>());
}

c10::Allocator* pinned_allocator() {
  static auto& allocator = immortal<PinnedAllocator>();
  return &allocator;
}

bool is_pinned(const void* address) {
  Lock lock;
  return overlaps_pinned(reinterpret_cast<uintptr_t>(address), 1, lock);
}

DeviceWork::DeviceWork(c10::DeviceIndex device) : outer_(std::exchange(working_for, device)) {}

DeviceWork::~DeviceWork() {
  working_for = outer_;
}

bool DeviceWork::is_running() {
  return working_for >= 0;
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
