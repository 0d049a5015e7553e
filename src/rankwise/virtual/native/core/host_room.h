// How much more memory the host can give before the kernel kills a process.
#pragma once

#include <cstddef>

namespace rankwise {

// The least that the machine and this process's cgroups have left, less a margin for all else.
size_t host_room();
// Host memory that this process has written to. Memory that is only allocated costs the host nothing yet.
size_t resident_bytes();
// Makes the host provide the pages now, and leaves their contents as they are.
void make_resident(void* memory, size_t size);

}  // namespace rankwise
