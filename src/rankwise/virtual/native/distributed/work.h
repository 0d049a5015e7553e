// The handle of an asynchronous vccl call, or of a batch.
#pragma once

#include <c10/core/Event.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "../core/backlog.h"

namespace rankwise {

using Tensors = std::vector<at::Tensor>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class VcclWork final : public c10d::Work {
 public:
  // `chore` is the latest work on `stream`.
  VcclWork(int rank, c10d::OpType type, ChorePtr chore, c10::Stream stream, Tensors outputs,
           bool blocks_host);

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override { return error_of(*chore_); }
  Tensors result() override { return outputs_; }
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { order_current_stream(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  void order_current_stream();

  ChorePtr chore_;
  c10::Device device_;
  Tensors outputs_;
  bool blocks_host_;
  c10::Event end_{own_device_type};
};

}  // namespace rankwise
