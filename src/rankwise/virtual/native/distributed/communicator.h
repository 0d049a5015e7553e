// What all of a vccl group's operations share: NCCL's checks, its streams and its place among devices.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <map>

#include "../core/python_stack.h"
#include "work.h"

namespace rankwise {

struct Operation {
  const char* name;
  c10d::OpType type;
  Tensors reads;
  Tensors writes;
  bool is_async = true;
  int peer = -1;                                // For a send or a receive.
  std::optional<c10::DeviceIndex> device = {};  // For an operation with no tensors.
  bool is_device_guessed = false;
};

class Communicator {
 public:
  Communicator(c10::intrusive_ptr<c10d::Store> store, int rank, int global_rank)
      : store_(std::move(store)), rank_(rank), global_rank_(global_rank) {}

  // `start` hands the operation to gloo, once its inputs are what a real device would read.
  WorkPtr run(const Operation& operation, const std::function<Started()>& start);
  int global_rank() const { return global_rank_; }
  std::optional<c10::DeviceIndex> used_device();
  void start_batch();
  WorkPtr end_batch();
  void close();

 private:
  c10::Stream stream_for(const Operation& operation, c10::DeviceIndex device);
  void claim_device(const Operation& operation, c10::DeviceIndex device);

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int global_rank_;
  std::mutex mutex_;
  std::map<std::tuple<c10::DeviceIndex, int, bool>, c10::Stream> streams_;
  std::map<int, std::vector<c10::DeviceIndex>> devices_by_peer_;
  std::vector<std::weak_ptr<GlooTransfer>> in_flight_;
  std::optional<VcclWork::Transfers> batch_;
};

}  // namespace rankwise
