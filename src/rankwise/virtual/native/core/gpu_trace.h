// Tells torch's GPU trace of events and waits, as CUDA does. Call these without the state lock.
#pragma once

#include <c10/core/Stream.h>
#include <c10/core/impl/GPUTrace.h>

#include "device.h"

namespace rankwise::gpu_trace {

inline uintptr_t handle_of(c10::Stream stream) {
  return static_cast<uintptr_t>(stream.device_index()) << 32 | static_cast<uintptr_t>(stream.id());
}

inline uintptr_t handle_of(const void* event) { return reinterpret_cast<uintptr_t>(event); }

inline void event_recorded(const void* event, c10::Stream stream) {
  if (const auto* python = c10::impl::GPUTrace::get_trace())
    (*python)->trace_gpu_event_record(own_device_type, handle_of(event), handle_of(stream));
}

inline void stream_waits(c10::Stream stream, const void* event) {
  if (const auto* python = c10::impl::GPUTrace::get_trace())
    (*python)->trace_gpu_event_wait(own_device_type, handle_of(event), handle_of(stream));
}

inline void host_waits(c10::Stream stream) {
  if (const auto* python = c10::impl::GPUTrace::get_trace())
    (*python)->trace_gpu_stream_synchronization(own_device_type, handle_of(stream));
}

inline void host_waits(const void* event) {
  if (const auto* python = c10::impl::GPUTrace::get_trace())
    (*python)->trace_gpu_event_synchronization(own_device_type, handle_of(event));
}

inline void host_waits_for_device() {
  if (const auto* python = c10::impl::GPUTrace::get_trace())
    (*python)->trace_gpu_device_synchronization(own_device_type);
}

}  // namespace rankwise::gpu_trace
