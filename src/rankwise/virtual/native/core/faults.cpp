#include "faults.h"

#include <atomic>

namespace rankwise {
namespace {

// May answer through `rankwise_raise`.
using FaultHandler = void (*)(const Fault*, int can_throw);
std::atomic<FaultHandler> fault_handler = nullptr;
std::atomic<bool> checking = true;
thread_local std::string message_to_raise;

}  // namespace

Side side_at(Site site, const char* op, bool writes) {
  return {.op = op,
          .file = site.code ? site.code->file.c_str() : nullptr,
          .library_file = site.library_code ? site.library_code->file.c_str() : nullptr,
          .line = site.line,
          .library_line = site.library_line,
          .writes = writes};
}

Side side_of(const Use& use, const Lock& lock) {
  Side side = side_at(use.site, use.op, use.writes);
  c10::Stream stream = timeline_at(use.moment.slot, lock).stream;
  side.device = stream.device_index();
  side.stream = static_cast<int32_t>(stream.id());
  return side;
}

bool is_checking() { return checking.load(std::memory_order_relaxed); }

void report(const Fault& fault, bool can_throw) {
  FaultHandler handler = fault_handler;
  if (!handler) return;
  handler(&fault, can_throw);
  std::string message = std::exchange(message_to_raise, {});
  TORCH_CHECK(message.empty(), message);
}

RANKWISE_EXPORT void rankwise_set_fault_handler(FaultHandler handler) { fault_handler = handler; }

RANKWISE_EXPORT void rankwise_raise(const char* message) { message_to_raise = message; }

RANKWISE_EXPORT int rankwise_exchange_checking(int enabled) { return checking.exchange(enabled); }

}  // namespace rankwise
