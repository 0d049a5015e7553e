// The few operators that the device runs itself, and the routing of all the others.
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include "../attention/fused.h"
#include "../core/allocator.h"
#include "aliases.h"
#include "compiled.h"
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

at::Tensor empty(at::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                 Maybe<at::Device> device, Maybe<bool> pin_memory, Maybe<at::MemoryFormat> format) {
  check_not_pinned(pin_memory);
  c10::DeviceGuard guard(device.value_or(device_at(-1)));
  return at::detail::empty_generic(size, device_allocator(), c10::DispatchKeySet(own_dispatch_key),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Maybe<at::ScalarType> dtype,
                         Maybe<at::Layout>, Maybe<at::Device> device, Maybe<bool> pin_memory) {
  check_not_pinned(pin_memory);
  c10::DeviceGuard guard(device.value_or(device_at(-1)));
  return at::detail::empty_strided_generic(
      size, stride, device_allocator(), c10::DispatchKeySet(own_dispatch_key), c10::dtype_or_default(dtype));
}

at::Tensor scalar_tensor(const at::Scalar& number, Maybe<at::ScalarType> dtype, Maybe<at::Layout> layout,
                         Maybe<at::Device> device, Maybe<bool> pin_memory) {
  at::Tensor tensor = empty({}, dtype, layout, device, pin_memory, std::nullopt).fill_(number);
  note_python_number(tensor);
  return tensor;
}

void run_record_stream(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  c10::Stream stream = torch::jit::pop(*stack).toStream();
  record_stream(torch::jit::pop(*stack).toTensor().storage().data_ptr(), stream);
}

// The CPU kernels of views, set_ and resize_ only change metadata, so they take device tensors as they are.
void run_as_is(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  c10::OptionalDeviceGuard guard;
  for (const c10::IValue& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (argument.isTensor() && is_on_device(argument.toTensor()) && !guard.current_device()) {
      guard.reset_device(argument.toTensor().device());
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(cpu_key_for(keys)), stack);
}

// Grows the storage first, so that the copy of its contents is ordered and checked.
void run_resize(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const at::Tensor& tensor = (stack->end() - 3)->toTensor();
  std::vector<int64_t> size = (stack->end() - 2)->toIntVector();
  if (tensor.sizes() != at::IntArrayRef(size) &&
      std::all_of(size.begin(), size.end(), [](int64_t n) { return n > 0; })) {
    size_t needed =
        at::detail::computeStorageNbytesContiguous(size, tensor.itemsize(), tensor.storage_offset());
    if (needed > tensor.storage().nbytes()) resize_storage(tensor.storage(), needed);
  }
  run_as_is(op, keys, stack);
}

void run_set_empty(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  const at::Tensor& tensor = stack->back().toTensor();
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  impl.set_storage_keep_dtype(
      {c10::Storage::use_byte_size_t(), 0, {nullptr, tensor.device()}, device_allocator(), true});
  impl.set_sizes_and_strides(at::IntArrayRef{0}, at::IntArrayRef{1}, 0);
}

void refuse_quantized(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, display_name(op.schema().name()), " on a quantized tensor",
                              kUnsupported);
}

void get_default_generator(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  stack->back() = default_generator(static_cast<c10::DeviceIndex>(stack->back().toInt()));
}

void run_resize_storage(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  int64_t size = torch::jit::pop(*stack).toInt();
  resize_storage(torch::jit::pop(*stack).toStorage(), size);
}

c10::DispatchKey on_device(c10::DispatchKey layout) {
  return c10::toRuntimePerBackendFunctionalityKey(layout, c10::toBackendComponent(own_dispatch_key));
}

// A backend's fallback loses to a composite kernel, which would compute the same thing another way.
bool needs_routing(const c10::OperatorHandle& op, c10::DispatchKey key) {
  using Key = c10::DispatchKey;
  return !op.hasKernelForDispatchKey(key) &&
         op.hasKernelForDispatchKey(cpu_key_for(c10::DispatchKeySet(key))) &&
         (op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
          op.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional) ||
          op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd));
}

// The operators named run their CPU kernel on device tensors; all others, on host aliases.
void route(c10::DispatchKey key, const std::vector<c10::OperatorHandle>& operators,
           std::initializer_list<std::string_view> as_is) {
  library("_", key).fallback(boxed<run_on_host>());
  torch::Library& aten = library("aten", key);
  for (const c10::OperatorHandle& op : operators) {
    std::string_view name = std::string_view(op.schema().name()).substr(std::strlen("aten::"));
    bool is_as_is = std::find(as_is.begin(), as_is.end(), name) != as_is.end() &&
                    op.hasKernelForDispatchKey(cpu_key_for(c10::DispatchKeySet(key)));
    if (is_as_is || needs_routing(op, key)) {
      aten.impl(c10::toString(op.operator_name()).c_str(),
                is_as_is ? boxed<run_as_is>() : boxed<run_on_host>());
    }
  }
}

std::vector<c10::OperatorHandle> aten_operators() {
  std::vector<c10::OperatorHandle> operators;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (auto op = dispatcher.findSchema(name); op && name.name.starts_with("aten::"))
      operators.push_back(*op);
  }
  return operators;
}

template <c10::DispatchKey composite>
void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(composite, *stack);
}

torch::CppFunction replacement(const c10::OperatorHandle& op, c10::DispatchKey key) {
  using Key = c10::DispatchKey;
  if (op.hasKernelForDispatchKey(cpu_key_for(c10::DispatchKeySet(key)))) return boxed<run_on_host>();
  if (op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd))
    return boxed<run_composite<Key::CompositeExplicitAutograd>>();
  if (op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd))
    return boxed<run_composite<Key::CompositeImplicitAutograd>>();
  return boxed<run_on_host>();
}

// A build of torch for CUDA has kernels of its own, which need a driver. Each of those operators is
// made to do what it does in a build without CUDA.
void displace_gpu_kernels(const std::vector<c10::OperatorHandle>& operators) {
  using Key = c10::DispatchKey;
  if (own_dispatch_key != Key::CUDA) return;
  torch::Library& autograd = library("aten", Key::AutogradCUDA);
  for (Key key :
       {Key::CUDA, Key::SparseCUDA, Key::SparseCsrCUDA, Key::NestedTensorCUDA, Key::QuantizedCUDA}) {
    torch::Library& aten = library("aten", key);
    for (const c10::OperatorHandle& op : operators) {
      if (!op.hasKernelForDispatchKey(key)) continue;
      std::string name = c10::toString(op.operator_name());
      aten.impl(name.c_str(), key == Key::QuantizedCUDA ? boxed<refuse_quantized>() : replacement(op, key));
      // Its formula for the gradient would call another kernel that only CUDA has.
      if (key == Key::CUDA && op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) &&
          !op.hasKernelForDispatchKey(Key::CPU)) {
        autograd.impl(name.c_str(), replacement(op, key));
      }
    }
  }
}

struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void register_aten() {
  using Key = c10::DispatchKey;
  NoWarnings about_overriding;
  c10::WarningUtils::WarningHandlerGuard guard(&about_overriding);
  std::vector<c10::OperatorHandle> operators = aten_operators();
  displace_gpu_kernels(operators);
  torch::Library& aten = library("aten");
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("scalar_tensor", scalar_tensor);
  aten.impl("record_stream", boxed<run_record_stream>());
  aten.impl("copy_", boxed<run_copy>());
  aten.impl("resize_", boxed<run_resize>());
  // These composites choose a kernel by device, and have none for this one.
  for (const char* name : {"convolution", "_convolution", "convolution_backward"})
    aten.impl(name, boxed<run_on_host>());

  // FSDP counts on these being one kernel, with no padded copies.
  for (const char* name : {"_chunk_cat", "_chunk_cat.out"}) aten.impl(name, boxed<run_on_host>());

  route(own_dispatch_key, operators,
        {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
         "set_", "_nested_view_from_buffer"});
  aten.impl("set_", boxed<run_set_empty>());
  for (Key layout : {Key::Sparse, Key::SparseCsr}) {
    route(on_device(layout), operators,
          {"sparse_dim", "dense_dim", "_dimI", "_dimV", "_nnz", "is_coalesced", "_coalesced_", "_indices",
           "_values", "indices", "values", "crow_indices", "col_indices", "ccol_indices", "row_indices",
           "copy_", "copy_sparse_to_sparse_"});
  }
  route(on_device(Key::NestedTensor), operators,
        {"_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets", "_to_copy",
         "copy_", "detach", "alias", "is_same_size", "empty_like", "ones_like", "zeros_like"});
  library("_", on_device(Key::Quantized)).fallback(boxed<refuse_quantized>());
  register_fused_attention();
  register_attention_choice();
}

}  // namespace

RANKWISE_EXPORT void rankwise_register_operators() {
  register_aten();
  register_host_observer();
  register_compiled_kernels();
  define_for_python<get_default_generator>("default_generator(int device) -> Generator");
  define_for_python<run_resize_storage>("resize_storage(Storage storage, int size) -> ()");
}

}  // namespace rankwise
