// One device allocation.
#pragma once

#include <c10/core/Allocator.h>

#include "accesses.h"

namespace rankwise {

constexpr size_t kLargestSmallBlock = 1 << 20;

// A use of memory that has since been freed, and that a caching allocator could hand out again.
struct Ghost {
  Use use;
  Site freed_at;
};

struct Block {
  c10::DataPtr memory;
  std::shared_ptr<c10::DataPtr> leased;  // Owns the memory instead, once the backlog has needed it.
  size_t requested;
  size_t size;
  Timeline* home = nullptr;  // The stream it was allocated on.
  Site site;
  const Frame* stack = nullptr;
  bool is_freed = false;
  c10::SmallVector<Timeline*, 1> recorded;  // By record_stream.

  Accesses accesses;
  Use previous_owner;
  std::vector<Ghost> ghosts;

  Block* previous = nullptr;
  Block* next = nullptr;

  bool is_large() const { return size > kLargestSmallBlock; }
  c10::DeviceIndex device() const { return home->stream.device_index(); }
};

}  // namespace rankwise
