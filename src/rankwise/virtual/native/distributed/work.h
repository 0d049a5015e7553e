// One vccl operation: gloo moves private host copies, and the results land in the tensors when needed.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>
#include <future>

#include "../core/region.h"
#include "../core/streams.h"

namespace rankwise {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

struct Started {
  WorkPtr gloo_work;
  std::function<void()> deliver = [] {};
};

class GlooTransfer final : public Transfer {
 public:
  GlooTransfer(c10::Stream stream, Tensors reads, Tensors writes, bool is_p2p);

  c10::Stream stream() const { return stream_; }
  bool conflicts_with(const GlooTransfer& other) const;
  void start(Started started) { started_ = std::move(started); }
  bool is_ready() override;
  void land() override { land_within(kNoTimeout, false); }
  void land_within(std::chrono::milliseconds timeout, bool is_landing_for_wait);
  // For a group that is being destroyed, when a peer may never answer.
  void abandon();
  std::exception_ptr error();

 private:
  void await_peers(std::chrono::milliseconds timeout);

  c10::Stream stream_;
  bool is_p2p_;
  std::vector<std::pair<Region, bool>> regions_;
  std::mutex mutex_;
  Tensors tensors_;  // Kept alive until the results have landed.
  Started started_;
  std::shared_future<void> polled_wait_;
  std::atomic<bool> has_landed_ = false;
  std::exception_ptr error_;
};

class VcclWork final : public c10d::Work {
 public:
  using Transfers = std::vector<std::shared_ptr<GlooTransfer>>;

  VcclWork(int rank, c10d::OpType type, Transfers transfers, Tensors outputs);

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  Tensors result() override { return outputs_; }
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { order_current_stream(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  void order_current_stream();

  Transfers transfers_;
  Tensors outputs_;
  Clock end_;
};

}  // namespace rankwise
