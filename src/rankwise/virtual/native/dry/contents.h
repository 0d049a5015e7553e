// In a dry run, what is known of the values in each allocation, on the device or on the host.
//
// A large allocation is a mapping whose pages are never written, so it costs nothing and reads as zeros.
// Allocations are known by their address, which a device tensor shares with its host alias.
#pragma once

#include <c10/core/TensorImpl.h>

#include "../core/python_stack.h"

namespace rankwise {

// Each says less than the one before.
enum class Contents { kReal, kMadeUp, kHollow };

// From this size up, an allocation is a mapping.
constexpr size_t kSmallestMapping = 64 << 10;

bool is_dry();
void start_dry_memory();
c10::Allocator* dry_allocator();
// Aligned to a page.
void* map_unwritten(size_t size);
void free_dry(void* address);

bool holds_whole_numbers(at::ScalarType dtype);
// Whether an allocation of this size and dtype is computed, if all that it is made from has values.
bool is_worth_computing(size_t bytes, at::ScalarType dtype, bool is_on_device);
bool fills_storage(const c10::TensorImpl& tensor);

Contents contents_at(const void* address);
Contents contents_of(const c10::TensorImpl& tensor, bool is_on_device);
// Memory that is not from `dry_allocator` keeps no mark.
void set_contents(const void* address, Contents contents);
// For a tensor that was written without being computed.
void mark_unknown(const c10::TensorImpl& tensor);

// The program has looked at a value, or at a size, that the dry run made up. `what` must live for ever.
void note_made_up_read(const char* what);

}  // namespace rankwise
