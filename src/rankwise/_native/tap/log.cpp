// Starts and ends the log, and hands its tables to Python.
#include "log.h"

#include <pthread.h>

#include <utility>

namespace rankwise::tap {
namespace {

// A forked child, such as a DataLoader's worker, must not inherit a locked mutex or a growing log.
[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] { mutex.lock(); },
    [] { mutex.unlock(); },
    [] {
      is_on = false;
      mutex.unlock();
    });

template <typename Table>
std::string bytes_of(const Table& table) {
  return {reinterpret_cast<const char*>(table.data()), table.size() * sizeof(table[0])};
}

}  // namespace

RANKWISE_EXPORT void rankwise_start() {
  ++generation;
  is_on = true;
}

RANKWISE_EXPORT void rankwise_stop() {
  is_on = false;
  Log old;
  {
    std::lock_guard lock(mutex);
    ++generation;
    std::swap(old, seen);
  }
  release_code_objects(old.frames);
}

RANKWISE_EXPORT int64_t rankwise_position() {
  std::lock_guard lock(mutex);
  return static_cast<int64_t>(seen.times.size());
}

// All tables as of one instant, in the order that allocation_tap.py expects.
RANKWISE_EXPORT void rankwise_read(void (*receive)(const char*, size_t)) {
  std::unique_lock lock(mutex);
  std::string tables[] = {
      seen.names,           bytes_of(seen.frames),   bytes_of(seen.stacks),
      bytes_of(seen.sites), bytes_of(seen.blocks),   bytes_of(seen.times),
      bytes_of(seen.failures), bytes_of(seen.backward_moments), bytes_of(seen.record_stream_calls),
  };
  lock.unlock();
  for (std::string& table : tables) {
    std::string sent = std::move(table);
    receive(sent.data(), sent.size());
  }
}

}  // namespace rankwise::tap
