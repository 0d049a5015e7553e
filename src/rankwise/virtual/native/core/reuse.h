// Which unfinished work a new allocation could collide with. As in CUDA's caching allocator, freed
// memory goes back at once to the stream it was allocated on.
#pragma once

#include "block.h"
#include "faults.h"

namespace rankwise {

bool is_used_elsewhere(const Block& block, const Lock&);
void leave_ghosts(const Block& freed, Site freed_at, const Lock&);
void inherit_ghosts(Block& block, const Lock&);
// The fault, if the write `use` could land on memory that is still in use under its former name.
std::optional<Fault> check_reuse(Block& block, const Use& use, const Timeline& timeline, const Lock&);

}  // namespace rankwise
