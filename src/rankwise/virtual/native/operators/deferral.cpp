#include "deferral.h"

#include <ATen/core/Generator.h>

#include <cstdlib>
#include <map>

#include "../dry/calls.h"
#include "../dry/contents.h"
#include "aliases.h"
#include "fallback.h"
#include "layouts.h"

namespace rankwise {
namespace {

bool has_memory(const at::Tensor& tensor) {
  return tensor.numel() > 0 && tensor.has_storage() && tensor.storage().data();
}

void run_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, torch::jit::Stack* stack) {
  KernelScope scope;
  if (is_dry() && key == c10::DispatchKey::CPU) return run_dry(op, stack, /*is_on_device=*/true);
  op.redispatchBoxed(c10::DispatchKeySet(key), stack);
}

template <class Predicate>
Footprint footprint_of(const Plan& plan, c10::ArrayRef<c10::IValue> arguments, Predicate counts) {
  Footprint footprint;
  for (size_t index = 0; index < arguments.size(); ++index) {
    bool may_write = plan.arguments[index].is_written || plan.arguments[index].is_running_statistic;
    for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
      if (has_memory(tensor) && counts(tensor))
        footprint.emplace_back(Region(*tensor.unsafeGetTensorImpl()), may_write);
    });
  }
  return footprint;
}

bool are_plain(c10::ArrayRef<c10::IValue> values) {
  bool are_plain = true;
  for (const c10::IValue& value : values) {
    for_each_tensor(
        value, [&](const at::Tensor& tensor) { are_plain &= !has_parts(tensor) && !tensor.is_quantized(); });
  }
  return are_plain;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

// Pages that the rehearsal does not touch cost nothing.
c10::Storage zeros_like(const c10::Storage& storage) {
  void* data = std::calloc(storage.nbytes(), 1);
  TORCH_CHECK(data, "no host memory for a rehearsal");
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), c10::DataPtr(data, data, std::free, c10::kCPU)};
}

}  // namespace

Deferral::Deferral(const c10::OperatorHandle& op, c10::DispatchKey key, c10::ArrayRef<c10::IValue> arguments,
                   c10::Stream stream, bool host_waits)
    : op_(op), key_(key), stream_(stream) {
  if (!has_backlog()) return;
  const Plan& plan = plan_for(op);
  // A custom kernel may have other effects than its results, or read memory that it was not given.
  if (host_waits || !plan.qualified_name.starts_with("aten::") || !are_plain(arguments)) {
    catch_up(stream);
    return;
  }
  Clock clock = clock_of(stream);
  Footprint footprint = footprint_of(plan, arguments, [](const at::Tensor&) { return true; });
  bool is_free_to_run = await_footprint(clock, footprint);
  raise_failure_before(clock);
  if (is_free_to_run) return;
  if (!can_wait(arguments, clock)) {
    catch_up(stream);
    return;
  }
  chore_ = std::make_shared<Chore>();
  chore_->footprint = std::move(footprint);
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    if (is_on_device(tensor) && tensor.storage().data()) leases_.push_back(lease(tensor.storage()));
  }
}

// The host checker looks at the host's side of a copy at once, so that side must be up to date.
bool Deferral::can_wait(c10::ArrayRef<c10::IValue> arguments, const Clock& clock) const {
  if (is_dry()) return false;  // A rehearsal's stand-ins would lose the marks of what is made up.
  auto is_on_host = [](const at::Tensor& tensor) { return tensor.is_cpu(); };
  return !is_backlog_full() && !is_in_backlog(clock, footprint_of(plan_for(op_), arguments, is_on_host));
}

void Deferral::call(torch::jit::Stack* stack) {
  if (chore_ && rehearse(stack)) return;
  if (std::exchange(chore_, nullptr)) catch_up(stream_);
  run_kernel(op_, key_, stack);
}

// False, with the stack as it was, if the kernel fails on zeros or does more than fill tensors.
bool Deferral::rehearse(torch::jit::Stack* stack) {
  const Plan& plan = plan_for(op_);
  size_t first = stack->size() - plan.arguments.size();
  later_.assign(stack->begin() + first, stack->end());
  torch::jit::Stack trial = later_;
  std::map<const void*, c10::Storage> zeros;
  std::vector<std::pair<at::Tensor, at::Tensor>> stand_ins;  // Each with the tensor that it stands for.

  auto stand_in_for = [&](const at::Tensor& real) {
    const void* data = real.storage().data();
    if (!zeros.contains(data)) zeros[data] = zeros_like(real.storage());
    return stand_ins.emplace_back(relabel(real, zeros[data], c10::DispatchKey::CPU), real).first;
  };
  auto lease_for = [&](const at::Tensor& tensor) {
    return std::find_if(leases_.begin(), leases_.end(),
                        [&](const c10::Storage& leased) { return leased.data() == tensor.storage().data(); });
  };
  try {
    KernelScope scope;
    for (size_t index = 0; index < later_.size(); ++index) {
      bool is_written = plan.arguments[index].is_written;
      if (trial[index].isGenerator()) trial[index] = trial[index].toGenerator().clone();
      map_tensors(trial[index], [&](const at::Tensor& tensor) {
        return is_written || lease_for(tensor) != leases_.end() ? stand_in_for(tensor) : tensor;
      });
      map_tensors(later_[index], [&](const at::Tensor& tensor) {
        if (auto leased = lease_for(tensor); leased != leases_.end())
          return relabel(tensor, *leased, c10::DispatchKey::CPU);
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
        // As on CUDA, only pinned memory is read after the call has returned.
        bool is_used_later = is_written || (tensor.dim() > 0 && is_pinned(tensor.storage().data()));
        return is_used_later ? relabel(tensor, lease(tensor.storage()), c10::DispatchKey::CPU)
                             : tensor.clone();
      });
    }
    run_kernel(op_, key_, &trial);
  } catch (const c10::Error&) {
    return false;
  } catch (const std::runtime_error&) {
    return false;
  }

  bool only_fills = are_plain(trial);
  for (const auto& [stand_in, real] : stand_ins) {
    only_fills &= stand_in.sizes() == real.sizes() && stand_in.strides() == real.strides();
  }
  for (c10::IValue& result : trial) {
    only_fills &= result.isTensor() || result.isTensorList() || plan.is_attention;
    if (!only_fills) return false;
    map_tensors(result, [&](const at::Tensor& tensor) {
      for (const auto& [stand_in, real] : stand_ins) {
        if (tensor.is_same(stand_in)) return real;
      }
      for (const auto& [stand_in, real] : stand_ins) only_fills &= !tensor.is_alias_of(stand_in);
      return tensor;
    });
  }
  if (!only_fills) return false;
  stack->resize(first);
  stack->insert(stack->end(), trial.begin(), trial.end());
  return true;
}

void Deferral::queue(c10::ArrayRef<c10::IValue> results, Moment moment) {
  if (!chore_) return;
  std::vector<at::Tensor> targets;
  for (const at::Tensor& result : tensors_in(results)) {
    targets.push_back(relabel(result, lease(result.storage()), c10::DispatchKey::CPU));
    if (has_memory(result)) chore_->footprint.emplace_back(Region(*result.unsafeGetTensorImpl()), true);
  }
  chore_->moment = moment;
  chore_->run = [op = op_, key = key_, stack = std::move(later_), targets]() mutable {
    c10::InferenceMode inference;  // The tensors may have been made under it.
    KernelScope scope;
    run_kernel(op, key, &stack);
    std::vector<at::Tensor> values = tensors_in(stack);
    TORCH_CHECK(values.size() == targets.size(), op.schema().name(), " gave other results when it ran again");
    for (size_t index = 0; index < values.size(); ++index) {
      TORCH_CHECK(values[index].sizes() == targets[index].sizes(), op.schema().name(),
                  " gave a result of another size when it ran again");
      if (values[index].const_data_ptr() != targets[index].const_data_ptr())
        targets[index].copy_(values[index]);
    }
  };
  add_to_backlog(chore_, stream_);
}

}  // namespace rankwise
