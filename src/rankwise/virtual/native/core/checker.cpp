#include "checker.h"

#include "allocator.h"
#include "backlog.h"
#include "host_checker.h"
#include "reuse.h"

namespace rankwise {

Launch::Launch(const char* op, c10::Stream stream, Order order)
    : op_(op), stream_(stream), is_checked_(is_checking() && !is_unobserved()) {
  check_usable();
  if (order == Order::kAfterBacklog) catch_up(stream);
  if (has_holds() && stream.id() < kFirstGroupStream && !is_unobserved()) {
    release_holds_before(clock_of(stream), /*has_host_waited=*/false);
  }
  if (is_checked_) site_ = user_site();
}

void Launch::touch(const c10::DataPtr& memory, Region region, bool writes) {
  if (!is_checked_) return;
  if (Block* block = block_of(memory)) touches_.push_back({block, std::move(region), writes});
}

void Launch::touch(const c10::TensorImpl& tensor, bool writes, Extent extent) {
  if (!is_checked_ || tensor.numel() == 0 || !tensor.has_storage() || !tensor.storage().data()) return;
  if (tensor.is_cpu()) {
    host_tensor_ = &tensor;
    writes_host_ = writes;
  } else {
    touch(tensor.storage().data_ptr(), Region(tensor, extent), writes);
  }
}

void Launch::check(const Touch& touch, const Use& use, const Timeline& timeline, const Lock& lock) {
  if (const Use* earlier = touch.block->accesses.conflict(touch.region, touch.writes, &timeline, lock)) {
    fault_ = Fault{FaultKind::kStreamRace, side_of(*earlier, lock), side_of(use, lock), {}};
  } else if (touch.writes) {
    fault_ = check_reuse(*touch.block, use, timeline, lock);
  }
}

Moment Launch::enqueue() {
  Moment moment;
  {
    Lock lock;
    Timeline& timeline = timeline_of(stream_, lock);
    moment = timeline.advance(lock);
    for (const Touch& touch : touches_) {
      Use use{op_, site_, moment, touch.writes};
      if (!fault_) check(touch, use, timeline, lock);
      touch.block->accesses.add(touch.region, use, lock);
    }
  }
  if (host_tensor_) {
    std::optional<Fault> fault = track_copy(*host_tensor_, {op_, site_, moment, writes_host_});
    if (!fault_) fault_ = fault;
  }
  return moment;
}

void Launch::report_fault() const {
  if (fault_) report(*fault_);
}

void Launch::commit() {
  enqueue();
  report_fault();
}

}  // namespace rankwise
