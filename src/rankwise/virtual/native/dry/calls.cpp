#include "calls.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>

#include "../../../_native/python_frames.h"
#include "../core/host_room.h"
#include "../operators/aliases.h"
#include "../operators/fallback.h"
#include "contents.h"
#include "rules.h"

extern "C" __attribute__((visibility("default"))) void PyErr_Clear();

namespace rankwise {
namespace {

// Many tensors of whole numbers, as in a quantized model, must not fill the machine either.
constexpr size_t kMostResidentBytes = size_t{2} << 30;
constexpr size_t kWorthAskingBytes = 1 << 20;

thread_local bool is_in_kernel = false;

// While one lives, the operators that a kernel is made of are left alone.
struct InKernel {
  bool was_in_kernel = std::exchange(is_in_kernel, true);
  ~InKernel() { is_in_kernel = was_in_kernel; }
};

void forget_python_error() {
  if (!python::knows_this_thread()) return;
  int state = PyGILState_Ensure();
  PyErr_Clear();
  PyGILState_Release(state);
}

// These reduce into the first element of their elementwise result, and keep all of it, on any device.
bool keeps_elementwise_buffer(const Plan& plan) {
  return plan.qualified_name == "aten::mse_loss" || plan.qualified_name == "aten::smooth_l1_loss";
}

bool only_writes_self(std::string_view name) {
  for (std::string_view known : {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"}) {
    if (name == known) return true;
  }
  return false;
}

class DryCall {
 public:
  DryCall(const c10::OperatorHandle& op, torch::jit::Stack* stack, bool is_on_device)
      : op_(op),
        plan_(plan_for(op)),
        stack_(stack),
        first_(stack->size() - plan_.arguments.size()),
        arguments_(stack->begin() + first_, stack->end()),
        is_on_device_(is_on_device) {
    for (size_t index = 0; index < arguments_.size(); ++index) {
      for_each_tensor(arguments_[index], [&](const at::Tensor& tensor) { add_operand(index, tensor); });
    }
  }

  void run() {
    std::string_view name = plan_.name;
    if (name == "_local_scalar_dense") {
      if (known_ != Contents::kReal) note_made_up_read("item");
      compute();
    } else if (name == "copy_") {
      copy();
    } else if (is_sized_by_values(op_, plan_, arguments_)) {
      select();
    } else if (known_ == Contents::kHollow || is_picking_among_made_up()) {
      skip_kernel(*needed_shapes());
    } else if (ShapesPtr shapes = shapes_if_known(); shapes && !are_worth_computing(*shapes)) {
      skip_kernel(*shapes);
    } else {
      compute();
    }
  }

 private:
  struct Operand {
    at::Tensor tensor;
    bool is_written;
    bool is_replaced;  // All of its storage is written, and none read.
  };

  void add_operand(size_t index, const at::Tensor& tensor) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    bool is_written = plan_.arguments[index].is_written;
    bool is_unread = is_written && (op_.schema().arguments()[index].is_out() || only_writes_self(plan_.name));
    bool is_replaced = is_unread && impl.has_storage() && fills_storage(impl);
    operands_.push_back({tensor, is_written, is_replaced});
    if (!is_replaced) known_ = std::max(known_, contents_of(impl, is_on_device_));
  }

  bool is_picking_among_made_up() const {
    return known_ == Contents::kMadeUp && picks_positions(plan_) && operands_[0].tensor.is_floating_point();
  }

  // Counting code often turns positions into real numbers first, so those keep their values.
  void copy() {
    const at::Tensor &target = operands_[0].tensor, &source = operands_[1].tensor;
    bool keeps_positions = known_ == Contents::kMadeUp && holds_whole_numbers(source.scalar_type());
    at::ScalarType dtype = keeps_positions ? source.scalar_type() : target.scalar_type();
    if (known_ != Contents::kHollow && is_affordable(target.storage().nbytes(), dtype)) return compute();
    TORCH_CHECK(at::is_expandable_to(source.sizes(), target.sizes()),
                "copy_ cannot expand a tensor of shape ", source.sizes(), " to ", target.sizes());
    skip_kernel(unchanged_shapes());
  }

  void select() {
    if (known_ == Contents::kHollow) {
      bool is_steered = !takes_indices(plan_.name);
      for (size_t index = 1; index < operands_.size(); ++index)
        is_steered |=
            contents_of(*operands_[index].tensor.unsafeGetTensorImpl(), is_on_device_) != Contents::kReal;
      if (is_steered) note_made_up_read(plan_.name);
      KernelScope scope;
      skip_kernel(*shapes_by_rule(op_, plan_, arguments_, is_on_device_));
    } else {
      if (known_ == Contents::kMadeUp) note_made_up_read(plan_.name);
      compute();
    }
  }

  // For a call that only fills its first argument, and returns that or nothing.
  Shapes unchanged_shapes() const {
    Shapes shapes;
    if (plan_.result_count == 1) {
      shapes.arguments.push_back(operands_[0].tensor);
      shapes.results.push_back(operands_[0].tensor);
    }
    return shapes;
  }

  bool has_meta_kernel() const {
    using Key = c10::DispatchKey;
    return op_.hasKernelForDispatchKey(Key::Meta) ||
           op_.hasKernelForDispatchKey(Key::CompositeImplicitAutograd) ||
           op_.hasKernelForDispatchKey(Key::CompositeExplicitAutograd) ||
           op_.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional);
  }

  ShapesPtr needed_shapes() const {
    bool is_in_place = plan_.result_count == 1 && std::string_view(plan_.name).ends_with('_');
    bool makes_nothing = plan_.result_count == 0 || is_in_place;
    if (makes_nothing && (takes_indices(plan_.name) || !has_meta_kernel()))
      return std::make_shared<Shapes>(unchanged_shapes());
    TORCH_CHECK_NOT_IMPLEMENTED(has_meta_kernel(), "a dry run cannot tell the shape of what ", plan_.name,
                                " returns; give the operator a kernel with torch.library.register_fake");
    return shapes_of(op_, plan_, arguments_);
  }

  // The CPU's kernel is the better judge of a call that has its values, and words the better error.
  ShapesPtr shapes_if_known() const {
    try {
      return needed_shapes();
    } catch (const std::exception&) {
      forget_python_error();
      return nullptr;
    }
  }

  bool is_affordable(size_t bytes, at::ScalarType dtype) const {
    if (!is_worth_computing(bytes, dtype, is_on_device_)) return false;
    return bytes < kWorthAskingBytes || resident_bytes() < kMostResidentBytes;
  }

  bool are_worth_computing(const Shapes& shapes) const {
    bool are_worth = true;
    auto weigh = [&](const at::Tensor& tensor) {
      are_worth &= is_affordable(tensor.nbytes(), tensor.scalar_type());
    };
    for (const c10::IValue& result : shapes.results) for_each_tensor(result, weigh);
    for (const Operand& operand : operands_) {
      if (operand.is_written) weigh(operand.tensor);
    }
    return are_worth;
  }

  void compute() {
    op_.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack_);
    auto mark = [&](const at::Tensor& tensor) {
      if (tensor.has_storage()) set_contents(tensor.storage().data(), known_);
    };
    for (const Operand& operand : operands_) {
      if (operand.is_written) mark(operand.tensor);
    }
    if (known_ == Contents::kReal) return;
    for (const c10::IValue& result : Values(*stack_).slice(first_)) for_each_tensor(result, mark);
  }

  void skip_kernel(const Shapes& shapes) {
    KernelScope scope;
    for (size_t index = 0; index < operands_.size(); ++index) {
      auto& [tensor, is_written, is_replaced] = operands_[index];
      if (!is_written) continue;
      if (index < shapes.arguments.size() && shapes.arguments[index].sizes() != tensor.sizes())
        tensor.resize_(shapes.arguments[index].sizes());
      if (is_replaced) {
        make_up(op_, plan_, arguments_, tensor);
      } else if (tensor.numel() > 0) {
        mark_unknown(*tensor.unsafeGetTensorImpl());
      }
    }
    stack_->resize(first_);
    for (c10::IValue result : shapes.results) {
      map_tensors(result, [&](const at::Tensor& meta) { return tensor_for(meta, shapes); });
      stack_->push_back(std::move(result));
    }
  }

  at::Tensor tensor_for(const at::Tensor& meta, const Shapes& shapes) const {
    for (size_t index = 0; index < shapes.arguments.size(); ++index) {
      if (shapes.arguments[index].is_same(meta)) return operands_[index].tensor;
    }
    at::Tensor result = at::detail::empty_strided_cpu(meta.sizes(), meta.strides(), meta.scalar_type());
    make_up(op_, plan_, arguments_, result);
    if (keeps_elementwise_buffer(plan_) && result.dim() == 0) return at_start_of_buffer(result);
    return result;
  }

  at::Tensor at_start_of_buffer(const at::Tensor& number) const {
    std::vector<int64_t> sizes = at::infer_size(operands_[0].tensor.sizes(), operands_[1].tensor.sizes());
    at::Tensor buffer = at::detail::empty_cpu(sizes, number.scalar_type());
    buffer.resize_({}).copy_(number);
    set_contents(buffer.storage().data(), Contents::kMadeUp);
    return buffer;
  }

  const c10::OperatorHandle& op_;
  // A copy, since a custom operator's is made anew whenever it is asked for.
  const Plan plan_;
  torch::jit::Stack* stack_;
  size_t first_;
  std::vector<c10::IValue> arguments_;
  bool is_on_device_;
  c10::SmallVector<Operand, 6> operands_;
  Contents known_ = Contents::kReal;  // The least that is known of what the call reads.
  InKernel in_kernel_;
};

void run_on_host_tensors(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (is_in_kernel || DeviceWork::is_running() || keys.highestPriorityTypeId() != c10::DispatchKey::CPU) {
    op.redispatchBoxed(keys, stack);
  } else {
    run_dry(op, stack, /*is_on_device=*/false);
  }
}

// Operators that are made of others need not be seen, and those that only change metadata must not be.
bool computes_on_host(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::copy_" || schema.name() == "aten::convolution") return true;
  if (schema.name() == "aten::set_" || schema.name() == "aten::is_set_to" || op.hasTag(at::Tag::inplace_view))
    return false;
  for (const c10::Argument& result : schema.returns()) {
    if (result.alias_info() && !result.alias_info()->isWrite()) return false;
  }
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect);
}

void watch_host_operators() {
  auto& dispatcher = c10::Dispatcher::singleton();
  torch::Library& aten = library("aten", c10::DispatchKey::BackendSelect);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("aten::") && computes_on_host(*op))
      aten.impl(c10::toString(name).c_str(), boxed<run_on_host_tensors>());
  }
}

// Building a kernel takes seconds, so it is worth that only for whole numbers, which may steer the program.
void settle_compiled_kernel(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  c10::List<bool> is_written = torch::jit::pop(*stack).toBoolList();
  std::vector<at::Tensor> tensors = torch::jit::pop(*stack).toTensorVector();
  Contents known = Contents::kReal;
  bool makes_whole_numbers = false;
  for (size_t index = 0; index < tensors.size(); ++index) {
    known = std::max(known, contents_of(*tensors[index].unsafeGetTensorImpl(), is_on_device(tensors[index])));
    makes_whole_numbers |= is_written[index] && holds_whole_numbers(tensors[index].scalar_type());
  }
  bool must_run = makes_whole_numbers && known != Contents::kHollow;
  KernelScope scope;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (!is_written[index] || tensors[index].numel() == 0) continue;
    if (must_run) {
      set_contents(tensors[index].storage().data(), known);
    } else {
      make_up_numbers(host_alias(tensors[index]));
    }
  }
  stack->emplace_back(must_run);
}

// Which tensors it writes is not known, so all keep their values and count as made up.
void settle_unknown_kernel(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  std::vector<at::Tensor> tensors = torch::jit::pop(*stack).toTensorVector();
  auto contents = [](const at::Tensor& tensor) {
    return contents_of(*tensor.unsafeGetTensorImpl(), is_on_device(tensor));
  };
  Contents known = Contents::kReal;
  for (const at::Tensor& tensor : tensors) known = std::max(known, contents(tensor));
  for (const at::Tensor& tensor : tensors) {
    if (known != Contents::kReal && contents(tensor) == Contents::kReal)
      set_contents(tensor.storage().data(), Contents::kMadeUp);
  }
  stack->emplace_back(known != Contents::kHollow);
}

}  // namespace

void run_dry(const c10::OperatorHandle& op, torch::jit::Stack* stack, bool is_on_device) {
  DryCall(op, stack, is_on_device).run();
}

// There is no way back.
RANKWISE_EXPORT void rankwise_start_dry_run() {
  start_dry_memory();
  watch_host_operators();
  define_for_python<settle_compiled_kernel>(
      "settle_compiled_kernel(Tensor[] tensors, bool[] is_written) -> bool");
  define_for_python<settle_unknown_kernel>("settle_unknown_kernel(Tensor[] tensors) -> bool");
}

}  // namespace rankwise
