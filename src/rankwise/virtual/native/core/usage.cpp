// Tells Python how much work the devices of this process have been given.
#include "device.h"
#include "streams.h"

namespace rankwise {

RANKWISE_EXPORT void rankwise_count_launches(uint64_t* count) {
  Lock lock;
  *count = launch_count(lock);
}

}  // namespace rankwise
