// Sees host memory being touched without an operator, as through NumPy, by taking away access to its pages.
#pragma once

#include "streams.h"

namespace rankwise {

using Tripped = void (*)(const void* owner, const void* address);

// Calls `tripped` at the first touch of these whole pages, unless the host has waited for `until` by then.
// False if the pages cannot be watched.
bool set_tripwire(void* pages, size_t size, Moment until, const void* owner, Tripped tripped);
void lift_tripwire(const void* pages);
void lift_finished_tripwires();

}  // namespace rankwise
