// Hands what the checkers see to Python, which words it. The layout is mirrored in virtual/faults.py.
#pragma once

#include "accesses.h"

namespace rankwise {

enum class FaultKind : int32_t {
  kStreamRace,
  kHostRace,
  kChangedUnderCopy,
  kReusedTooEarly,
  kPreviousOwnerBusy,
  kSharedDevice,
};

struct Side {
  const char* op = nullptr;
  const char* file = nullptr;
  const char* library_file = nullptr;
  int32_t line = 0;
  int32_t library_line = 0;
  int32_t device = -1;  // The host.
  int32_t stream = 0;
  int32_t writes = 0;
  int32_t rank = -1;  // Only where two ranks are at fault.
};

struct Fault {
  FaultKind kind;
  Side earlier;
  Side later;
  Side freed;
};

Side side_at(Site site, const char* op = nullptr, bool writes = false);
Side side_of(const Use& use, const Lock&);

bool is_checking();
// Call without the state lock. Throws if Python asks for that, which it may only where `can_throw`.
void report(const Fault& fault, bool can_throw = true);

}  // namespace rankwise
