#include "streams.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "allocator.h"
#include "backlog.h"
#include "gpu_trace.h"
#include "host_checker.h"
#include "tripwire.h"

namespace rankwise {
namespace {

constexpr c10::StreamId kMaxStreams = 1 << 16;

struct DeviceStreams {
  std::vector<Timeline*> by_id;
  std::map<c10::StreamId, c10::StreamId> taken_from_pool;
  std::vector<c10::StreamId> returned;
  c10::StreamId next_for_group = kFirstGroupStream;
};

auto& device_streams = immortal<std::array<DeviceStreams, kMaxDevices>>();
auto& timelines = immortal<std::deque<Timeline>>();
// What the host has waited for has ended for every stream, so this is never copied into theirs.
auto& host_clock = immortal<Clock>();
uint64_t launches = 0;
thread_local c10::StreamId current_ids[kMaxDevices] = {};
thread_local bool is_instrument_working = false;

}  // namespace

void Clock::include(Moment moment) {
  if (ticks_.size() <= moment.slot) ticks_.resize(moment.slot + 1);
  ticks_[moment.slot] = std::max(ticks_[moment.slot], moment.tick);
}

void Clock::join(const Clock& other) {
  for (size_t slot = other.ticks_.size(); slot-- > 0;) include({slot, other.ticks_[slot]});
}

Moment Timeline::advance(const Lock&) {
  ++launches;
  Moment moment{slot, clock.at(slot) + 1};
  clock.include(moment);
  return moment;
}

bool Timeline::follows(Moment moment, const Lock&) const {
  return clock.covers(moment) || host_clock.covers(moment);
}

c10::Stream stream_at(c10::DeviceIndex device, c10::StreamId id) {
  TORCH_CHECK(id >= 0 && id < kMaxStreams, "invalid stream id ", id);
  return c10::Stream(c10::Stream::UNSAFE, device_at(resolve(device)), id);
}

c10::Stream current_stream(c10::DeviceIndex device) {
  device = resolve(device);
  return c10::Stream(c10::Stream::UNSAFE, device_at(device), current_ids[device]);
}

c10::Stream exchange_stream(c10::Stream stream) {
  stream = stream_at(stream.device_index(), stream.id());
  return stream_at(stream.device_index(), std::exchange(current_ids[stream.device_index()], stream.id()));
}

c10::Stream pool_stream(c10::DeviceIndex device, c10::StreamId first) {
  device = resolve(device);
  Lock lock;
  return stream_at(device, first + device_streams[device].taken_from_pool[first]++ % kPoolSize);
}

c10::Stream borrow_group_stream(c10::DeviceIndex device) {
  Lock lock;
  DeviceStreams& streams = device_streams[device];
  if (streams.returned.empty()) return stream_at(device, streams.next_for_group++);
  c10::StreamId id = streams.returned.back();
  streams.returned.pop_back();
  return stream_at(device, id);
}

void return_group_stream(c10::Stream stream) {
  Lock lock;
  device_streams[stream.device_index()].returned.push_back(stream.id());
}

Timeline& timeline_of(c10::Stream stream, const Lock&) {
  auto& by_id = device_streams[resolve(stream.device_index())].by_id;
  auto id = static_cast<size_t>(stream.id());
  if (id < by_id.size() && by_id[id]) return *by_id[id];
  stream = stream_at(stream.device_index(), stream.id());
  by_id.resize(std::max(by_id.size(), id + 1));
  return *(by_id[id] = &timelines.emplace_back(Timeline{stream, timelines.size(), {}}));
}

const Timeline& timeline_at(size_t slot, const Lock&) { return timelines[slot]; }

bool host_follows(Moment moment, const Lock&) { return host_clock.covers(moment); }

uint64_t launch_count(const Lock&) { return launches; }

Clock clock_of(c10::Stream stream) {
  Lock lock;
  return timeline_of(stream, lock).clock;
}

Clock clock_of_device(c10::DeviceIndex device) {
  device = resolve(device);
  Lock lock;
  Clock clock;
  for (const Timeline* timeline : device_streams[device].by_id) {
    if (timeline) clock.join(timeline->clock);
  }
  return clock;
}

void make_wait(c10::Stream waiter, const Clock& clock) {
  Lock lock;
  timeline_of(waiter, lock).clock.join(clock);
}

void synchronize(const Clock& clock) {
  if (has_backlog()) {
    await_backlog(clock);
    raise_failure_before(clock);
  }
  if (is_instrument_working) return;
  {
    Lock lock;
    host_clock.join(clock);
  }
  if (has_holds()) release_holds_before(clock, /*has_host_waited=*/true);
  release_finished_blocks();
  lift_finished_tripwires();
  retire_finished_copies();
}

void synchronize(c10::Stream stream) {
  if (has_backlog()) gpu_trace::host_waits(stream);
  synchronize(clock_of(stream));
}

bool try_synchronize(const Clock& clock) {
  if (has_backlog() && has_backlog_before(clock)) return false;
  synchronize(clock);
  return true;
}

void catch_up(c10::Stream stream) {
  if (!has_backlog()) return;
  Clock clock = clock_of(stream);
  gpu_trace::host_waits(stream);
  await_backlog(clock);
  raise_failure_before(clock);
}

bool is_unobserved() { return is_instrument_working; }

RANKWISE_EXPORT int rankwise_exchange_unobserved(int is_on) {
  return std::exchange(is_instrument_working, is_on);
}

}  // namespace rankwise
