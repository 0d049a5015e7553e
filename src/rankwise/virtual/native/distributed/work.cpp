#include "work.h"

#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <thread>

#include "../core/allocator.h"
#include "../operators/aliases.h"
#include "../operators/fallback.h"

namespace rankwise {
namespace {

constexpr std::chrono::seconds kLastChance{2};

}  // namespace

GlooTransfer::GlooTransfer(c10::Stream stream, Tensors reads, Tensors writes, bool is_p2p)
    : stream_(stream), is_p2p_(is_p2p), tensors_(std::move(reads)) {
  size_t read_count = tensors_.size();
  tensors_.insert(tensors_.end(), writes.begin(), writes.end());
  for (size_t index = 0; index < tensors_.size(); ++index) {
    if (tensors_[index].numel())
      regions_.emplace_back(Region(*tensors_[index].unsafeGetTensorImpl()), index >= read_count);
  }
}

// Inputs are copied at the start, so only this transfer's writes can matter to a later one.
bool GlooTransfer::conflicts_with(const GlooTransfer& later) const {
  for (const auto& [region, writes] : regions_) {
    for (const auto& other : later.regions_) {
      if (writes && region.overlaps(other.first)) return true;
    }
  }
  return false;
}

bool GlooTransfer::is_ready() {
  std::unique_lock guard(mutex_, std::try_to_lock);
  if (has_landed_ || !guard) return has_landed_;
  if (!is_p2p_) return started_.gloo_work->isCompleted();
  // gloo learns that a send or receive is complete only by waiting for it.
  if (!polled_wait_.valid()) {
    std::packaged_task<void()> task([work = started_.gloo_work] { work->wait(); });
    polled_wait_ = task.get_future();
    std::thread(std::move(task)).detach();
  }
  return polled_wait_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void GlooTransfer::await_peers(std::chrono::milliseconds timeout) {
  if (!polled_wait_.valid()) {
    started_.gloo_work->wait(timeout);
    return;
  }
  bool is_in_time = timeout == kNoTimeout || polled_wait_.wait_for(timeout) == std::future_status::ready;
  TORCH_CHECK_WITH(DistBackendError, is_in_time, "Operation timed out!");
  polled_wait_.get();
}

void GlooTransfer::land_within(std::chrono::milliseconds timeout, bool is_landing_for_wait) {
  Tensors released;
  Started finished;
  std::lock_guard guard(mutex_);
  if (!has_landed_) {
    try {
      await_peers(timeout);
      KernelScope scope;
      started_.deliver();
    } catch (...) {
      error_ = std::current_exception();
    }
    has_landed_ = true;
    // NCCL keeps a collective's tensors until wait() or its end, and records its stream on those of P2P.
    if (is_p2p_ || !is_landing_for_wait) {
      for (const at::Tensor& tensor : tensors_) record_stream(tensor.storage().data_ptr(), stream_);
    }
    remove_transfer(this);
    released = std::move(tensors_);
    finished = std::move(started_);
  }
  if (error_) std::rethrow_exception(error_);
}

void GlooTransfer::abandon() {
  try {
    land_within(is_p2p_ ? kLastChance : kNoTimeout, false);
  } catch (const std::exception&) {
    // Whoever still waits for this transfer gets the error.
  }
}

std::exception_ptr GlooTransfer::error() { return has_landed_ ? error_ : nullptr; }

VcclWork::VcclWork(int rank, c10d::OpType type, Transfers transfers, Tensors outputs)
    : Work(rank, type), transfers_(std::move(transfers)), outputs_(std::move(outputs)) {
  for (const auto& transfer : transfers_) end_.join(clock_of(transfer->stream()));
}

bool VcclWork::isCompleted() {
  try {
    return try_synchronize(end_);
  } catch (const std::exception&) {
    if (!exception()) throw;
    return true;
  }
}

std::exception_ptr VcclWork::exception() const {
  for (const auto& transfer : transfers_) {
    if (auto error = transfer->error()) return error;
  }
  return nullptr;
}

void VcclWork::order_current_stream() {
  for (const auto& transfer : transfers_) {
    make_wait(current_stream(transfer->stream().device_index()), end_);
  }
}

// On NCCL only a barrier or a timeout makes the host wait. Here it always does, but the checker is not told.
bool VcclWork::wait(std::chrono::milliseconds timeout) {
  order_current_stream();
  for (const auto& transfer : transfers_) transfer->land_within(timeout, true);
  if (opType_ == c10d::OpType::BARRIER || timeout != kNoTimeout) rankwise::synchronize(end_);
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<Work>::unsafe_reclaim_from_nonowning(this));
  }
  return true;
}

// As on NCCL, the future is complete at once and carries an event, which its users' streams wait for.
c10::intrusive_ptr<c10::ivalue::Future> VcclWork::getFuture() {
  c10::Stream stream = transfers_.empty() ? current_stream(-1) : transfers_.back()->stream();
  c10::Stream carrier = pool_stream(stream.device_index(), kFirstCallbackStream);
  c10::StreamGuard guard(carrier);
  order_current_stream();
  auto future =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream.device()});
  future->markCompleted(outputs_);
  return future;
}

}  // namespace rankwise
