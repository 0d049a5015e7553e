#include "aliases.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include "../core/allocator.h"
#include "../core/host_memory.h"
#include "layouts.h"

namespace rankwise {
namespace {

// Memory that belongs to `owner` and keeps it alive.
c10::DataPtr borrow(c10::Storage owner) {
  void* data = const_cast<void*>(owner.data());
  auto release = [](void* storage) {
    c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(storage));
  };
  return {data, owner.unsafeReleaseStorageImpl(), release, c10::kCPU};
}

c10::Storage host_view_of(const c10::Storage& storage) {
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), borrow(storage), c10::GetCPUAllocator(),
          storage.resizable()};
}

c10::Storage share(c10::StorageImpl* storage) {
  return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage);
}

// Moves the memory of a CPU storage to the device. The CPU storage then borrows it from `owner`.
void hand_over(const c10::Storage& host, const c10::Storage& owner, c10::DeviceIndex device, Site site) {
  c10::DataPtr memory = host.set_data_ptr({});
  c10::DataPtr counted = KernelMemory::take(memory.get());
  if (counted) block_of(counted)->memory = std::move(memory);
  owner.set_data_ptr_noswap(counted ? std::move(counted)
                                    : adopt(std::move(memory), host.nbytes(), device, site));
  owner.set_nbytes(host.nbytes());
  host.set_data_ptr_noswap(borrow(owner));
}

}  // namespace

at::Tensor relabel(const at::Tensor& tensor, c10::Storage storage, c10::DispatchKey key) {
  const c10::TensorImpl& source = *tensor.unsafeGetTensorImpl();
  c10::DispatchKeySet keys(key);
  if (source._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
  auto target = c10::make_intrusive<c10::TensorImpl>(std::move(storage), keys, source.dtype());
  target->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  if (source.is_conj()) target->_set_conj(true);
  if (source.is_neg()) target->_set_neg(true);
  return at::Tensor(std::move(target));
}

void check_backed(const at::Tensor& tensor, std::string_view op) {
  if (tensor.numel() == 0 || tensor._is_zerotensor()) return;
  size_t needed = tensor.is_contiguous()
                      ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
                      : at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                                         tensor.storage_offset());
  size_t present = tensor.storage().data() ? tensor.storage().nbytes() : 0;
  TORCH_CHECK(needed <= present, op, " uses a tensor whose device memory was freed: it needs ", needed,
              " bytes and its storage has ", present);
}

at::Tensor host_alias(const at::Tensor& tensor) {
  return relabel(tensor, host_view_of(tensor.storage()), c10::DispatchKey::CPU);
}

const c10::Storage& Aliases::host_storage(const c10::Storage& storage) {
  for (const StoragePair& pair : storages_) {
    if (pair.device == storage.unsafeGetStorageImpl()) return pair.host;
  }
  return storages_.emplace_back(StoragePair{storage.unsafeGetStorageImpl(), host_view_of(storage)}).host;
}

at::Tensor Aliases::to_host(const at::Tensor& tensor, bool is_written, Extent extent) {
  for (TensorPair& pair : tensors_) {
    if (!pair.device.is_same(tensor)) continue;
    pair.is_written |= is_written;
    return pair.host;
  }
  at::Tensor host;
  if (has_parts(tensor)) {
    host =
        convert_parts(tensor, c10::kCPU, [&](const at::Tensor& part) { return to_host(part, is_written); });
  } else {
    check_backed(tensor, op_);
    host = relabel(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU);
  }
  return tensors_.emplace_back(TensorPair{tensor, std::move(host), is_written, extent}).host;
}

void Aliases::write_back(Launch& launch) {
  for (auto& [tensor, host, is_written, extent] : tensors_) {
    if (!is_written) continue;
    if (has_parts(tensor)) {  // Its parts come before it in the list.
      c10::DeviceIndex device = tensor.device().index();
      assign_parts(tensor, host, [&](const at::Tensor& part) { return to_device(part, device, launch); });
      continue;
    }
    if (host.storage().data() != tensor.storage().data()) {
      hand_over(host.storage(), tensor.storage(), tensor.device().index(), launch.site());
    }
    if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides() ||
        tensor.storage_offset() != host.storage_offset()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(),
                                                          host.storage_offset());
    }
    if (tensor.is_conj() != host.is_conj()) tensor._set_conj(host.is_conj());
  }
  for (const TensorPair& pair : tensors_) {
    if (!has_parts(pair.device))
      launch.touch(*pair.device.unsafeGetTensorImpl(), pair.is_written, pair.extent);
  }
}

c10::Storage Aliases::device_storage(const at::Tensor& host, c10::DeviceIndex device, Launch& launch) {
  for (const StoragePair& pair : storages_) {
    if (pair.host.is_alias_of(host.storage())) return share(pair.device);
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0, {nullptr, device_at(device)}, device_allocator(),
                       true);
  c10::Storage source = host.storage();
  if (!source.data()) return storage;
  // A custom kernel may return memory that someone else still holds.
  bool is_custom = std::string_view(op_).find("::") != std::string_view::npos;
  if (is_custom || !source.resizable()) {
    source = c10::Storage(c10::Storage::use_byte_size_t(), source.nbytes(), c10::GetCPUAllocator(), true);
    source.allocator()->copy_data(source.mutable_data(), host.storage().data(), source.nbytes());
  }
  hand_over(source, storage, device, launch.site());
  launch.touch(storage.data_ptr(), Region(storage.data(), storage.nbytes()), true);
  storages_.push_back({storage.unsafeGetStorageImpl(), std::move(source)});
  return storage;
}

at::Tensor Aliases::to_device(const at::Tensor& host, c10::DeviceIndex device, Launch& launch) {
  for (const TensorPair& pair : tensors_) {
    if (pair.host.is_same(host)) return pair.device;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!host.is_quantized(), op_, " makes a quantized tensor, which", kUnsupported);
  if (has_parts(host)) {
    return convert_parts(host, device_at(device),
                         [&](const at::Tensor& part) { return to_device(part, device, launch); });
  }
  return relabel(host, device_storage(host, device, launch), own_dispatch_key);
}

}  // namespace rankwise
