// Sees every allocation and free of torch's CPU allocator, on every thread.
#include <c10/core/CPUAllocator.h>
#include <c10/core/StorageImpl.h>

#include <cstring>

#include "log.h"

namespace rankwise::tap {
namespace {

// The default allocator has no state: it is one pointer, to its virtual functions.
void* original_bytes = nullptr;
c10::DeleterFnPtr original_deleter = nullptr;

c10::Allocator& original() { return *std::launder(reinterpret_cast<c10::Allocator*>(&original_bytes)); }

int64_t next_position() {
  seen.times.push_back(now());
  return static_cast<int64_t>(seen.times.size());
}

void add_block(void* data, size_t size, Id site, int64_t born) {
  seen.live_blocks[data] = static_cast<Id>(seen.blocks.size());
  seen.blocks.push_back({reinterpret_cast<int64_t>(data), static_cast<int64_t>(size), site, born, kNever});
}

void log_and_free(void* data) {
  if (is_on) {
    std::lock_guard lock(mutex);
    if (auto live = seen.live_blocks.extract(data)) seen.blocks[live.mapped()].freed = next_position();
  }
  original_deleter(data);
}

struct TappedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0 || !is_on) return original().allocate(size);
    Id stack = current_stack();
    c10::DataPtr pointer;
    try {
      pointer = original().allocate(size);
    } catch (const c10::Error&) {
      std::lock_guard lock(mutex);
      seen.failures.push_back({next_position(), static_cast<int64_t>(size), current_site(stack)});
      throw;
    }
    if (pointer.compare_exchange_deleter(original_deleter, log_and_free)) {
      std::lock_guard lock(mutex);
      if (is_on) add_block(pointer.get(), size, current_site(stack), next_position());
    }
    return pointer;
  }

  c10::DeleterFnPtr raw_deleter() const override { return log_and_free; }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

static_assert(sizeof(TappedAllocator) == sizeof(void*));

}  // namespace

// The default allocator is changed in place, because c10::SetCPUAllocator would miss too much: older
// storages resize through the allocator that made them, and deepcopy and torch.load name the default.
RANKWISE_EXPORT void rankwise_tap_allocator(bool tap) {
  c10::Allocator* allocator = c10::GetDefaultCPUAllocator();
  if (original_deleter == nullptr) {
    std::memcpy(&original_bytes, static_cast<void*>(allocator), sizeof(void*));
    original_deleter = allocator->raw_deleter();
  }
  static const auto* tapped = new TappedAllocator;
  const void* bytes = tap ? static_cast<const void*>(tapped) : &original_bytes;
  std::memcpy(static_cast<void*>(allocator), bytes, sizeof(void*));
}

// Watches for the free of a storage that is older than the tap.
RANKWISE_EXPORT void rankwise_adopt(c10::StorageImpl* storage) {
  c10::DataPtr& pointer = storage->_mutable_data_ptr_no_checks();
  bool is_ours = pointer.get_deleter() == log_and_free ||
                 pointer.compare_exchange_deleter(original_deleter, log_and_free);
  std::lock_guard lock(mutex);
  if (is_ours && !seen.live_blocks.contains(pointer.get())) {
    add_block(pointer.get(), storage->nbytes(), kNone, 0);
  }
}

}  // namespace rankwise::tap
