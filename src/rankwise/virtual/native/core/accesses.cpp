#include "accesses.h"

#include <algorithm>
#include <set>

namespace rankwise {
namespace {

// Distinct regions remembered for one allocation on one stream.
constexpr size_t kMaxRegions = 4096;
// How many of the latest accesses a new one is tried against as a replacement.
constexpr size_t kReplaceWindow = 4;

}  // namespace

const Use* Accesses::conflict(const Region& region, bool writes, const Timeline* timeline,
                              const Lock& lock) const {
  for (const Trail& trail : trails_) {
    for (auto access = trail.accesses.rbegin(); access != trail.accesses.rend(); ++access) {
      Moment moment = access->use.moment;
      if (timeline ? timeline->follows(moment, lock) : host_follows(moment, lock)) break;
      if ((writes || access->use.writes) && region.overlaps(access->region)) return &access->use;
    }
  }
  return nullptr;
}

void Accesses::add(const Region& region, const Use& use, const Lock& lock) {
  auto trail = std::find_if(trails_.begin(), trails_.end(), [&](const Trail& candidate) {
    return candidate.latest().moment.slot == use.moment.slot;
  });
  if (trail == trails_.end()) trail = &trails_.emplace_back();
  auto& accesses = trail->accesses;
  auto window = accesses.end() - std::min(accesses.size(), kReplaceWindow);
  auto is_replaced = [&](const Access& old) {
    return (use.writes || !old.use.writes) && region.contains(old.region);
  };
  accesses.erase(std::remove_if(window, accesses.end(), is_replaced), accesses.end());
  accesses.push_back({region, use});
  if (accesses.size() >= trail->compact_at) trail->compact(lock);
}

void Accesses::Trail::compact(const Lock& lock) {
  std::set<Region> seen[2];
  c10::SmallVector<Access, 2> kept;
  for (auto access = accesses.rbegin(); access != accesses.rend() && kept.size() < kMaxRegions; ++access) {
    if (!kept.empty() && host_follows(access->use.moment, lock)) break;
    if (seen[access->use.writes].insert(access->region).second) kept.push_back(*access);
  }
  accesses.assign(kept.rbegin(), kept.rend());
  compact_at = 2 * accesses.size() + 16;
}

c10::SmallVector<Use, 2> Accesses::latest() const {
  c10::SmallVector<Use, 2> uses;
  for (const Trail& trail : trails_) uses.push_back(trail.latest());
  return uses;
}

bool Accesses::has_finished(const Lock& lock) const {
  return std::all_of(trails_.begin(), trails_.end(),
                     [&](const Trail& trail) { return host_follows(trail.latest().moment, lock); });
}

}  // namespace rankwise
