#include "host_observer.h"

#include <ATen/record_function.h>

#include "../core/host_checker.h"
#include "aliases.h"
#include "fallback.h"
#include "plan.h"

namespace rankwise {
namespace {

at::CallbackHandle observer_handle = 0;

// Operators made of other operators need not be judged: their parts are seen too.
bool touches_data(const c10::OperatorHandle& op, c10::ArrayRef<const c10::IValue> inputs) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_")
    return !is_on_device(inputs[0].toTensor()) && !is_on_device(inputs[1].toTensor());
  if (name == "aten::is_set_to" || name == "aten::set_" || op.hasTag(at::Tag::inplace_view)) return false;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

void check_inputs(const c10::OperatorHandle& op, c10::ArrayRef<const c10::IValue> inputs) {
  const c10::FunctionSchema& schema = op.schema();
  // tolist() and numpy() use no kernel, but both call this just before.
  if (schema.name() == "aten::resolve_neg") {
    check_host_export(*inputs[0].toTensor().unsafeGetTensorImpl());
    return;
  }
  if (!touches_data(op, inputs)) return;
  const char* name = display_name(schema.name());
  for (size_t index = 0; index < inputs.size(); ++index) {
    const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
    bool writes = alias && alias->isWrite();
    if (alias && !writes) continue;  // A view.
    for_each_tensor(inputs[index], [&](const at::Tensor& tensor) {
      if (is_under_copy(*tensor.unsafeGetTensorImpl()))
        check_host_access(*tensor.unsafeGetTensorImpl(), name, writes);
    });
  }
}

std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call) {
  if (DeviceWork::is_running() || !is_checking()) return nullptr;
  bool is_suspect = false;
  for (const c10::IValue& input : call.inputs()) {
    for_each_tensor(
        input, [&](const at::Tensor& tensor) { is_suspect |= is_under_copy(*tensor.unsafeGetTensorImpl()); });
  }
  std::optional<c10::OperatorName> name = is_suspect ? call.operator_name() : std::nullopt;
  std::optional<c10::OperatorHandle> op =
      name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (op && op->schema().arguments().size() == call.inputs().size()) check_inputs(*op, call.inputs());
  return nullptr;
}

void watch(bool is_needed) {
  if (is_needed) {
    observer_handle = at::addGlobalCallback(
        at::RecordFunctionCallback(observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  } else {
    at::removeCallback(observer_handle);
  }
}

}  // namespace

void register_host_observer() { set_copy_watcher(watch); }

}  // namespace rankwise
