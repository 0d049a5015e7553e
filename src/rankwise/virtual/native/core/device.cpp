// Devices, streams and events, as torch's generic accelerator interface sees them.
#include "device.h"

#include <c10/core/TensorOptions.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <atomic>
#include <chrono>

#include "allocator.h"
#include "gpu_trace.h"
#include "profile.h"
#include "python_stack.h"
#include "streams.h"

namespace rankwise {
namespace {

std::atomic<int> configured_count = 0;
std::atomic<size_t> configured_capacity = 0;
std::atomic<bool> has_started = false;
std::atomic<bool> is_bad_fork = false;
thread_local c10::DeviceIndex selected_device = 0;

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
  // Taking the time is work on the stream, which the host must wait for like any other.
  Moment timing;
  // torch queries both events just before elapsedTime, and a query succeeds here whenever it can.
  bool was_pending_at_last_query = false;
};

Clock clock_of_event(void* event) {
  Lock lock;
  return event ? static_cast<Event*>(event)->clock : Clock{};
}

struct DeviceGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return own_device_type; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(device_count());
  }
  c10::DeviceCapability getDeviceCapability(c10::Device) const override { return {}; }

  c10::Device getDevice() const override { return device_at(selected_device); }
  void setDevice(c10::Device device) const override { selected_device = resolve(device.index()); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return device_at(std::exchange(selected_device, resolve(device.index())));
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.index() >= 0 && device.index() < device_count()) selected_device = device.index();
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device.index()); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_at(device.index(), 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return note_maker_of(pool_stream(device.index(), kFirstUserStream));
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return pool_stream(device.index(), kFirstCallbackStream);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return exchange_stream(stream); }
  bool queryStream(const c10::Stream& stream) const override { return try_synchronize(clock_of(stream)); }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    gpu_trace::host_waits_for_device();
    synchronize(clock_of_device(device));
  }
  void recordDataPtrOnStream(const c10::DataPtr& pointer, const c10::Stream& stream) const override {
    record_stream(pointer, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag flag) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "Event device index ", int{device},
                " does not match recording stream's device index ", int{stream.device_index()}, ".");
    {
      Lock lock;
      Timeline& timeline = timeline_of(stream, lock);
      Moment timing = flag == c10::EventFlag::BACKEND_DEFAULT ? timeline.advance(lock) : Moment{};
      Event recorded{timeline.clock, std::chrono::steady_clock::now(), timing};
      if (!*event) *event = new Event;
      *static_cast<Event*>(*event) = std::move(recorded);
    }
    gpu_trace::event_recorded(*event, stream);
  }
  void block(void* event, const c10::Stream& stream) const override {
    make_wait(stream, clock_of_event(event));
    gpu_trace::stream_waits(stream, event);
  }
  bool queryEvent(void* event) const override {
    if (auto* queried = static_cast<Event*>(event)) {
      Lock lock;
      queried->was_pending_at_last_query = !host_follows(queried->timing, lock);
    }
    return try_synchronize(clock_of_event(event));
  }
  void synchronizeEvent(void* event) const override {
    gpu_trace::host_waits(event);
    synchronize(clock_of_event(event));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    TORCH_CHECK(
        !static_cast<Event*>(start)->was_pending_at_last_query &&
            !static_cast<Event*>(end)->was_pending_at_last_query,
        "Both events must be completed before calculating elapsed time. Call end.synchronize() first");
    auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
};

}  // namespace

int device_count() { return configured_count; }

size_t device_capacity() { return configured_capacity; }

c10::DeviceIndex current_device() { return selected_device; }

c10::DeviceIndex resolve(c10::DeviceIndex index) {
  if (index < 0) return selected_device;
  TORCH_CHECK(index < device_count(), "invalid device ordinal ", int{index},
              ": the number of virtual devices is ", device_count());
  return index;
}

void check_usable() {
  TORCH_CHECK(!is_bad_fork, "Cannot re-initialize the virtual device in forked subprocess. As with CUDA, ",
              "use the 'spawn' start method, or keep the device out of DataLoader workers");
}

RANKWISE_EXPORT void rankwise_configure(int count, size_t capacity) {
  configured_count = count;
  configured_capacity = capacity;
}

RANKWISE_EXPORT void rankwise_register_device() {
  own_dispatch_key = c10::parseDispatchKey(profile::text("dispatch_key"));
  own_device_type = c10::dispatchKeyToDeviceType(own_dispatch_key);
  register_allocators();
  c10::impl::registerDeviceGuard(own_device_type, &immortal<DeviceGuard>());
  pthread_atfork([] { state_mutex.lock(); }, [] { state_mutex.unlock(); },
                 [] {
                   state_mutex.unlock();
                   is_bad_fork = has_started.load();
                 });
}

RANKWISE_EXPORT void rankwise_start() { has_started = true; }

RANKWISE_EXPORT int rankwise_current_device() { return selected_device; }

RANKWISE_EXPORT int rankwise_is_bad_fork() { return is_bad_fork; }

}  // namespace rankwise
