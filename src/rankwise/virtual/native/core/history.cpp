#include "history.h"

#include <atomic>
#include <chrono>
#include <deque>

#include "../dry/contents.h"
#include "allocator.h"

namespace rankwise {
namespace {

// Mirrored in virtual/memory.py.
struct Entry {
  int64_t action;
  int64_t device;
  int64_t stream;
  int64_t address;  // For an out-of-memory, the free bytes.
  int64_t size;
  int64_t time_us;
  const Frame* stack;
};

using OutOfMemoryObserver = void (*)(int device, size_t size, size_t capacity, size_t room);
using DeviceUseObserver = void (*)(int device, const char* file, int line);

auto& traces = immortal<std::array<std::deque<Entry>, kMaxDevices>>();
size_t max_entries = 0;
std::atomic<int> actions_with_stacks = 0;
std::atomic<OutOfMemoryObserver> out_of_memory_observer = nullptr;
std::atomic<DeviceUseObserver> device_use_observer = nullptr;
std::atomic<bool> is_use_told[kMaxDevices];
thread_local std::vector<Entry> snapshot;
thread_local std::deque<Frame> snapshot_frames;

Entry entry_for(Action action, c10::Stream stream, int64_t address, int64_t size, const Frame* stack) {
  auto now = std::chrono::system_clock::now().time_since_epoch();
  int64_t time_us = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  return {static_cast<int64_t>(action), stream.device_index(), stream.id(), address, size, time_us, stack};
}

Entry entry_for(Action action, const Block& block, const Frame* stack) {
  return entry_for(action, block.home->stream, reinterpret_cast<int64_t>(block.memory.get()), block.requested,
                   stack);
}

const Frame* stack_for_snapshot(Site site) {
  if (!site.code) return nullptr;
  const Frame* user = &snapshot_frames.emplace_back(Frame{site, nullptr});
  if (!site.library_code) return user;
  return &snapshot_frames.emplace_back(Frame{{site.library_code, site.library_line}, user});
}

void append(const Entry& entry) {
  auto& entries = traces[entry.device];
  entries.push_back(entry);
  while (entries.size() > max_entries) entries.pop_front();
}

}  // namespace

const Frame* traced_stack(Action action) {
  return actions_with_stacks >> static_cast<int>(action) & 1 ? whole_stack() : nullptr;
}

void trace(Action action, const Block& block, const Frame* stack, const Lock&) {
  if (max_entries) append(entry_for(action, block, stack));
}

void trace_out_of_memory(c10::Stream stream, size_t size, size_t room, const Frame* stack, const Lock&) {
  if (max_entries) append(entry_for(Action::kOutOfMemory, stream, room, size, stack));
}

void trace_emptied_cache(c10::DeviceIndex device, const Lock&) {
  if (max_entries) append(entry_for(Action::kEmptied, current_stream(device), 0, 0, nullptr));
}

void notify_out_of_memory(c10::DeviceIndex device, size_t size, size_t room) {
  OutOfMemoryObserver observer = out_of_memory_observer;
  if (observer && can_call_python()) observer(device, size, device_capacity(), room);
}

void note_device_use(c10::DeviceIndex device, Site site) {
  DeviceUseObserver observer = device_use_observer;
  if (!observer || is_use_told[device] || !can_call_python() || is_use_told[device].exchange(true)) return;
  if (!site.code) site = user_site();
  observer(device, site.code ? site.code->file.c_str() : nullptr, site.line);
}

// `with_stacks` has one bit for each Action.
RANKWISE_EXPORT void rankwise_record_history(size_t entries, int with_stacks, int clear) {
  Lock lock;
  if (is_dry() && max_entries) return;  // The dry run's answer comes from this trace.
  max_entries = entries;
  actions_with_stacks = with_stacks;
  if (clear) traces.fill({});
}

// The blocks, then the traces. Valid until this thread's next call.
RANKWISE_EXPORT const void* rankwise_snapshot(size_t* count) {
  snapshot = {};
  snapshot_frames.clear();
  Lock lock;
  for (const Block* block = first_block(lock); block; block = block->next) {
    const Frame* stack = block->stack ? block->stack : stack_for_snapshot(block->site);
    snapshot.push_back(entry_for(block->is_freed ? Action::kAwaitingFree : Action::kLive, *block, stack));
  }
  for (const auto& entries : traces) snapshot.insert(snapshot.end(), entries.begin(), entries.end());
  *count = snapshot.size();
  return snapshot.data();
}

// Returns the caller's frame.
RANKWISE_EXPORT const Frame* rankwise_read_frame(const Frame* frame, const char** file, const char** function,
                                                 int* line) {
  *file = frame->site.code->file.c_str();
  *function = frame->site.code->function.c_str();
  *line = frame->site.line;
  return frame->caller;
}

RANKWISE_EXPORT void rankwise_set_out_of_memory_observer(OutOfMemoryObserver observer) {
  out_of_memory_observer = observer;
}

RANKWISE_EXPORT void rankwise_set_device_use_observer(DeviceUseObserver observer) {
  for (auto& told : is_use_told) told = false;
  device_use_observer = observer;
}

}  // namespace rankwise
