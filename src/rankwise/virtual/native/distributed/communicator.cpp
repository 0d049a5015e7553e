#include "communicator.h"

#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>

#include "../core/allocator.h"
#include "../core/profile.h"
#include "../dry/contents.h"
#include "../operators/aliases.h"
#include "../operators/fallback.h"
#include "absent_peers.h"

namespace rankwise {
namespace {

// NCCL ignores the program's tags. These keep the communicators' messages apart on gloo's one connection.
constexpr int kGroupTag = 0;
constexpr int kPairTag = 1;
constexpr int kMeetingTag = 2;
// For a receive that nothing waits for, in a group that is being destroyed. Its peer may never answer.
constexpr std::chrono::seconds kLastChance{2};
constexpr const char* kLoneTransferToSelf =
    "a rank can send to itself only in one batch_isend_irecv with the matching receive";

std::atomic<int> last_group_device = -1;
std::atomic<int> dry_communicators = 0;

c10::DeviceIndex device_of(const Operation& operation) {
  std::optional<c10::DeviceIndex> device = operation.device;
  for (const Tensors* tensors : {&operation.reads, &operation.writes}) {
    for (const at::Tensor& tensor : *tensors) {
      TORCH_CHECK_VALUE(is_on_device(tensor) && tensor.layout() == at::kStrided, "Tensors must be ",
                        own_device_type, " and dense, but ", operation.name, " got one on ", tensor.device());
      TORCH_CHECK_VALUE(!device || *device == tensor.device().index(),
                        "Expected all tensors to be on the same ", "device, but found at least two devices, ",
                        device_at(*device), " and ", tensor.device(), "! (in ", operation.name, ")");
      TORCH_CHECK_TYPE(profile::lists("sent_dtypes", tensor.scalar_type()),
                       "Input tensor data type is not supported for ", profile::text("backend"),
                       " process group: ", tensor.scalar_type());
      device = tensor.device().index();
      check_backed(tensor, operation.name);
    }
  }
  TORCH_CHECK_VALUE(device, "Tensor list must be nonempty");
  return *device;
}

// Only torchrun numbers the machines, and it may be given two numbers on one host.
std::string machine() {
  char host[256] = {};
  gethostname(host, sizeof host - 1);
  const char* number = std::getenv("GROUP_RANK");
  return c10::str(host, "/", number ? number : "0");
}

// A launcher may show each rank other devices, so that all of them call their own device 0.
std::string name_on_machine(c10::DeviceIndex device) {
  const std::vector<std::string>& variables = profile::values_of("visibility_variables");
  const char* visible = std::getenv(variables.empty() ? "CUDA_VISIBLE_DEVICES" : variables[0].c_str());
  if (!visible) return std::to_string(device);
  std::istringstream names(visible);
  std::string name;
  for (int index = 0; std::getline(names >> std::ws, name, ','); ++index) {
    if (index == device) return name;
  }
  return c10::str("unlisted", int{device});
}

// Under the name that NCCL gives it, such as `nccl:all_reduce`.
void show_in_profiler(at::RecordFunction& record, const Operation& operation) {
  if (!record.isActive()) return;
  const Tensors& tensors = operation.reads.empty() ? operation.writes : operation.reads;
  std::vector<c10::IValue> inputs(tensors.begin(), tensors.end());
  record._setAsync();
  record.before(c10::str(profile::text("backend"), ":", operation.name),
                c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
}

Tensors lease_all(const Tensors& tensors, bool are_written, Footprint& footprint) {
  Tensors aliases;
  for (const at::Tensor& tensor : tensors) {
    aliases.push_back(relabel(tensor, lease(tensor.storage()), c10::DispatchKey::CPU));
    if (tensor.numel()) footprint.emplace_back(Region(*tensor.unsafeGetTensorImpl()), are_written);
  }
  return aliases;
}

// All are started before any is waited for, so the calls of a batch cannot block each other.
void run_together(const std::vector<std::pair<Start, Turn>>& calls) {
  KernelScope scope;
  std::vector<Started> all;
  for (const auto& [start, turn] : calls) all.push_back(start(turn));
  for (const Started& started : all) {
    if (started.gloo_work) started.gloo_work->wait();
    started.deliver();
  }
}

}  // namespace

Communicators::Communicators(c10::intrusive_ptr<c10d::Backend> gloo, c10::intrusive_ptr<c10d::Store> store,
                             int global_rank)
    : gloo_(std::move(gloo)),
      store_(std::move(store)),
      rank_(gloo_->getRank()),
      global_rank_(global_rank),
      waits_block_host_(c10d::getCvarBool({profile::text("blocking_wait_variable")}, false)) {}

Communicators::Communicator& Communicators::communicator_for(int peer) {
  std::lock_guard guard(mutex_);
  return by_peer_[peer];
}

// Over gloo, so that a member that dies wakes the others with an error.
void Communicators::meet(Communicator& communicator, int peer) {
  std::lock_guard guard(communicator.meeting);
  if (is_dry() && !std::exchange(communicator.has_met, true) && gloo_->getSize() > 1) ++dry_communicators;
  if (communicator.has_met || is_eager_) return;
  KernelScope scope;
  if (peer == kWholeGroup) {
    gloo_->barrier()->wait();
  } else {
    Tensors greeting{at::zeros({1}, at::kByte)}, answer{at::zeros({1}, at::kByte)};
    WorkPtr sending = gloo_->send(greeting, peer, kMeetingTag);
    gloo_->recv(answer, peer, kMeetingTag)->wait();
    sending->wait();
  }
  communicator.has_met = true;
}

c10::Stream Communicators::own_stream(Communicator& communicator, c10::DeviceIndex device) {
  std::lock_guard guard(mutex_);
  auto found = communicator.streams.find(device);
  if (found != communicator.streams.end()) return found->second;
  return communicator.streams.emplace(device, borrow_group_stream(device)).first->second;
}

// NCCL refuses two ranks on one device. Whichever claims it second finds out, so neither has to wait.
void Communicators::claim_device(const Operation& operation, c10::DeviceIndex device) {
  last_group_device = device;
  size_t round;
  {
    std::lock_guard guard(mutex_);
    auto& devices = devices_by_peer_[operation.peer];
    if (std::find(devices.begin(), devices.end(), device) != devices.end()) return;
    round = devices.size();
    devices.push_back(device);
  }
  std::string members = operation.peer < 0
                            ? "all"
                            : c10::str(std::min(rank_, operation.peer), "-", std::max(rank_, operation.peer));
  Side ours = side_at(user_site(), operation.name);
  ours.device = device;
  ours.rank = global_rank_;
  std::string claim = c10::str(global_rank_, " ", ours.line, " ", ours.op, " ", ours.file ? ours.file : "");
  std::string key = c10::str("vccl/", members, "/", round, "/", machine(), "/", name_on_machine(device));
  std::string holder = store_->compareSet(key, std::string(), claim);
  if (holder == claim) return;

  Side theirs = ours;
  std::string op, file;
  std::istringstream fields(holder);
  std::getline(fields >> theirs.rank >> theirs.line >> op >> std::ws, file, '\0');
  if (theirs.rank == global_rank_) return;  // From an earlier group on the same store.
  theirs.op = op.c_str();
  theirs.file = file.empty() ? nullptr : file.c_str();
  report({FaultKind::kSharedDevice, theirs, ours, {}});
}

// With `mutex_` held.
void Communicators::add_call(Bundle& bundle, const Operation& operation, Start start, int tag) {
  if (is_dry() && !settle_contents(operation.type, operation.reads, operation.writes, gloo_->getSize()))
    start = [](const Turn&) { return Started{}; };
  Footprint& footprint = bundle.chore->footprint;
  Turn turn{lease_all(operation.reads, false, footprint), lease_all(operation.writes, true, footprint), tag};
  bundle.calls.emplace_back(std::move(start), std::move(turn));
  bundle.is_async = operation.is_async;
  bundle.only_receives &= operation.type == c10d::OpType::RECV;
  for (const at::Tensor& tensor : operation.recorded)
    record_stream(tensor.storage().data_ptr(), *bundle.stream);
  if (operation.peer == rank_) bundle.unmatched_sends_to_self += operation.writes.empty() ? 1 : -1;
  for (const Tensors* tensors : {&operation.reads, &operation.writes}) {
    for (const at::Tensor& tensor : *tensors) {
      if (operation.peer != kWholeGroup) {
        record_stream(tensor.storage().data_ptr(), *bundle.stream);
      } else {
        bundle.held.push_back(tensor.storage());
      }
    }
  }
}

// With `mutex_` held.
void Communicators::queue(Bundle& bundle, Communicator& communicator) {
  Chore& chore = *bundle.chore;
  chore.run = [calls = std::move(bundle.calls)] { run_together(calls); };
  chore.is_transfer = true;
  chore.is_counted_on = !bundle.only_receives;
  if (bundle.is_async && !bundle.held.empty()) hold(chore.moment, *bundle.stream, std::move(bundle.held));
  add_to_backlog(bundle.chore, *bundle.stream);
  communicator.latest = clock_of(*bundle.stream);
  std::erase_if(communicator.queued, [](const auto& other) { return other.expired(); });
  communicator.queued.push_back(bundle.chore);
}

WorkPtr Communicators::run(const Operation& operation, Start start) {
  TORCH_CHECK(!profile::lists("missing_calls", operation.name), "Backend ", profile::text("backend"),
              " does not support ", operation.name);
  c10::DeviceIndex device = device_of(operation);
  std::unique_lock guard(mutex_);
  bool is_batched = batch_.has_value();
  guard.unlock();
  TORCH_CHECK_VALUE(is_batched || operation.peer != rank_, kLoneTransferToSelf);
  at::RecordFunction record(at::RecordScope::USER_SCOPE);
  show_in_profiler(record, operation);
  if (!operation.is_device_guessed) claim_device(operation, device);

  int peer = is_batched || is_eager_ ? kWholeGroup : operation.peer;
  Communicator& communicator = communicator_for(peer);
  meet(communicator, peer);
  c10::Stream current = current_stream(device);
  c10::Stream stream = operation.is_async || is_batched ? own_stream(communicator, device) : current;
  if (is_backlog_full()) catch_up(current);
  raise_failure_before(clock_of(current));
  Launch launch(operation.name, stream, Launch::Order::kAlongsideBacklog);
  for (const at::Tensor& tensor : operation.reads) launch.touch(*tensor.unsafeGetTensorImpl(), false);
  for (const at::Tensor& tensor : operation.writes) launch.touch(*tensor.unsafeGetTensorImpl(), true);

  Bundle alone;
  guard.lock();
  Bundle& bundle = batch_ && is_batched ? *batch_ : alone;
  TORCH_CHECK_VALUE(!bundle.stream || *bundle.stream == stream, "Expecting one device only in a batch");
  bundle.stream = stream;
  make_wait(stream, clock_of(current));
  make_wait(stream, communicator.latest);
  bundle.chore->moment = launch.enqueue();
  add_call(bundle, operation, std::move(start), peer == kWholeGroup ? kGroupTag : kPairTag);
  if (&bundle == &alone) queue(alone, communicator);
  guard.unlock();

  launch.report_fault();
  if (is_batched || !operation.is_async) return nullptr;
  // The result of a send, or of a reduction on another rank, is the input.
  Tensors outputs = operation.writes.empty() ? operation.reads : operation.writes;
  return c10::make_intrusive<VcclWork>(rank_, operation.type, alone.chore, stream, std::move(outputs),
                                       waits_block_host_);
}

std::optional<c10::DeviceIndex> Communicators::used_device() {
  std::lock_guard guard(mutex_);
  if (devices_by_peer_.empty()) return std::nullopt;
  return devices_by_peer_.begin()->second.front();
}

void Communicators::start_batch() {
  std::optional<Bundle> unfinished;
  std::lock_guard guard(mutex_);
  unfinished = std::exchange(batch_, Bundle{});
}

WorkPtr Communicators::end_batch() {
  std::optional<Bundle> batch;
  {
    std::lock_guard guard(mutex_);
    batch = std::exchange(batch_, std::nullopt);
    if (!batch || batch->calls.empty()) return nullptr;
    TORCH_CHECK_VALUE(batch->unmatched_sends_to_self == 0, kLoneTransferToSelf);
    queue(*batch, by_peer_[kWholeGroup]);
  }
  if (!batch->is_async) {
    make_wait(current_stream(batch->stream->device_index()), clock_of(*batch->stream));
    return nullptr;
  }
  return c10::make_intrusive<VcclWork>(rank_, c10d::OpType::COALESCED, batch->chore, *batch->stream,
                                       Tensors{}, waits_block_host_);
}

// As NCCL does, this lets the queued calls finish.
void Communicators::close() {
  std::vector<ChorePtr> queued;
  std::vector<c10::Stream> streams;
  {
    std::lock_guard guard(mutex_);
    for (auto& [peer, communicator] : by_peer_) {
      for (const auto& weak : std::exchange(communicator.queued, {})) {
        if (ChorePtr chore = weak.lock()) queued.push_back(std::move(chore));
      }
      for (const auto& [device, stream] : std::exchange(communicator.streams, {})) streams.push_back(stream);
    }
  }
  for (const ChorePtr& chore : queued) {
    if (!chore->is_counted_on) await_or_abandon(chore, kLastChance);
  }
  for (const ChorePtr& chore : queued) {
    Clock end;
    end.include(chore->moment);
    await_backlog(end);
    if (!chore->is_counted_on) forget_failure(error_of(*chore));
  }
  for (c10::Stream stream : streams) {
    synchronize(clock_of(stream));
    return_group_stream(stream);
  }
}

RANKWISE_EXPORT int rankwise_count_dry_communicators() { return dry_communicators; }

// The device of the latest communication, or -1 if there was none since the last call.
RANKWISE_EXPORT int rankwise_take_group_device() { return last_group_device.exchange(-1); }

}  // namespace rankwise
