// The operators through which Python and c10d reach vccl.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "../operators/boxed.h"
#include "vccl.h"

namespace rankwise {
namespace {

// Python wraps a Backend only by way of a group, so the new one is left in the group that brought gloo.
void add_vccl_to_group(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  auto global_rank = static_cast<int>(torch::jit::pop(*stack).toInt());
  auto group = torch::jit::pop(*stack).toCustomClass<c10d::ProcessGroup>();
  c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<Vccl>(group->getBackend(c10::kCPU), group->getStore(), global_rank);
  group->setBackend(own_device_type, c10d::ProcessGroup::CUSTOM, backend);
}

// For the versions of torch whose Backend has no such method. The group only carries the backend here.
void extend_timeout(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  std::chrono::milliseconds more{torch::jit::pop(*stack).toInt()};
  auto carrier = torch::jit::pop(*stack).toCustomClass<c10d::ProcessGroup>();
  // torch's wrapper for debugging has the backend's name, and on NCCL too it hides the method.
  if (auto* vccl = dynamic_cast<Vccl*>(carrier->getBackend(c10::kCPU).get())) vccl->extend_timeout(more);
}

// torch has c10d's kernels for CUDA and for an out-of-tree device, and leaves XPU's to Intel's library.
// Each only hands its arguments to the group's backend for its device, so the out-of-tree one can serve.
void run_as_out_of_tree(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  c10::IValue& argument =
      *(stack->end() - schema.arguments().size() + schema.argumentIndexWithName("process_group").value());
  auto group = argument.toCustomClass<c10d::ProcessGroup>();
  auto carrier = c10::make_intrusive<c10d::ProcessGroup>(group->getRank(), group->getSize());
  carrier->setBoundDeviceId(group->getBoundDeviceId());
  carrier->setBackend(c10::kPrivateUse1, c10d::ProcessGroup::CUSTOM, group->getBackend(own_device_type));
  argument = carrier;
  op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse1, *stack);
}

void add_missing_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) &&
        !op->hasKernelForDispatchKey(own_dispatch_key)) {
      library("c10d").impl(c10::toString(name).c_str(), boxed<run_as_out_of_tree>());
    }
  }
}

}  // namespace

RANKWISE_EXPORT void rankwise_register_vccl() {
  add_missing_kernels();
  define_for_python<add_vccl_to_group>(
      "add_vccl_to_group(__torch__.torch.classes.c10d.ProcessGroup group, int global_rank) -> ()");
  define_for_python<extend_timeout>(
      "extend_timeout(__torch__.torch.classes.c10d.ProcessGroup carrier, int milliseconds) -> ()");
}

}  // namespace rankwise
