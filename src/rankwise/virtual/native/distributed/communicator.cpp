#include "communicator.h"

#include <ATen/record_function.h>

#include <cstdlib>
#include <sstream>

#include "../operators/aliases.h"
#include "../operators/fallback.h"

namespace rankwise {
namespace {

std::atomic<int> last_group_device = -1;

c10::DeviceIndex device_of(const Operation& operation) {
  std::optional<c10::DeviceIndex> device = operation.device;
  for (const Tensors* tensors : {&operation.reads, &operation.writes}) {
    for (const at::Tensor& tensor : *tensors) {
      TORCH_CHECK_VALUE(is_on_device(tensor) && tensor.layout() == at::kStrided, "Tensors must be ",
                        kDeviceType, " and dense, but ", operation.name, " got one on ", tensor.device());
      TORCH_CHECK_VALUE(!device || *device == tensor.device().index(),
                        "Expected all tensors to be on the same ", "device, but found at least two devices, ",
                        device_at(*device), " and ", tensor.device(), "! (in ", operation.name, ")");
      device = tensor.device().index();
      check_backed(tensor, operation.name);
    }
  }
  TORCH_CHECK_VALUE(device, "Tensor list must be nonempty");
  return *device;
}

// As torchrun numbers them.
const char* machine() {
  const char* number = std::getenv("GROUP_RANK");
  return number ? number : "0";
}

// Under the name that NCCL gives it, such as `nccl:all_reduce`.
void show_in_profiler(at::RecordFunction& record, const Operation& operation) {
  if (!record.isActive()) return;
  const Tensors& tensors = operation.reads.empty() ? operation.writes : operation.reads;
  std::vector<c10::IValue> inputs(tensors.begin(), tensors.end());
  record._setAsync();
  record.before(c10::str(kDeviceType == c10::kCUDA ? "nccl:" : "vccl:", operation.name),
                c10::ArrayRef<const c10::IValue>(inputs.data(), inputs.size()));
}

}  // namespace

// Sends and receives have a stream for each peer and direction, so waiting for one never waits for the other.
c10::Stream Communicator::stream_for(const Operation& operation, c10::DeviceIndex device) {
  if (!operation.is_async) return current_stream(device);
  std::lock_guard guard(mutex_);
  auto key = std::tuple(device, operation.peer, operation.type == c10d::OpType::SEND);
  auto found = streams_.find(key);
  return found != streams_.end() ? found->second
                                 : streams_.emplace(key, borrow_group_stream(device)).first->second;
}

// NCCL refuses two ranks on one device. Whichever claims it second finds out, so neither has to wait.
void Communicator::claim_device(const Operation& operation, c10::DeviceIndex device) {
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
  std::string key = c10::str("vccl/", members, "/", round, "/", machine(), "/", int{device});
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

WorkPtr Communicator::run(const Operation& operation, const std::function<Started()>& start) {
  c10::DeviceIndex device = device_of(operation);
  at::RecordFunction record(at::RecordScope::USER_SCOPE);
  show_in_profiler(record, operation);
  if (!operation.is_device_guessed) claim_device(operation, device);
  c10::Stream stream = stream_for(operation, device);
  make_wait(stream, clock_of(current_stream(device)));

  auto transfer =
      std::make_shared<GlooTransfer>(stream, operation.reads, operation.writes, operation.peer >= 0);
  for (const auto& earlier : transfers_before(clock_of(stream))) {
    if (static_cast<GlooTransfer&>(*earlier).conflicts_with(*transfer)) earlier->land();
  }
  Launch launch(operation.name, stream, Launch::Order::kAlongsideTransfers);
  for (const at::Tensor& tensor : operation.reads) launch.touch(*tensor.unsafeGetTensorImpl(), false);
  for (const at::Tensor& tensor : operation.writes) launch.touch(*tensor.unsafeGetTensorImpl(), true);
  {
    KernelScope scope;
    transfer->start(start());
  }
  transfer->moment = launch.enqueue();
  add_transfer(transfer);
  {
    std::lock_guard guard(mutex_);
    std::erase_if(in_flight_, [](const auto& other) { return other.expired(); });
    in_flight_.push_back(transfer);
    if (batch_) batch_->push_back(transfer);
  }
  launch.report_fault();
  // The result of a send, or of a reduction on another rank, is the input.
  Tensors outputs = operation.writes.empty() ? operation.reads : operation.writes;
  return c10::make_intrusive<VcclWork>(rank_, operation.type, VcclWork::Transfers{transfer},
                                       std::move(outputs));
}

std::optional<c10::DeviceIndex> Communicator::used_device() {
  std::lock_guard guard(mutex_);
  if (devices_by_peer_.empty()) return std::nullopt;
  return devices_by_peer_.begin()->second.front();
}

void Communicator::start_batch() {
  std::lock_guard guard(mutex_);
  batch_.emplace();
}

WorkPtr Communicator::end_batch() {
  std::unique_lock guard(mutex_);
  auto transfers = std::exchange(batch_, std::nullopt).value_or(VcclWork::Transfers{});
  guard.unlock();
  return c10::make_intrusive<VcclWork>(rank_, c10d::OpType::COALESCED, std::move(transfers), Tensors{});
}

void Communicator::close() {
  std::unique_lock guard(mutex_);
  auto in_flight = std::exchange(in_flight_, {});
  auto streams = std::exchange(streams_, {});
  guard.unlock();
  for (const auto& weak : in_flight) {
    if (auto transfer = weak.lock()) transfer->abandon();
  }
  for (const auto& [key, stream] : streams) {
    synchronize(clock_of(stream));
    return_group_stream(stream);
  }
}

// The device of the latest communication, or -1 if there was none since the last call.
RANKWISE_EXPORT int rankwise_take_group_device() { return last_group_device.exchange(-1); }

}  // namespace rankwise
