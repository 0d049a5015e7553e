#include "tripwire.h"

#include <signal.h>
#include <sys/mman.h>

#include <atomic>

#include "host_memory.h"

namespace rankwise {
namespace {

struct Tripwire {
  char* pages;
  size_t size;
  Moment until;
  const void* owner;
  Tripped tripped;
};

// Nobody touches watched memory under the state lock, so the signal's handler can take it.
auto& tripwires = immortal<std::vector<Tripwire>>();
std::atomic<bool> has_tripwires = false;
struct sigaction outer_action;

void on_bad_access(int, siginfo_t*, void*);

bool is_handler_ours() {
  struct sigaction current;
  sigaction(SIGSEGV, nullptr, &current);
  return current.sa_sigaction == on_bad_access;
}

template <class Predicate>
void lift_where(const Lock&, Predicate is_due) {
  std::erase_if(tripwires, [&](const Tripwire& wire) {
    return is_due(wire) && mprotect(wire.pages, wire.size, PROT_READ | PROT_WRITE) == 0;
  });
  has_tripwires = !tripwires.empty();
  if (tripwires.empty() && is_handler_ours()) {
    sigaction(SIGSEGV, &outer_action, nullptr);
    outer_action = {};  // If that handler leads back here, the default ends the process.
  }
}

// The touching instruction runs again when this returns. A real crash then reaches the outer handler.
void on_bad_access(int number, siginfo_t* info, void*) {
  const char* address = static_cast<const char*>(info->si_addr);
  std::optional<Tripwire> hit;
  {
    Lock lock;
    for (const Tripwire& wire : tripwires) {
      if (wire.pages <= address && address < wire.pages + wire.size) hit = wire;
    }
    lift_where(lock, [&](const Tripwire& wire) { return !hit || wire.pages == hit->pages; });
  }
  bool was_sent = info->si_code <= 0;
  if (was_sent) {
    raise(number);
  } else if (hit && !DeviceWork::is_running()) {
    hit->tripped(hit->owner, address);
  }
}

}  // namespace

bool set_tripwire(void* pages, size_t size, Moment until, const void* owner, Tripped tripped) {
  Lock lock;
  if (mprotect(pages, size, PROT_NONE) != 0) return false;
  if (!is_handler_ours()) {
    struct sigaction action{};
    action.sa_sigaction = on_bad_access;
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    sigaction(SIGSEGV, &action, &outer_action);
  }
  std::erase_if(tripwires, [&](const Tripwire& wire) { return wire.pages == pages; });
  tripwires.push_back({static_cast<char*>(pages), size, until, owner, tripped});
  has_tripwires = true;
  return true;
}

void lift_tripwire(const void* pages) {
  if (!has_tripwires) return;
  Lock lock;
  lift_where(lock, [&](const Tripwire& wire) { return wire.pages == pages; });
}

void lift_finished_tripwires() {
  if (!has_tripwires) return;
  Lock lock;
  lift_where(lock, [&](const Tripwire& wire) { return host_follows(wire.until, lock); });
}

}  // namespace rankwise
