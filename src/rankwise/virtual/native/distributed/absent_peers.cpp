#include "absent_peers.h"

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <filesystem>
#include <fstream>
#include <map>
#include <thread>

#include "../dry/contents.h"
#include "../operators/fallback.h"

namespace rankwise {
namespace {

constexpr size_t kLongestLetter = 16 << 20;
constexpr std::chrono::milliseconds kLookForLetterEvery{5};

// Shared by the ranks, and read by session/supervisor/letters.py. A rank that waits for the letter
// `letters/NAME` says so with the file `awaited/RANK.SENDER.NAME`.
auto& post_folder = immortal<std::filesystem::path>();
auto& post_mutex = immortal<std::mutex>();
// All members of a group make their groups in one order, so a count tells two with the same members apart.
auto& groups_made = immortal<std::map<std::vector<int64_t>, int>>();

void write_letter(const std::string& name, const at::Tensor& tensor) {
  at::Tensor dense = tensor.contiguous();
  std::filesystem::path path = post_folder / "letters" / name, draft = path.string() + "-draft";
  std::ofstream file(draft, std::ios::binary);
  file.write(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  file.close();
  TORCH_CHECK(file, "a dry run cannot write ", draft);
  std::filesystem::rename(draft, path);
}

class Delivery final : public c10d::Work {
 public:
  // For a call that has ended.
  explicit Delivery(Tensors results) : results_(std::move(results)) {}
  Delivery(const at::Tensor& target, const std::string& name, int64_t rank, int64_t sender)
      : results_{target},
        letter_(post_folder / "letters" / name),
        notice_(post_folder / "awaited" / c10::str(rank, ".", sender, ".", name)) {}

  bool isCompleted() override {
    std::lock_guard guard(mutex_);
    if (letter_.empty()) return true;
    std::ifstream file(letter_, std::ios::binary);
    if (!file) {
      if (!std::exchange(has_given_notice_, true)) std::ofstream{notice_};
      return false;
    }
    KernelScope scope;
    at::Tensor dense = results_[0].contiguous();
    file.read(static_cast<char*>(dense.mutable_data_ptr()), dense.nbytes());
    results_[0].copy_(dense);
    std::filesystem::remove(notice_);
    letter_.clear();
    return true;
  }
  bool wait(std::chrono::milliseconds) override {
    while (!isCompleted()) std::this_thread::sleep_for(kLookForLetterEvery);
    return true;
  }
  Tensors result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait(kNoTimeout);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  Tensors results_;
  std::filesystem::path letter_, notice_;
  bool has_given_notice_ = false;
};

// Takes gloo's place, for host tensors and beneath vccl.
class AbsentPeers final : public c10d::Backend {
 public:
  using Lists = std::vector<Tensors>;
  using Type = c10d::OpType;

  // `members` are numbered as in the whole run.
  AbsentPeers(int rank, std::vector<int64_t> members)
      : Backend(rank, static_cast<int>(members.size())), members_(std::move(members)) {
    std::string_view spelled(reinterpret_cast<const char*>(members_.data()),
                             members_.size() * sizeof(int64_t));
    std::lock_guard guard(post_mutex);
    name_ = c10::str(std::hash<std::string_view>()(spelled), "-", groups_made[members_]++);
  }

  const std::string getBackendName() const override { return "gloo"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return c10::make_intrusive<Options>("gloo"); }
  void setTimeout(std::chrono::milliseconds) override {}
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }
  bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>&, const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>&) override {
    auto place = std::find(ranks.begin(), ranks.end(), rank_);
    if (place == ranks.end()) return nullptr;
    std::vector<int64_t> members;
    for (int rank : ranks) members.push_back(members_.at(rank));
    return c10::make_intrusive<AbsentPeers>(place - ranks.begin(), std::move(members));
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    bool is_root = options.rootRank == rank_;
    if (!moves(Type::BROADCAST, tensors, is_root ? Tensors{} : tensors)) return done(tensors);
    std::string name = next_letter(c10::str("from-", options.rootRank));
    if (!is_root) return expect(tensors[0], name, options.rootRank);
    write_letter(name, tensors[0]);
    return done(tensors);
  }

  WorkPtr scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) override {
    if (!moves(Type::SCATTER, {}, outputs)) return done(outputs);
    std::string name = next_letter(c10::str("from-", options.rootRank));
    for (int rank = 0; options.rootRank == rank_ && rank < size_; ++rank)
      write_letter(c10::str(name, "-", rank), inputs.at(0).at(rank));
    return expect(outputs[0], c10::str(name, "-", rank_), options.rootRank);
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    if (moves(Type::SEND, tensors, {}))
      write_letter(next_letter(c10::str(rank_, "-", peer, "-", tag)), tensors[0]);
    return done(tensors);
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    if (!moves(Type::RECV, {}, tensors)) return done(tensors);
    return expect(tensors[0], next_letter(c10::str(peer, "-", rank_, "-", tag)), peer);
  }

  WorkPtr recvAnysource(Tensors&, int) override {
    TORCH_CHECK_NOT_IMPLEMENTED(false,
                                "a dry run cannot tell the sender of a recv from any source; give src=");
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return reduce_in_place(tensors, options.reduceOp);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return reduce_in_place(tensors, options.reduceOp);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return reduce_in_place(tensors, options.reduceOp);
  }

  WorkPtr allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions&) override {
    return spread(inputs.at(0), outputs.at(0));
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions&) override {
    return spread(input, {output});
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions&) override {
    for (size_t index = 0; index < inputs.size(); ++index) spread(inputs[index], {outputs.at(index)});
    return done(outputs);
  }
  WorkPtr gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions&) override {
    return spread(inputs.at(0), outputs.empty() ? Tensors{} : outputs[0]);
  }

  WorkPtr reduce_scatter(Tensors& outputs, Lists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    spread(inputs.at(0).at(rank_), outputs);
    return reduce_in_place(outputs, options.reduceOp);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output}, inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    for (size_t index = 0; index < inputs.size(); ++index)
      spread(inputs[index].view({size_, outputs.at(index).numel()})[rank_], {outputs[index]});
    return reduce_in_place(outputs, options.reduceOp);
  }

  // Each peer sends this rank what this rank sends itself.
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>&,
                        std::vector<int64_t>& input_splits, const c10d::AllToAllOptions&) override {
    Tensors parts = input_splits.empty() ? input.tensor_split(size_) : input.split_with_sizes(input_splits);
    return spread(parts.at(rank_), {output});
  }
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions&) override {
    return spread(inputs.at(rank_), outputs);
  }

  WorkPtr barrier(const c10d::BarrierOptions&) override { return done({}); }
  void monitoredBarrier(const c10d::BarrierOptions&, bool) override {}

 private:
  static WorkPtr done(const Tensors& results) { return c10::make_intrusive<Delivery>(results); }

  // vccl has settled its own tensors, and brings only their packed bytes.
  bool moves(Type type, const Tensors& reads, const Tensors& writes) const {
    return DeviceWork::is_running() || settle_contents(type, reads, writes, size_);
  }

  std::string next_letter(const std::string& route) {
    std::lock_guard guard(post_mutex);
    return c10::str(name_, "-", route, "-", letters_[route]++);
  }

  WorkPtr expect(const at::Tensor& target, const std::string& name, int64_t sender) const {
    return c10::make_intrusive<Delivery>(target, name, members_[rank_], members_.at(sender));
  }

  WorkPtr reduce_in_place(const Tensors& tensors, const c10d::ReduceOp& op) const {
    if (!moves(Type::ALLREDUCE, tensors, tensors)) return done(tensors);
    KernelScope scope;
    for (const at::Tensor& tensor : tensors) {
      if (tensor.scalar_type() == at::kBool) continue;
      if (op == c10d::ReduceOp::SUM) tensor.mul_(size_);
      if (op == c10d::ReduceOp::PRODUCT) tensor.pow_(size_);
    }
    return done(tensors);
  }

  // Fills each output with as many copies of `own` as it has room for.
  WorkPtr spread(const at::Tensor& own, const Tensors& outputs) const {
    if (!moves(Type::ALLGATHER, {own}, outputs) || own.numel() == 0) return done(outputs);
    KernelScope scope;
    for (const at::Tensor& output : outputs) {
      int64_t copies = (output.numel() + own.numel() - 1) / own.numel();
      output.copy_(own.flatten().repeat({copies}).narrow(0, 0, output.numel()).view(output.sizes()));
    }
    return done(outputs);
  }

  std::vector<int64_t> members_;
  std::string name_;
  std::map<std::string, int> letters_;
};

// Python wraps a Backend only by way of a group.
void add_absent_peers_to_group(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  std::vector<int64_t> members = torch::jit::pop(*stack).toIntVector();
  auto group = torch::jit::pop(*stack).toCustomClass<c10d::ProcessGroup>();
  c10::intrusive_ptr<c10d::Backend> backend = c10::make_intrusive<AbsentPeers>(group->getRank(), members);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO, backend);
}

bool has_one_sender(c10d::OpType type) {
  using Type = c10d::OpType;
  return type == Type::BROADCAST || type == Type::SCATTER || type == Type::SEND || type == Type::RECV;
}

}  // namespace

bool settle_contents(c10d::OpType type, const Tensors& reads, const Tensors& writes, int members) {
  Contents known = Contents::kReal;
  bool moves = true;
  if (has_one_sender(type)) {
    // Both ends must decide alike, so only the dtype and the size count.
    const at::Tensor& message = writes.empty() ? reads.at(0) : writes[0];
    moves = holds_whole_numbers(message.scalar_type()) && message.nbytes() <= kLongestLetter;
  } else {
    if (members > 1) known = Contents::kMadeUp;
    for (const Tensors* tensors : {&reads, &writes}) {
      for (const at::Tensor& tensor : *tensors)
        known = std::max(known, contents_of(*tensor.unsafeGetTensorImpl(), !tensor.is_cpu()));
    }
    moves = known != Contents::kHollow;
  }
  for (const at::Tensor& tensor : writes) {
    if (!moves) {
      mark_unknown(*tensor.unsafeGetTensorImpl());
    } else if (known != Contents::kReal || fills_storage(*tensor.unsafeGetTensorImpl())) {
      set_contents(tensor.storage().data(), known);
    }
  }
  return moves;
}

RANKWISE_EXPORT void rankwise_register_absent_peers(const char* folder) {
  post_folder = folder;
  define_for_python<add_absent_peers_to_group>(
      "add_absent_peers_to_group(__torch__.torch.classes.c10d.ProcessGroup group, int[] members) -> ()");
}

}  // namespace rankwise
