// Device memory is host memory, counted as CUDA's caching allocator would count it.
#pragma once

#include <c10/core/Storage.h>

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
// Throws if `size` more bytes would not fit.
void check_fits(size_t size, c10::DeviceIndex device);
// The head of the list of blocks that are allocated, or freed but still active.
const Block* first_block(const Lock&);

}  // namespace rankwise
