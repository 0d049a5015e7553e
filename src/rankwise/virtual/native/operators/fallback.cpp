#include "fallback.h"

#include "../core/host_checker.h"
#include "../dry/contents.h"
#include "aliases.h"
#include "deferral.h"
#include "dtypes.h"
#include "generator.h"
#include "plan.h"

namespace rankwise {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

// The one device that the call is for. As on CUDA, only indices and some scalars may be on the host.
c10::DeviceIndex device_of_call(const Plan& plan, Arguments arguments) {
  std::optional<c10::Device> device, other;
  for (size_t index = 0; index < arguments.size(); ++index) {
    const Plan::Argument& role = plan.arguments[index];
    for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
      c10::Device found = tensor.device();
      if (!device && found.type() == own_device_type) device = found;
      bool is_excused =
          found.is_cpu() && (role.may_be_on_host || (role.may_be_host_scalar && tensor.dim() == 0));
      if (found != device && !is_excused) other = found;
    });
  }
  TORCH_CHECK(!device || !other,
              "Expected all tensors to be on the same device, but found at least two devices, ", *device,
              " and ", *other, "! (in ", plan.name, ")");
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().type() == own_device_type)
      return resolve(argument.toDevice().index());
  }
  // With no tensor or device of ours, nothing but a generator can have brought the call here.
  TORCH_CHECK(device, "Expected a 'cpu' device type for generator but found '", own_device_type, "'");
  return device->index();
}

void move_to_host(c10::IValue& value, const Plan::Argument& role, c10::DeviceIndex device, Aliases& aliases) {
  if (role.is_generator) {
    value = draw_from(value.isNone() ? default_generator(device) : value.toGenerator());
  } else if (value.isDevice() && value.toDevice().type() == own_device_type) {
    value = c10::Device(c10::kCPU);
  } else {
    map_tensors(value, [&](const at::Tensor& tensor) {
      return is_on_device(tensor) ? aliases.to_host(tensor, role.is_written, role.extent) : tensor;
    });
  }
}

void make_each_wait(c10::Stream first, c10::Stream second) {
  make_wait(first, clock_of(second));
  make_wait(second, clock_of(first));
}

}  // namespace

c10::DispatchKey cpu_key_for(c10::DispatchKeySet keys) {
  // The Python dispatcher, which torch.compile switches on, hands over keys from above the backend's.
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  keys = keys.remove(c10::DispatchKey::PythonDispatcher);
  return c10::toRuntimePerBackendFunctionalityKey(keys.highestFunctionalityKey(),
                                                  c10::BackendComponent::CPUBit);
}

void run_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Plan& plan = plan_for(op);
  c10::DispatchKey key = cpu_key_for(keys);
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(key), plan.qualified_name, ", which has no ",
                              key, " kernel,", kUnsupported);
  TORCH_CHECK_NOT_IMPLEMENTED(key == c10::DispatchKey::CPU || !plan.qualified_name.starts_with("c10d::"),
                              "a collective on a sparse or nested tensor, which NCCL lacks too,",
                              kUnsupported);
  size_t first = stack->size() - plan.arguments.size();
  Arguments arguments = Arguments(*stack).slice(first);
  c10::DeviceIndex device = device_of_call(plan, arguments);
  check_dtypes(op, plan, arguments);
  Wait wait = plan.wait_rule(arguments);
  c10::Stream stream = current_stream(device);
  if (wait == Wait::kBefore) synchronize(stream);

  Deferral deferral(op, key, arguments, stream, wait != Wait::kNever);
  Launch launch(plan.name, stream, Launch::Order::kAlongsideBacklog);
  Aliases aliases(plan.name);
  for (size_t index = 0; index < plan.arguments.size(); ++index) {
    move_to_host((*stack)[first + index], plan.arguments[index], device, aliases);
  }
  std::optional<KernelMemory> memory;
  if (plan.counts_temporaries) memory.emplace(device, launch.site());
  deferral.call(stack);
  aliases.write_back(launch);
  for (size_t index = first; index < stack->size(); ++index) {
    map_tensors((*stack)[index],
                [&](const at::Tensor& host) { return aliases.to_device(host, device, launch); });
  }
  deferral.queue(Arguments(*stack).slice(first), launch.enqueue());
  launch.report_fault();
  if (wait == Wait::kAfter) synchronize(stream);
}

// As on CUDA, a copy between devices runs on the source's stream and orders both devices' streams.
void run_copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue* arguments = &*(stack->end() - 3);
  at::Tensor target = arguments[0].toTensor(), source = arguments[1].toTensor();
  check_dtypes_of_copy(target, source);
  bool reads_device = is_on_device(source), writes_device = is_on_device(target);
  c10::Stream stream = current_stream((reads_device ? source : target).device().index());
  std::optional<c10::Stream> peer;
  if (reads_device && writes_device && source.device() != target.device()) {
    peer = current_stream(target.device().index());
    make_each_wait(stream, *peer);
  }
  bool is_blocking = reads_device != writes_device && !arguments[2].toBool() && target.numel() > 0;

  Deferral deferral(op, c10::DispatchKey::CPU, Arguments(arguments, 3), stream, is_blocking);
  Launch launch("copy_", stream, Launch::Order::kAlongsideBacklog);
  Aliases aliases("copy_");
  if (writes_device) arguments[0] = aliases.to_host(target, true);
  if (reads_device) arguments[1] = aliases.to_host(source, false);
  if (is_dry() && reads_device && is_blocking &&
      contents_of(*source.unsafeGetTensorImpl(), true) != Contents::kReal)
    note_made_up_read("copy to the host");
  deferral.call(stack);
  stack->back() = target;
  aliases.write_back(launch);

  std::optional<Fault> fault;
  if (reads_device != writes_device) {
    const c10::TensorImpl& host = *(reads_device ? target : source).unsafeGetTensorImpl();
    // Pageable memory is read before the call returns, so the host may change it at once.
    if (is_blocking || (writes_device && !(host.has_storage() && is_pinned(host.storage().data())))) {
      fault = check_blocking_copy(host, reads_device, stream, launch.site());
    } else {
      launch.touch(host, reads_device);
    }
  }
  deferral.queue(stack->back(), launch.enqueue());
  if (peer) make_each_wait(stream, *peer);
  if (is_blocking) synchronize(stream);
  fault ? report(*fault) : launch.report_fault();
}

}  // namespace rankwise
