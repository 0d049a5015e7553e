// The allocator's trace, kept natively until Python asks for a snapshot.
#pragma once

#include "block.h"

namespace rankwise {

enum class Action : int32_t {
  kAlloc,
  kFreeRequested,
  kFreeCompleted,
  kOutOfMemory,
  kLive,
  kAwaitingFree,
  kEmptied
};

// The Python stack if the history wants one for this action. Call without the state lock.
const Frame* traced_stack(Action action);
void trace(Action action, const Block& block, const Frame* stack, const Lock&);
void trace_out_of_memory(c10::Stream stream, size_t size, size_t room, const Frame* stack, const Lock&);
void trace_emptied_cache(c10::DeviceIndex device, const Lock&);
void notify_out_of_memory(c10::DeviceIndex device, size_t size, size_t room);
// Tells Python of the first allocation on each device since it last asked.
void note_device_use(c10::DeviceIndex device, Site site);

}  // namespace rankwise
