// Who has touched a piece of memory, as far as it can still matter.
#pragma once

#include "python_stack.h"
#include "region.h"
#include "streams.h"

namespace rankwise {

struct Use {
  const char* op = nullptr;  // Lives for ever. Null where there is no use.
  Site site;
  Moment moment;
  bool writes = false;
};

class Accesses {
 public:
  // The latest use that conflicts with touching `region` now. A null `timeline` is the host.
  const Use* conflict(const Region& region, bool writes, const Timeline* timeline, const Lock&) const;
  void add(const Region& region, const Use& use, const Lock&);
  // Each stream's latest use.
  c10::SmallVector<Use, 2> latest() const;
  bool has_finished(const Lock&) const;

 private:
  struct Access {
    Region region;
    Use use;
  };
  // One stream's accesses, oldest first. Never empty.
  struct Trail {
    c10::SmallVector<Access, 2> accesses;
    size_t compact_at = 16;
    const Use& latest() const { return accesses.back().use; }
    void compact(const Lock&);
  };
  c10::SmallVector<Trail, 1> trails_;
};

}  // namespace rankwise
