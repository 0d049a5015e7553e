// Streams as vector clocks. Most operators run at once; the clocks say what a GPU would have ordered.
#pragma once

#include <c10/core/Stream.h>

#include <memory>
#include <vector>

#include "device.h"

namespace rankwise {

// One piece of work: the `tick`-th on the stream whose clock entry is `slot`.
struct Moment {
  size_t slot = 0;
  uint64_t tick = 0;
  bool operator==(const Moment&) const = default;
};

class Clock {
 public:
  bool covers(Moment moment) const { return moment.tick <= at(moment.slot); }
  uint64_t at(size_t slot) const { return slot < ticks_.size() ? ticks_[slot] : 0; }
  void include(Moment moment);
  void join(const Clock& other);

 private:
  std::vector<uint64_t> ticks_;
};

struct Timeline {
  c10::Stream stream;
  size_t slot;
  Clock clock;

  Moment advance(const Lock&);
  // Whether work launched here now would start after `moment` has ended.
  bool follows(Moment moment, const Lock&) const;
};

// Stream 0 is the default. Two pools follow, as on CUDA, and then the streams of process groups.
constexpr c10::StreamId kPoolSize = 32;
constexpr c10::StreamId kFirstUserStream = 1;
constexpr c10::StreamId kFirstCallbackStream = kFirstUserStream + kPoolSize;
constexpr c10::StreamId kFirstGroupStream = kFirstCallbackStream + kPoolSize;

c10::Stream stream_at(c10::DeviceIndex device, c10::StreamId id);
c10::Stream current_stream(c10::DeviceIndex device);
c10::Stream exchange_stream(c10::Stream stream);
c10::Stream pool_stream(c10::DeviceIndex device, c10::StreamId first);
c10::Stream borrow_group_stream(c10::DeviceIndex device);
void return_group_stream(c10::Stream stream);

Timeline& timeline_of(c10::Stream stream, const Lock&);
const Timeline& timeline_at(size_t slot, const Lock&);
// Whether the host has waited for `moment`.
bool host_follows(Moment moment, const Lock&);
uint64_t launch_count(const Lock&);

Clock clock_of(c10::Stream stream);
Clock clock_of_device(c10::DeviceIndex device);
void make_wait(c10::Stream waiter, const Clock& clock);
void synchronize(const Clock& clock);
void synchronize(c10::Stream stream);
// As `synchronize`, but gives up if that would mean waiting for a peer.
bool try_synchronize(const Clock& clock);
// Blocks until the stream has no backlog. It is our own need, so it orders nothing for the program.
void catch_up(c10::Stream stream);
// Whether this thread is doing an instrument's work, which is not checked and whose waits order nothing.
bool is_unobserved();

}  // namespace rankwise
