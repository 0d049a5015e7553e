// Device tensors as CPU tensors over the same memory, and back again.
#pragma once

#include <ATen/core/Tensor.h>

#include "../core/checker.h"

namespace rankwise {

inline bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == own_device_type;
}

// Throws if the tensor's memory is gone, as after `untyped_storage().resize_(0)`.
void check_backed(const at::Tensor& tensor, std::string_view op);
// A tensor of the same shape over other memory.
at::Tensor relabel(const at::Tensor& tensor, c10::Storage storage, c10::DispatchKey key);
at::Tensor host_alias(const at::Tensor& tensor);

// The aliases of one call. Tensors that are the same, or share storage, still do so as CPU tensors.
class Aliases {
 public:
  explicit Aliases(const char* op) : op_(op) {}

  at::Tensor to_host(const at::Tensor& tensor, bool is_written, Extent extent = Extent::kWhole);
  // After the kernel: carries over what it resized, and tells `launch` what it touched.
  void write_back(Launch& launch);
  at::Tensor to_device(const at::Tensor& host, c10::DeviceIndex device, Launch& launch);

 private:
  struct TensorPair {
    at::Tensor device;
    at::Tensor host;
    bool is_written;
    Extent extent;
  };
  struct StoragePair {
    c10::StorageImpl* device;  // Kept alive by `host`.
    c10::Storage host;
  };
  const c10::Storage& host_storage(const c10::Storage& storage);
  c10::Storage device_storage(const at::Tensor& host, c10::DeviceIndex device, Launch& launch);

  const char* op_;
  c10::SmallVector<TensorPair, 6> tensors_;
  c10::SmallVector<StoragePair, 6> storages_;
};

}  // namespace rankwise
