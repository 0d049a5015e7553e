// Device memory is host memory, counted as CUDA's caching allocator would count it.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/FunctionRef.h>

#include "block.h"

namespace rankwise {

void register_allocators();
c10::Allocator* device_allocator();
// Takes over memory that a CPU kernel allocated.
c10::DataPtr adopt(c10::DataPtr memory, size_t size, c10::DeviceIndex device, Site site);
// Null for memory that this allocator did not give out.
Block* block_of(const c10::DataPtr& pointer);
void record_stream(const c10::DataPtr& pointer, c10::Stream stream);
void resize_storage(const c10::Storage& storage, size_t size);
void release_finished_blocks();
// Calls `allocate`, or throws if `size` more bytes would not fit on the device or on the host.
void* allocate_on_host(size_t size, c10::DeviceIndex device, c10::function_ref<void*(size_t)> allocate,
                       c10::DeleterFnPtr free);
// The head of the list of blocks that are allocated, or freed but still active.
const Block* first_block(const Lock&);

}  // namespace rankwise
