#include "work.h"

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace rankwise {

VcclWork::VcclWork(int rank, c10d::OpType type, ChorePtr chore, c10::Stream stream, Tensors outputs,
                   bool blocks_host)
    : Work(rank, type),
      chore_(std::move(chore)),
      device_(stream.device()),
      outputs_(std::move(outputs)),
      blocks_host_(blocks_host) {
  end_.record(stream);
}

bool VcclWork::isCompleted() {
  try {
    return end_.query();
  } catch (const std::exception&) {
    if (!exception()) throw;
    return true;
  }
}

void VcclWork::order_current_stream() {
  chore_->is_counted_on = true;
  end_.block(current_stream(device_.index()));
}

// As on NCCL, the host waits only for a barrier, with a time-out, or under TORCH_NCCL_BLOCKING_WAIT.
bool VcclWork::wait(std::chrono::milliseconds timeout) {
  order_current_stream();
  release_hold(chore_->moment);
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<Work>::unsafe_reclaim_from_nonowning(this));
  }
  if (timeout != kNoTimeout) {
    TORCH_CHECK_WITH(DistBackendError, await_or_abandon(chore_, timeout), "[Rank ", rank_,
                     "] Watchdog caught collective operation timeout: ", c10d::opTypeToString(opType_),
                     " timed out after ", timeout.count(), " milliseconds.");
  }
  if (std::exception_ptr error = exception()) {
    forget_failure(error);
    std::rethrow_exception(error);
  }
  if (timeout != kNoTimeout || blocks_host_) {
    end_.synchronize();
  } else if (opType_ == c10d::OpType::BARRIER) {
    rankwise::synchronize(current_stream(device_.index()));
  }
  return true;
}

// As on NCCL, the future is complete at once and carries an event, which its users' streams wait for.
c10::intrusive_ptr<c10::ivalue::Future> VcclWork::getFuture() {
  c10::StreamGuard guard(pool_stream(device_.index(), kFirstCallbackStream));
  order_current_stream();
  auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_});
  future->markCompleted(outputs_);
  return future;
}

}  // namespace rankwise
