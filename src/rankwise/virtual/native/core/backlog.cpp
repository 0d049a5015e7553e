#include "backlog.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <thread>

#include "allocator.h"
#include "gpu_trace.h"

namespace rankwise {
namespace {

// A peer is usually only a moment behind, and waiting for it is cheaper than putting an operator off.
constexpr std::chrono::milliseconds kPatience{400};
// A GPU's queue of launches is about this long, and its host blocks too when that is full.
constexpr size_t kMostChores = 1024;
constexpr size_t kMostChoreBytes = size_t{1} << 30;

struct Failure {
  Moment moment;
  std::exception_ptr error;
  bool is_counted_on;
};

struct Hold {
  Moment moment;
  c10::Stream stream;
  std::vector<c10::Storage> storages;
};

auto& chores = immortal<std::list<ChorePtr>>();  // Unfinished, oldest first.
auto& ready_chores = immortal<std::deque<ChorePtr>>();
auto& chore_failures = immortal<std::vector<Failure>>();
auto& holds = immortal<std::list<Hold>>();
auto& chore_ready = immortal<std::condition_variable_any>();
auto& chore_ended = immortal<std::condition_variable_any>();
std::atomic<bool> has_chores_or_failures = false;
std::atomic<bool> has_any_holds = false;
size_t idle_workers = 0;
size_t chore_bytes = 0;
// The host has run out of patience, and no chore has ended since.
bool is_standing_still = false;

void note_backlog_change(const Lock&) { has_chores_or_failures = !chores.empty() || !chore_failures.empty(); }

bool clash(const Footprint& one, const Footprint& other) {
  for (const auto& [region, writes] : one) {
    for (const auto& [other_region, other_writes] : other) {
      if ((writes || other_writes) && region.overlaps(other_region)) return true;
    }
  }
  return false;
}

bool any_before(const Clock& clock, const Lock&) {
  return std::any_of(chores.begin(), chores.end(),
                     [&](const ChorePtr& chore) { return clock.covers(chore->moment); });
}

bool any_clashes(const Clock& clock, const Footprint& footprint, const Lock&) {
  return std::any_of(chores.rbegin(), chores.rend(), [&](const ChorePtr& chore) {
    return clock.covers(chore->moment) && clash(chore->footprint, footprint);
  });
}

void serve_chores();

void start_ready_chores(const Lock&) {
  for (auto place = chores.begin(); place != chores.end(); ++place) {
    Chore& chore = **place;
    auto is_ahead = [&](const ChorePtr& earlier) { return chore.follows.covers(earlier->moment); };
    if (chore.has_started || std::any_of(chores.begin(), place, is_ahead)) continue;
    chore.has_started = true;
    ready_chores.push_back(*place);
    if (ready_chores.size() > idle_workers) {
      ++idle_workers;
      std::thread(serve_chores).detach();
    }
    chore_ready.notify_one();
  }
}

// An error also ends the chores that follow this one. They move to `ended`, to be destroyed without the lock.
void end_chore(const Chore& chore, std::exception_ptr error, std::list<ChorePtr>& ended, const Lock& lock) {
  for (auto next = chores.begin(); next != chores.end();) {
    auto place = next++;
    Chore& other = **place;
    if (&other != &chore && !(error && !other.has_started && other.follows.covers(chore.moment))) continue;
    other.has_ended = true;
    other.error = error;
    chore_bytes -= other.bytes;
    ended.splice(ended.end(), chores, place);
  }
  is_standing_still = false;
  note_backlog_change(lock);
  start_ready_chores(lock);
  chore_ended.notify_all();
}

ChorePtr take_ready_chore() {
  Lock lock;
  chore_ready.wait(state_mutex, [] { return !ready_chores.empty(); });
  ChorePtr chore = std::move(ready_chores.front());
  ready_chores.pop_front();
  --idle_workers;
  return chore;
}

void serve_chores() {
  for (;;) {
    ChorePtr chore = take_ready_chore();
    std::function<void()> run = std::exchange(chore->run, nullptr);
    std::exception_ptr error;
    try {
      run();
    } catch (...) {
      error = std::current_exception();
    }
    // A transfer keeps its group alive, which must be free to close as soon as the host goes on. An operator
    // may keep a host tensor, whose release can need Python's lock, and so is released only afterwards.
    if (chore->is_transfer) run = nullptr;
    std::list<ChorePtr> ended;
    Lock lock;
    ++idle_workers;
    if (chore->has_ended) continue;  // Abandoned.
    if (error) chore_failures.push_back({chore->moment, error, chore->is_counted_on});
    end_chore(*chore, error, ended, lock);
  }
}

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const c10::Error& raised) {
    return raised.what_without_backtrace();
  } catch (const std::exception& raised) {
    return raised.what();
  } catch (...) {
    return "unknown error";
  }
}

template <class Predicate>
std::list<Hold> take_holds(Predicate is_due) {
  std::list<Hold> taken;
  Lock lock;
  for (auto next = holds.begin(); next != holds.end();) {
    if (auto place = next++; is_due(place->moment)) taken.splice(taken.end(), holds, place);
  }
  has_any_holds = !holds.empty();
  return taken;
}

}  // namespace

bool has_backlog() { return has_chores_or_failures; }

bool is_backlog_full() {
  Lock lock;
  return chores.size() >= kMostChores || chore_bytes >= kMostChoreBytes;
}

void add_to_backlog(const ChorePtr& chore, c10::Stream stream) {
  Lock lock;
  chore->follows = timeline_of(stream, lock).clock;
  chores.push_back(chore);
  for (const auto& [region, writes] : chore->footprint) chore->bytes += region.bytes();
  chore_bytes += chore->bytes;
  note_backlog_change(lock);
  start_ready_chores(lock);
}

bool has_backlog_before(const Clock& clock) {
  Lock lock;
  return any_before(clock, lock);
}

bool is_in_backlog(const Clock& clock, const Footprint& footprint) {
  Lock lock;
  return any_clashes(clock, footprint, lock);
}

bool await_footprint(const Clock& clock, const Footprint& footprint) {
  check_usable();  // A fork has the chores, but not their threads.
  Lock lock;
  while (any_clashes(clock, footprint, lock)) {
    if (is_standing_still) return false;
    is_standing_still = chore_ended.wait_for(state_mutex, kPatience) == std::cv_status::timeout;
  }
  return true;
}

void await_backlog(const Clock& clock) {
  check_usable();
  Lock lock;
  chore_ended.wait(state_mutex, [&] { return !any_before(clock, lock); });
}

bool await_or_abandon(const ChorePtr& chore, std::chrono::milliseconds timeout) {
  std::list<ChorePtr> ended;
  Lock lock;
  if (chore_ended.wait_for(state_mutex, timeout, [&] { return chore->has_ended; })) return true;
  end_chore(*chore, nullptr, ended, lock);
  return false;
}

void raise_failure_before(const Clock& clock) {
  if (is_unobserved()) return;
  Lock lock;
  auto found = std::find_if(chore_failures.begin(), chore_failures.end(),
                            [&](const Failure& failure) { return clock.covers(failure.moment); });
  if (found == chore_failures.end()) return;
  std::exception_ptr error = found->error;
  chore_failures.erase(found);
  note_backlog_change(lock);
  std::rethrow_exception(error);
}

std::exception_ptr error_of(const Chore& chore) {
  Lock lock;
  return chore.error;
}

void forget_failure(const std::exception_ptr& error) {
  Lock lock;
  std::erase_if(chore_failures, [&](const Failure& failure) { return failure.error == error; });
  note_backlog_change(lock);
}

void hold(Moment moment, c10::Stream stream, std::vector<c10::Storage> storages) {
  Lock lock;
  holds.push_back({moment, stream, std::move(storages)});
  has_any_holds = true;
}

bool has_holds() { return has_any_holds; }

void release_hold(Moment moment) {
  take_holds([&](Moment held) { return held == moment; });
}

void release_holds_before(const Clock& clock, bool has_host_waited) {
  std::list<Hold> released = take_holds([&](Moment held) { return clock.covers(held); });
  if (has_host_waited) return;
  for (const Hold& held : released) {
    for (const c10::Storage& storage : held.storages) record_stream(storage.data_ptr(), held.stream);
  }
}

c10::Storage lease(const c10::Storage& storage) {
  using Owner = std::shared_ptr<void>;
  void* data = const_cast<void*>(storage.data());
  auto owner = std::make_unique<Owner>();
  if (Block* block = block_of(storage.data_ptr())) {
    Lock lock;
    if (!block->leased) {
      c10::DataPtr borrowed(data, data, [](void*) {}, c10::kCPU);
      block->leased = std::make_shared<c10::DataPtr>(std::exchange(block->memory, std::move(borrowed)));
    }
    *owner = block->leased;
  } else {
    *owner = std::make_shared<c10::Storage>(storage);
  }
  auto release = [](void* context) { delete static_cast<Owner*>(context); };
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          c10::DataPtr(data, owner.release(), release, c10::kCPU)};
}

// For a process that is about to exit, whose peers may still need what it has queued.
// Returns the message of an error that no wait has raised, or null.
RANKWISE_EXPORT const char* rankwise_finish_backlog() {
  if (!has_backlog()) return nullptr;
  gpu_trace::host_waits_for_device();
  auto is_needed = [](const ChorePtr& chore) { return chore->is_counted_on.load(); };
  Lock lock;
  chore_ended.wait(state_mutex, [&] { return std::none_of(chores.begin(), chores.end(), is_needed); });
  for (const Failure& failure : chore_failures) {
    if (failure.is_counted_on) return (immortal<std::string>() = message_of(failure.error)).c_str();
  }
  return nullptr;
}

}  // namespace rankwise
