// Random numbers with CUDA's state, a seed and an offset, which DTensor reads and writes.
#pragma once

#include <ATen/core/Generator.h>

namespace rankwise {

at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);
// A CPU generator for one operator. Advances the device's.
at::Generator draw_from(at::Generator generator);

}  // namespace rankwise
