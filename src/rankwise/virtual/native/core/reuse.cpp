#include "reuse.h"

#include <deque>

namespace rankwise {
namespace {

struct FreedBlock {
  size_t size = 0;
  Use use;
};

struct FreePool {
  // Uses on other streams. Neighbours coalesce, so they haunt blocks of any size in their pool.
  std::vector<Ghost> ghosts[2];
  // Uses on the pool's own stream. These are everywhere, so only the surest reuse counts: the same size.
  std::array<FreedBlock, 61> by_size;

  FreedBlock& entry_for(size_t size) { return by_size[size % by_size.size()]; }
};

auto& free_pools = immortal<std::deque<FreePool>>();

FreePool& pool_of(const Block& block) {
  if (free_pools.size() <= block.home->slot) free_pools.resize(block.home->slot + 1);
  return free_pools[block.home->slot];
}

bool outlives(const Use& use, const Block& block, const Lock& lock) {
  auto follows = [&](const Timeline* timeline) { return timeline->follows(use.moment, lock); };
  return !follows(block.home) && std::none_of(block.recorded.begin(), block.recorded.end(), follows);
}

}  // namespace

bool is_used_elsewhere(const Block& block, const Lock& lock) {
  auto uses = block.accesses.latest();
  return std::any_of(uses.begin(), uses.end(), [&](const Use& use) { return outlives(use, block, lock); });
}

void leave_ghosts(const Block& freed, Site freed_at, const Lock& lock) {
  FreePool& pool = pool_of(freed);
  for (const Use& use : freed.accesses.latest()) {
    if (outlives(use, freed, lock)) {
      auto& ghosts = pool.ghosts[freed.is_large()];
      auto same = std::find_if(ghosts.begin(), ghosts.end(),
                               [&](const Ghost& ghost) { return ghost.use.moment.slot == use.moment.slot; });
      if (same == ghosts.end()) {
        ghosts.push_back({use, freed_at});
      } else if (same->use.moment.tick < use.moment.tick) {
        *same = {use, freed_at};
      }
    } else if (use.moment.slot == freed.home->slot && freed.recorded.empty()) {
      pool.entry_for(freed.size) = {freed.size, use};
    }
  }
}

void inherit_ghosts(Block& block, const Lock& lock) {
  FreePool& pool = pool_of(block);
  auto& ghosts = pool.ghosts[block.is_large()];
  std::erase_if(ghosts, [&](const Ghost& ghost) { return block.home->follows(ghost.use.moment, lock); });
  block.ghosts = ghosts;
  if (FreedBlock& entry = pool.entry_for(block.size); entry.size == block.size) {
    block.previous_owner = std::exchange(entry, {}).use;
  }
}

std::optional<Fault> check_reuse(Block& block, const Use& use, const Timeline& timeline, const Lock& lock) {
  for (Ghost ghost : block.ghosts) {
    if (timeline.follows(ghost.use.moment, lock)) continue;
    block.ghosts.clear();
    // Told once: every later allocation would otherwise be blamed for the same free.
    auto is_told = [&](const Ghost& other) { return other.use.moment == ghost.use.moment; };
    std::erase_if(pool_of(block).ghosts[block.is_large()], is_told);
    return Fault{FaultKind::kReusedTooEarly, side_of(ghost.use, lock), side_of(use, lock),
                 side_at(ghost.freed_at)};
  }
  if (!block.previous_owner.op || timeline.follows(block.previous_owner.moment, lock)) return std::nullopt;
  Side previous = side_of(std::exchange(block.previous_owner, {}), lock);
  return Fault{FaultKind::kPreviousOwnerBusy, previous, side_of(use, lock), side_at(block.site)};
}

}  // namespace rankwise
