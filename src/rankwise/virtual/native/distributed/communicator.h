// NCCL's communicators, for one vccl group.
//
// Collectives and batches use the group's communicator. A send or receive outside a batch uses one for its
// pair of ranks, unless `device_id=` made the group's early. The first call on a communicator blocks the host
// until all its members have come. After that a call is only queued, behind the communicator's earlier calls.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <map>

#include "../core/python_stack.h"
#include "work.h"

namespace rankwise {

constexpr int kWholeGroup = -1;

struct Started {
  WorkPtr gloo_work;  // Null where nothing leaves the process.
  std::function<void()> deliver = [] {};
};

// What a call's turn has to work with: host aliases of its tensors, and the tag for a send or receive.
struct Turn {
  Tensors reads;
  Tensors writes;
  int tag;
};
// Hands the call to gloo. It runs on another thread, and must keep no device tensor.
using Start = std::function<Started(const Turn&)>;

struct Operation {
  const char* name;
  c10d::OpType type;
  Tensors reads;
  Tensors writes;
  bool is_async = true;
  int peer = kWholeGroup;                       // For a send or a receive.
  std::optional<c10::DeviceIndex> device = {};  // For an operation with no tensors.
  bool is_device_guessed = false;
  Tensors recorded = {};  // The backend calls record_stream on these, as on those of any send or receive.
};

class Communicators {
 public:
  Communicators(c10::intrusive_ptr<c10d::Backend> gloo, c10::intrusive_ptr<c10d::Store> store,
                int global_rank);

  // Null for a call that is not asynchronous, and within a batch.
  WorkPtr run(const Operation& operation, Start start);
  int global_rank() const { return global_rank_; }
  std::optional<c10::DeviceIndex> used_device();
  void connect_early() { is_eager_ = true; }
  void start_batch();
  WorkPtr end_batch();
  void close();

 private:
  struct Communicator {
    std::mutex meeting;
    bool has_met = false;
    std::map<c10::DeviceIndex, c10::Stream> streams;
    Clock latest;
    std::vector<std::weak_ptr<Chore>> queued;
  };
  // The calls that run as one: a batch, or a single call.
  struct Bundle {
    std::vector<std::pair<Start, Turn>> calls;
    ChorePtr chore = std::make_shared<Chore>();
    std::vector<c10::Storage> held;
    std::optional<c10::Stream> stream;
    bool is_async = true;
    bool only_receives = true;
    int unmatched_sends_to_self = 0;
  };

  Communicator& communicator_for(int peer);
  void meet(Communicator& communicator, int peer);
  c10::Stream own_stream(Communicator& communicator, c10::DeviceIndex device);
  void claim_device(const Operation& operation, c10::DeviceIndex device);
  void add_call(Bundle& bundle, const Operation& operation, Start start, int tag);
  void queue(Bundle& bundle, Communicator& communicator);

  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int global_rank_;
  bool waits_block_host_;
  std::atomic<bool> is_eager_ = false;
  std::mutex mutex_;  // Whoever holds it must not take Python's lock.
  std::map<int, Communicator> by_peer_;
  std::map<int, std::vector<c10::DeviceIndex>> devices_by_peer_;
  std::optional<Bundle> batch_;
};

}  // namespace rankwise
