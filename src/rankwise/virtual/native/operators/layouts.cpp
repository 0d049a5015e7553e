#include "layouts.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/DeviceGuard.h>

#include "../core/device.h"

namespace rankwise {
namespace {

template <class Impl>
Impl& as(const at::Tensor& tensor) {
  return *static_cast<Impl*>(tensor.unsafeGetTensorImpl());
}

c10::DispatchKeySet keys_for(c10::DispatchKey layout, c10::Device device) {
  auto backend = c10::toBackendComponent(device.is_cpu() ? c10::DispatchKey::CPU : own_dispatch_key);
  return c10::DispatchKeySet(c10::toRuntimePerBackendFunctionalityKey(layout, backend));
}

at::Tensor convert_nested(const at::Tensor& source, ConvertPart convert) {
  auto& nested = as<at::native::NestedTensorImpl>(source);
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      convert(nested.get_unsafe_storage_as_tensor()), nested.get_nested_sizes(), nested.get_nested_strides(),
      nested.get_storage_offsets());
}

}  // namespace

at::Tensor convert_parts(const at::Tensor& source, c10::Device device, ConvertPart convert) {
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_mkldnn(), "an MKL-DNN tensor", kUnsupported);
  if (source.is_nested()) return convert_nested(source, convert);
  c10::DeviceGuard guard(device);
  at::Tensor target = source.is_sparse() ? at::detail::make_tensor<at::SparseTensorImpl>(
                                               keys_for(c10::DispatchKey::Sparse, device), source.dtype())
                                         : at::detail::make_tensor<at::SparseCsrTensorImpl>(
                                               keys_for(c10::DispatchKey::SparseCsr, device), device,
                                               source.layout(), source.dtype());
  assign_parts(target, source, convert);
  return target;
}

void assign_parts(const at::Tensor& target, const at::Tensor& source, ConvertPart convert) {
  if (source.is_nested()) return;  // No kernel reshapes one in place.
  c10::TensorImpl& impl = *target.unsafeGetTensorImpl();
  bool may_change = impl.allow_tensor_metadata_change();
  impl.set_allow_tensor_metadata_change(true);
  if (source.is_sparse()) {
    auto &from = as<at::SparseTensorImpl>(source), &to = as<at::SparseTensorImpl>(target);
    to.raw_resize_(from.sparse_dim(), from.dense_dim(), from.sizes());
    to.set_indices_and_values_unsafe(convert(from.indices()), convert(from.values()));
    to.set_coalesced(from.coalesced());
  } else {
    auto& from = as<at::SparseCsrTensorImpl>(source);
    as<at::SparseCsrTensorImpl>(target).set_member_tensors(convert(from.compressed_indices()),
                                                           convert(from.plain_indices()),
                                                           convert(from.values()), from.sizes());
  }
  impl.set_allow_tensor_metadata_change(may_change);
}

}  // namespace rankwise
