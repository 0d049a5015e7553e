// A vccl group's time-out, which the gloo beneath it enforces.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "../core/profile.h"

namespace rankwise {

class Watchdog {
 public:
  using Duration = std::chrono::milliseconds;

  explicit Watchdog(c10d::Backend& gloo) : gloo_(gloo) {}

  void set(Duration timeout) {
    std::lock_guard guard(mutex_);
    apply(timeout + extension_);
  }
  // As on NCCL, an extension lasts until the first call that is made after it has ended.
  void extend(Duration more) {
    std::lock_guard guard(mutex_);
    unclaimed_ += more;
    shift(more);
  }
  // What a new call must take back when it ends.
  Duration claim() {
    std::lock_guard guard(mutex_);
    return std::exchange(unclaimed_, Duration::zero());
  }
  void take_back(Duration claimed) {
    std::lock_guard guard(mutex_);
    shift(-claimed);
  }

 private:
  void shift(Duration change) {
    extension_ += change;
    apply(gloo_.getBackendOptions()->timeout + change);
  }
  void apply(Duration timeout) {
    if (profile::flag("has_watchdog")) gloo_.setTimeout(timeout);
  }

  c10d::Backend& gloo_;
  std::mutex mutex_;
  Duration extension_{0};
  Duration unclaimed_{0};
};

}  // namespace rankwise
