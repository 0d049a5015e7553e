// The work that cannot end at once: communication, and the operators that need what it brings.
//
// The host only adds to the backlog, as it only queues work on a GPU. A chore starts on a thread of its own
// once all the chores that its stream follows have ended. Call these without the state lock.
#pragma once

#include <c10/core/Storage.h>

#include <atomic>
#include <chrono>
#include <functional>

#include "region.h"
#include "streams.h"

namespace rankwise {

// The memory that some work touches, and whether it writes there.
using Footprint = std::vector<std::pair<Region, bool>>;

struct Chore {
  std::function<void()> run;
  Footprint footprint;
  bool is_transfer = false;
  // False for a receive that nothing waits for, which may be listening for a message that never comes.
  std::atomic<bool> is_counted_on = true;
  Moment moment;

  // The backlog's own, under the state lock.
  Clock follows;
  size_t bytes = 0;  // The host memory that it keeps alive, though the program may have freed it.
  bool has_started = false;
  bool has_ended = false;
  std::exception_ptr error;
};
using ChorePtr = std::shared_ptr<Chore>;

bool has_backlog();
// Whether the host has run as far ahead of its peers as it may.
bool is_backlog_full();
void add_to_backlog(const ChorePtr& chore, c10::Stream stream);

bool has_backlog_before(const Clock& clock);
// Whether a chore that `clock` covers would clash with work that has this footprint.
bool is_in_backlog(const Clock& clock, const Footprint& footprint);
// Waits until that is no longer so. False if the backlog stands still for a while first.
bool await_footprint(const Clock& clock, const Footprint& footprint);
void await_backlog(const Clock& clock);
// False if the time ran out, in which case nothing waits for the chore any longer.
bool await_or_abandon(const ChorePtr& chore, std::chrono::milliseconds timeout);

// A chore's error is raised once, by the first later work that follows it, as a GPU's errors are.
void raise_failure_before(const Clock& clock);
std::exception_ptr error_of(const Chore& chore);
void forget_failure(const std::exception_ptr& error);

// NCCL keeps the tensors of an asynchronous collective until wait(), or else until the collective has ended.
void hold(Moment moment, c10::Stream stream, std::vector<c10::Storage> storages);
bool has_holds();
void release_hold(Moment moment);
// Unless the host has waited, the memory is left to the allocator as by record_stream.
void release_holds_before(const Clock& clock, bool has_host_waited);

// Keeps an allocation's host memory for a chore. For the allocator, the program can still free it.
c10::Storage lease(const c10::Storage& storage);

}  // namespace rankwise
