#include "allocator.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <atomic>
#include <cstring>
#include <list>

#include "../dry/contents.h"
#include "checker.h"
#include "history.h"
#include "host_memory.h"
#include "host_room.h"
#include "reuse.h"

namespace rankwise {
namespace {

using c10::CachingDeviceAllocator::DeviceStats;

constexpr size_t kBlockGrain = 512;
constexpr size_t kSegmentGrain = 2 << 20;
// A host cannot run further ahead of a real device than its queue of launches is long.
constexpr uint64_t kLaunchQueueDepth = 1024;
// The host is asked for its room once for this many bytes. Its margin is wider.
constexpr size_t kHostStep = 32 << 20;

struct HeldBlock {
  std::unique_ptr<Block> block;
  std::vector<Moment> until;
  uint64_t freed_at_launch;
};

// Blocks are moved here under the lock, and destroyed once it is released.
using Graveyard = std::list<HeldBlock>;

auto& device_stats = immortal<std::array<DeviceStats, kMaxDevices>>();
auto& held_blocks = immortal<std::list<HeldBlock>>();
Block* all_blocks = nullptr;
// What set_per_process_memory_fraction keeps from this process.
std::array<size_t, kMaxDevices> withheld{};
std::atomic<size_t> bytes_since_asking_host = 0;

size_t round_up(size_t size, size_t grain) {
  return size > SIZE_MAX - grain ? SIZE_MAX : (size + grain - 1) / grain * grain;
}

void change(c10::CachingAllocator::StatArray& stats, const Block& block, int64_t amount) {
  for (auto* stat : {&stats[0], &stats[block.is_large() ? 2 : 1]}) {
    amount < 0 ? stat->decrease(-amount) : stat->increase(amount);
  }
}

// There is no fragmentation: the reserve is the most that has been active, in whole segments.
void fit_reserve(DeviceStats& stats, bool may_shrink) {
  size_t active = stats.active_bytes[0].current, reserved = stats.reserved_bytes[0].current;
  size_t needed = std::min(round_up(active, kSegmentGrain), std::max(device_capacity(), active));
  if (needed > reserved) {
    stats.reserved_bytes[0].increase(needed - reserved);
    stats.segment[0].increase(1);
    ++stats.num_device_alloc;
  } else if (may_shrink && needed < reserved) {
    stats.reserved_bytes[0].decrease(reserved - needed);
    stats.segment[0].decrease(stats.segment[0].current - (needed > 0));
    ++stats.num_device_free;
  }
}

void complete_free(Block& block, const Lock& lock) {
  DeviceStats& stats = device_stats[block.device()];
  change(stats.active, block, -1);
  change(stats.active_bytes, block, -block.size);
  change(stats.requested_bytes, block, -block.requested);
  (block.previous ? block.previous->next : all_blocks) = block.next;
  if (block.next) block.next->previous = block.previous;
  trace(Action::kFreeCompleted, block, nullptr, lock);
}

void release_held(Graveyard& graveyard, std::list<HeldBlock>::iterator held, const Lock& lock) {
  complete_free(*held->block, lock);
  graveyard.splice(graveyard.end(), held_blocks, held);
}

void release_overdue(Graveyard& graveyard, const Lock& lock) {
  while (!held_blocks.empty() &&
         held_blocks.front().freed_at_launch + kLaunchQueueDepth < launch_count(lock)) {
    release_held(graveyard, held_blocks.begin(), lock);
  }
}

template <class Predicate>
void release_where(Graveyard& graveyard, const Lock& lock, Predicate is_due) {
  for (auto next = held_blocks.begin(); next != held_blocks.end();) {
    if (auto held = next++; is_due(*held)) release_held(graveyard, held, lock);
  }
}

void release_device(Graveyard& graveyard, c10::DeviceIndex device, const Lock& lock) {
  release_where(graveyard, lock, [&](const HeldBlock& held) { return held.block->device() == device; });
}

size_t room_left(c10::DeviceIndex device) {
  size_t taken = device_stats[device].active_bytes[0].current + withheld[device];
  return device_capacity() - std::min(device_capacity(), taken);
}

bool make_room(Graveyard& graveyard, size_t size, c10::DeviceIndex device, const Lock& lock) {
  release_overdue(graveyard, lock);
  // A dry run goes on past the limit, to say how much is lacking.
  if (size <= room_left(device) || is_dry()) return true;
  ++device_stats[device].num_alloc_retries;
  release_device(graveyard, device, lock);
  return size <= room_left(device);
}

[[noreturn]] void out_of_memory(size_t size, c10::DeviceIndex device, size_t room_on_host = SIZE_MAX) {
  const Frame* stack = traced_stack(Action::kOutOfMemory);
  size_t room, allocated;
  {
    Lock lock;
    room = std::min(room_left(device), room_on_host);
    allocated = device_stats[device].allocated_bytes[0].current;
    ++device_stats[device].num_ooms;
    trace_out_of_memory(current_stream(device), size, room, stack, lock);
  }
  notify_out_of_memory(device, size, room);
  using c10::CachingAllocator::format_size;
  TORCH_CHECK_WITH(
      OutOfMemoryError, false,
      own_device_type == c10::kPrivateUse1 ? "Virtual device" : c10::DeviceTypeName(own_device_type),
      " out of memory. Tried to allocate ", format_size(size), ". ", device_at(device),
      " has a total capacity of ", format_size(device_capacity()), " of which ", format_size(room),
      " is free. ", format_size(allocated), " is allocated by PyTorch.",
      room == room_on_host ? " The virtual device lives in the host's memory, which has no more." : "");
}

size_t unwritten_bytes() {
  size_t resident = resident_bytes(), active = 0;
  Lock lock;
  for (int device = 0; device < device_count(); ++device)
    active += device_stats[device].active_bytes[0].current;
  return active - std::min(active, resident);
}

// Memory that nobody has written to is missing from the host's figures, so other ranks count on it too.
// That is safe up to a fair share. Past it, this process takes its pages at once and asks between steps.
void claim_from_host(char* memory, size_t size, c10::DeviceIndex device) {
  if (unwritten_bytes() + size <= host_room() / device_count()) return;
  if (unwritten_bytes() > 0) {
    Lock lock;
    // A running kernel's blocks have no owner here, and another thread may be freeing them.
    for (Block* block = all_blocks; block; block = block->next) {
      if (block->memory.get_context()) make_resident(block->memory.get(), block->requested);
    }
  }
  for (size_t claimed = 0; claimed < size; claimed += kHostStep) {
    if (size_t room = host_room(); room < size - claimed) out_of_memory(size, device, room + claimed);
    make_resident(memory + claimed, std::min(kHostStep, size - claimed));
  }
}

void check_fits(size_t size, c10::DeviceIndex device) {
  {
    Graveyard graveyard;
    Lock lock;
    if (make_room(graveyard, round_up(size, kBlockGrain), device, lock)) return;
  }
  out_of_memory(size, device);
}

// Returns false if the free needs a Python line and has been given none.
bool try_free(std::unique_ptr<Block>& block, const Site* site, const Frame* stack) {
  Lock lock;
  if (!site && (!block->recorded.empty() || is_used_elsewhere(*block, lock))) return false;
  DeviceStats& stats = device_stats[block->device()];
  change(stats.allocation, *block, -1);
  change(stats.allocated_bytes, *block, -block->size);
  block->is_freed = true;
  trace(Action::kFreeRequested, *block, stack, lock);
  leave_ghosts(*block, site ? *site : Site{}, lock);
  if (block->recorded.empty()) {
    complete_free(*block, lock);
    return true;
  }
  std::vector<Moment> until;
  for (Timeline* timeline : block->recorded) until.push_back(timeline->advance(lock));
  held_blocks.push_back({std::move(block), std::move(until), launch_count(lock)});
  return true;
}

void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  if (try_free(block, nullptr, nullptr)) return;
  Site site = is_checking() ? user_site() : Site{};
  try_free(block, &site, traced_stack(Action::kFreeRequested));
}

bool try_admit(Block& block, c10::Stream stream) {
  Graveyard graveyard;
  Lock lock;
  if (!make_room(graveyard, block.size, stream.device_index(), lock)) return false;
  block.home = &timeline_of(stream, lock);
  DeviceStats& stats = device_stats[stream.device_index()];
  change(stats.allocation, block, 1);
  change(stats.active, block, 1);
  change(stats.allocated_bytes, block, block.size);
  change(stats.active_bytes, block, block.size);
  change(stats.requested_bytes, block, block.requested);
  fit_reserve(stats, false);
  if ((block.next = std::exchange(all_blocks, &block))) block.next->previous = &block;
  inherit_ghosts(block, lock);
  trace(Action::kAlloc, block, block.stack, lock);
  return true;
}

template <class Visit>
void for_each_stat(c10::DeviceIndex device, Visit visit) {
  device = resolve(device);
  Lock lock;
  DeviceStats& stats = device_stats[device];
  for (auto* array : {&stats.allocation, &stats.segment, &stats.active, &stats.allocated_bytes,
                      &stats.reserved_bytes, &stats.active_bytes, &stats.requested_bytes}) {
    for (auto& stat : *array) visit(stats, stat);
  }
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    c10::DeviceIndex device = current_device();
    if (size == 0) return {nullptr, device_at(device)};
    if (is_dry())
      return adopt(dry_allocator()->allocate(size), size, device, is_checking() ? user_site() : Site{});
    void* memory = allocate_on_host(size, device, c10::alloc_cpu, c10::free_cpu);
    return adopt({memory, memory, c10::free_cpu, c10::kCPU}, size, device,
                 is_checking() ? user_site() : Site{});
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {
    Graveyard graveyard;
    Lock lock;
    for (int device = 0; device < device_count(); ++device) {
      release_device(graveyard, device, lock);
      fit_reserve(device_stats[device], true);
      if (is_dry()) trace_emptied_cache(device, lock);
    }
  }
  void recordStream(const c10::DataPtr& pointer, c10::Stream stream) override {
    record_stream(pointer, stream);
  }
  DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    device = resolve(device);
    Lock lock;
    return device_stats[device];
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    for_each_stat(device, [](DeviceStats& stats, auto& stat) {
      stat.reset_accumulated();
      stats.num_ooms = stats.num_alloc_retries = stats.num_device_alloc = stats.num_device_free = 0;
    });
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    for_each_stat(device, [](DeviceStats&, auto& stat) { stat.reset_peak(); });
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    size_t reserved = getDeviceStats(device).reserved_bytes[0].current;
    size_t free = device_capacity() - std::min(reserved, device_capacity());
    if (is_dry()) return {free, device_capacity()};
    // Every rank may take all that it is told of.
    return {std::min(free, host_room() / device_count()), device_capacity()};
  }
};

}  // namespace

c10::Allocator* device_allocator() {
  static auto& allocator = immortal<DeviceAllocator>();
  return &allocator;
}

void register_allocators() {
  // A build of torch for CUDA has registered its own.
  c10::SetAllocator(own_device_type, device_allocator(), /*priority=*/UINT8_MAX);
  register_host_allocators();
}

void* allocate_on_host(size_t size, c10::DeviceIndex device, c10::function_ref<void*(size_t)> allocate,
                       c10::DeleterFnPtr free) {
  check_fits(size, device);
  if (is_dry() || (bytes_since_asking_host += size) < kHostStep) return allocate(size);
  size_t room = host_room();
  room -= std::min(room, unwritten_bytes());
  if (room < size) out_of_memory(size, device, room);
  std::unique_ptr<void, c10::DeleterFnPtr> memory(allocate(size), free);
  claim_from_host(static_cast<char*>(memory.get()), size, device);
  bytes_since_asking_host = 0;
  return memory.release();
}

c10::DataPtr adopt(c10::DataPtr memory, size_t size, c10::DeviceIndex device, Site site) {
  if (size == 0) return {nullptr, device_at(device)};
  check_usable();
  auto block = std::make_unique<Block>();
  block->memory = std::move(memory);
  block->requested = size;
  block->size = round_up(size, kBlockGrain);
  block->site = site;
  block->stack = traced_stack(Action::kAlloc);
  if (!try_admit(*block, current_stream(device))) out_of_memory(size, device);
  // dist.barrier() allocates one byte on whichever device is current.
  if (size > 1) note_device_use(device, site);
  void* address = block->memory.get();
  return {address, block.release(), free_block, device_at(device)};
}

Block* block_of(const c10::DataPtr& pointer) { return pointer.cast_context<Block>(free_block); }

void record_stream(const c10::DataPtr& pointer, c10::Stream stream) {
  TORCH_CHECK(stream.device_type() == own_device_type,
              "record_stream() needs a stream of the tensor's device type");
  Block* block = block_of(pointer);
  if (!block) return;
  Lock lock;
  Timeline* timeline = &timeline_of(stream, lock);
  auto& recorded = block->recorded;
  if (timeline != block->home && std::find(recorded.begin(), recorded.end(), timeline) == recorded.end()) {
    recorded.push_back(timeline);
  }
}

void resize_storage(const c10::Storage& storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr grown = device_allocator()->allocate(size);
  if (size_t kept = std::min(size, storage.nbytes()); kept && storage.data()) {
    Launch launch("resize_", current_stream(storage.device().index()));
    if (is_dry()) {
      dry_allocator()->copy_data(grown.get(), storage.data(), kept);
    } else {
      std::memcpy(grown.get(), storage.data(), kept);
    }
    launch.touch(storage.data_ptr(), Region(storage.data(), kept), false);
    launch.touch(grown, Region(grown.get(), kept), true);
    launch.commit();
  }
  storage.set_data_ptr_noswap(std::move(grown));
  storage.set_nbytes(size);
}

void release_finished_blocks() {
  Graveyard graveyard;
  Lock lock;
  release_where(graveyard, lock, [&](const HeldBlock& held) {
    return std::all_of(held.until.begin(), held.until.end(),
                       [&](Moment end) { return host_follows(end, lock); });
  });
}

const Block* first_block(const Lock&) { return all_blocks; }

RANKWISE_EXPORT void rankwise_withhold(int device, size_t size) {
  Lock lock;
  withheld[device] = size;
}

}  // namespace rankwise
