// The few operators that the device runs itself, and the routing of all the others.
#include <ATen/EmptyTensor.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/DeviceGuard.h>

#include "../core/allocator.h"
#include "aliases.h"
#include "fallback.h"
#include "generator.h"
#include "host_observer.h"
#include "plan.h"

namespace rankwise {
namespace {

template <class T>
using Maybe = std::optional<T>;

void check_not_pinned(Maybe<bool> pin_memory) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
}

at::Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device> device,
                 Maybe<bool> pin_memory, Maybe<at::MemoryFormat> format) {
  check_not_pinned(pin_memory);
  c10::DeviceGuard guard(device.value_or(device_at(-1)));
  return at::detail::empty_generic(size, device_allocator(), c10::DispatchKeySet(kDispatchKey),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                         Maybe<at::Device> device, Maybe<bool> pin_memory) {
  check_not_pinned(pin_memory);
  c10::DeviceGuard guard(device.value_or(device_at(-1)));
  return at::detail::empty_strided_generic(size, stride, device_allocator(), c10::DispatchKeySet(kDispatchKey),
                                           c10::dtype_or_default(dtype));
}

void run_record_stream(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  c10::Stream stream = torch::jit::pop(*stack).toStream();
  record_stream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

// The CPU kernels of views, set_ and resize_ only change metadata, so they take device tensors as they are.
void run_as_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::DeviceGuard guard((stack->end() - op.schema().arguments().size())->toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Grows the storage first, so that the copy of its contents is ordered and checked.
void run_resize(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor& tensor = (stack->end() - 3)->toTensor();
  std::vector<int64_t> size = (stack->end() - 2)->toIntVector();
  if (tensor.sizes() != at::IntArrayRef(size) && std::all_of(size.begin(), size.end(), [](int64_t n) { return n > 0; })) {
    size_t needed = at::detail::computeStorageNbytesContiguous(size, tensor.itemsize(), tensor.storage_offset());
    if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  }
  run_as_is(op, stack);
}

void refuse_layout(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack*) {
  const char* kind = "sparse";
  if (keys.has(c10::DispatchKey::Quantized)) kind = "quantized";
  if (keys.has(c10::DispatchKey::NestedTensor)) kind = "nested";
  TORCH_CHECK_NOT_IMPLEMENTED(false, display_name(op.schema().name()), " on a ", kind, " tensor", kUnsupported);
}

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const Maybe<at::Tensor>& mask, double dropout, bool is_causal, Maybe<double> scale, bool gqa) {
  constexpr int64_t kMathAttention = 0;
  // Any other choice would lead torch to the kernels that only CUDA has.
  if (kDeviceType == c10::kCUDA) return kMathAttention;
  torch::jit::Stack stack;
  for (const at::Tensor& tensor : {query, key, value, mask.value_or(at::Tensor())}) {
    // Fake, traced and other wrapped tensors have no memory to alias, so the choice is made on a stand-in.
    if (!tensor.defined()) {
      stack.emplace_back();
      continue;
    }
    if (tensor.is_nested() || tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) return kMathAttention;
    auto shape = c10::make_intrusive<c10::TensorImpl>(c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype(), c10::kCPU);
    shape->set_sizes_and_strides(tensor.sizes(), tensor.strides());
    if (tensor.requires_grad()) shape->set_requires_grad(true);
    stack.emplace_back(at::Tensor(std::move(shape)));
  }
  torch::jit::push(stack, dropout, is_causal, scale, gqa);
  static const auto choice = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_fused_sdp_choice", "");
  choice.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return stack[0].toInt();
}

void get_default_generator(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->back() = default_generator(static_cast<c10::DeviceIndex>(stack->back().toInt()));
}

void run_resize_storage(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  int64_t size = torch::jit::pop(*stack).toInt();
  resize_storage(torch::jit::pop(*stack).toStorage(), size);
}

// A backend's fallback loses to a composite kernel, which would compute the same thing another way.
bool needs_routing(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  for (const char* name : {"aten::convolution", "aten::_convolution", "aten::convolution_backward"}) {
    if (op.operator_name() == c10::OperatorName(name, "")) return true;
  }
  return op.hasKernelForDispatchKey(Key::CPU) &&
      (op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
       op.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional) ||
       op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd));
}

void register_aten() {
  torch::Library& aten = library("aten");
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("record_stream", boxed<run_record_stream>());
  aten.impl("copy_", boxed<run_copy>());
  aten.impl("resize_", boxed<run_resize>());
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
                           "is_set_to", "set_.source_Storage", "set_.source_Storage_storage_offset",
                           "set_.source_Tensor"}) {
    aten.impl(name, boxed<run_as_is>());
  }
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    Maybe<c10::OperatorHandle> op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && !op->hasKernelForDispatchKey(kDispatchKey) && needs_routing(*op)) {
      aten.impl(c10::toString(name).c_str(), boxed<run_on_host>());
    }
  }
}

}  // namespace

RANKWISE_EXPORT void rankwise_register_operators() {
  library("_").fallback(boxed<run_on_host>());
  for (auto layout : {c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr, c10::DispatchKey::Quantized,
                      c10::DispatchKey::NestedTensor}) {
    auto key = c10::toRuntimePerBackendFunctionalityKey(layout, c10::toBackendComponent(kDispatchKey));
    library("_", key).fallback(torch::CppFunction::makeFromBoxedFunction<refuse_layout>());
  }
  register_aten();
#ifdef RANKWISE_AS_CUDA
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
#else
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
#endif
  register_host_observer();
  define_for_python<get_default_generator>("default_generator(int device) -> Generator");
  define_for_python<run_resize_storage>("resize_storage(Storage storage, int size) -> ()");
}

}  // namespace rankwise
