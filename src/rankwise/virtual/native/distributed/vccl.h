// The device's process-group backend: NCCL's rules, on gloo's transport.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <deque>

#include "../core/profile.h"
#include "communicator.h"
#include "packing.h"
#include "watchdog.h"

namespace rankwise {

class Vccl final : public c10d::Backend {
 public:
  using Lists = std::vector<Tensors>;

  Vccl(c10::intrusive_ptr<c10d::Backend> gloo, c10::intrusive_ptr<c10d::Store> store, int global_rank)
      : Backend(gloo->getRank(), gloo->getSize()),
        gloo_(std::move(gloo)),
        communicators_(gloo_, std::move(store), global_rank) {}

  const std::string getBackendName() const override { return profile::text("backend"); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds timeout) override { watchdog_.set(timeout); }
  void extend_timeout(std::chrono::milliseconds more) { watchdog_.extend(more); }
#if RANKWISE_HAS_EPHEMERAL_TIMEOUT
  void addEphemeralTimeout(const std::chrono::milliseconds& more) override { extend_timeout(more); }
#endif
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return gloo_->getSequenceNumberForGroup(); }
  bool supportsCoalescing() const override { return true; }
  void eagerConnectSingleDevice(at::Device) override {
    if (supportsSplitting()) communicators_.connect_early();
  }
  void startCoalescing() override { communicators_.start_batch(); }
  WorkPtr endCoalescing() override { return communicators_.end_batch(); }
  void shutdown() override { communicators_.close(); }
  bool supportsSplitting() const override { return profile::flag("splits_groups"); }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& options) override;

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#if RANKWISE_HAS_GATHER_SINGLE
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) override;
#endif
  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;

 private:
  WorkPtr run(const Operation& operation, Start start);
  WorkPtr reduce_all(const Tensors& tensors, const c10d::AllreduceOptions& options);
  WorkPtr gather_to_root(const Tensors& outputs, const at::Tensor& input, const c10d::GatherOptions& options);
  Started start_allreduce(const at::Tensor& numbers, const Reduction& reduction,
                          std::chrono::milliseconds timeout);
  Started start_exchange(at::Tensor sent, std::vector<int64_t> sent_sizes, const Tensors& outputs,
                         std::vector<int64_t> output_sizes, Walk walk, std::chrono::milliseconds timeout);
  std::vector<int64_t> split_bytes(const at::Tensor& tensor, const std::vector<int64_t>& splits) const;
  void check_one_for_each_rank(const Tensors& tensors) const;
  void check_rank(int64_t rank) const;
  void check_root(int64_t rank) const;

  c10::intrusive_ptr<c10d::Backend> gloo_;
  Watchdog watchdog_{*gloo_};
  Communicators communicators_;
  std::deque<at::Tensor> sent_to_self_;  // Only the running batch touches it.
};

}  // namespace rankwise
