// A build of torch for CUDA times DDP's steps with CUDA's events. Without a timer, DDP goes on untimed.
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "../core/device.h"

namespace rankwise {

RANKWISE_EXPORT void rankwise_remove_ddp_timer() {
  auto no_timer = [](c10::Device) { return std::unique_ptr<c10d::Timer>(); };
  c10d::TimerRegistry()->Register(own_device_type, no_timer, c10::REGISTRY_PREFERRED);
}

}  // namespace rankwise
