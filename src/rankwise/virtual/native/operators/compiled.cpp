#include "compiled.h"

#include <bit>

#include "../core/backlog.h"
#include "aliases.h"
#include "fallback.h"
#include "plan.h"

namespace rankwise {
namespace {

// As _torch/compiler/launches.py writes it. A float's bits travel as an integer.
using CompiledKernel = void (*)(void* const* pointers, const int64_t* numbers);

void touch_for_kernel(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  bool is_selective = torch::jit::pop(*stack).toBool();
  std::vector<at::Tensor> writes = torch::jit::pop(*stack).toTensorVector();
  std::vector<at::Tensor> reads = torch::jit::pop(*stack).toTensorVector();
  const char* name = display_name(torch::jit::pop(*stack).toStringRef());
  Launch launch(name, current_stream(resolve(-1)), Launch::Order::kAlongsideBacklog);
  for (const std::vector<at::Tensor>* tensors : {&reads, &writes}) {
    for (const at::Tensor& tensor : *tensors) {
      check_backed(tensor, name);
      launch.touch(*tensor.unsafeGetTensorImpl(), tensors == &writes,
                   is_selective ? Extent::kSomeElements : Extent::kWhole);
    }
  }
  launch.commit();
}

// Whether the kernel needs what a peer has yet to send, and must be put off. Otherwise it may run now.
bool must_be_put_off(c10::Stream stream, const Footprint& footprint) {
  Clock clock = clock_of(stream);
  bool is_free_to_run = await_footprint(clock, footprint);
  raise_failure_before(clock);
  if (is_free_to_run) return false;
  if (!is_backlog_full()) return true;
  catch_up(stream);
  return false;
}

void run_compiled_kernel(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  std::vector<int64_t> numbers;
  c10::IValue scalars = torch::jit::pop(*stack);
  for (const c10::IValue& item : scalars.toListRef()) {
    c10::Scalar number = item.toScalar();
    numbers.push_back(number.isFloatingPoint() ? std::bit_cast<int64_t>(number.toDouble()) : number.toLong());
  }
  std::vector<bool> is_written;
  for (bool flag : torch::jit::pop(*stack).toBoolList().vec()) is_written.push_back(flag);
  std::vector<at::Tensor> tensors = torch::jit::pop(*stack).toTensorVector();
  auto kernel = reinterpret_cast<CompiledKernel>(torch::jit::pop(*stack).toInt());

  std::vector<void*> pointers;
  Footprint footprint;
  bool is_behind = has_backlog();
  for (size_t index = 0; index < tensors.size(); ++index) {
    at::Tensor& tensor = tensors[index];
    // As on a GPU, a scalar on the host is read before the call returns.
    if (!is_on_device(tensor)) tensor = tensor.clone();
    check_backed(tensor, "a compiled kernel");
    pointers.push_back(tensor.unsafeGetTensorImpl()->mutable_data());
    if (is_behind && is_on_device(tensor) && tensor.numel() > 0)
      footprint.emplace_back(Region(tensor.storage().data(), tensor.storage().nbytes()), is_written[index]);
  }
  c10::Stream stream = current_stream(resolve(-1));
  if (!is_behind || !must_be_put_off(stream, footprint)) return kernel(pointers.data(), numbers.data());

  std::vector<c10::Storage> leases;
  for (const at::Tensor& tensor : tensors) leases.push_back(lease(tensor.storage()));
  auto chore = std::make_shared<Chore>();
  chore->footprint = std::move(footprint);
  chore->moment = Launch("a compiled kernel", stream, Launch::Order::kAlongsideBacklog).enqueue();
  chore->run = [kernel, pointers, numbers, leases] { kernel(pointers.data(), numbers.data()); };
  add_to_backlog(chore, stream);
}

}  // namespace

void register_compiled_kernels() {
  define_for_python<touch_for_kernel>(
      "touch_for_kernel(str op, Tensor[] reads, Tensor[] writes, bool is_selective) -> ()");
  define_for_python<run_compiled_kernel>(
      "run_compiled_kernel(int address, Tensor[] tensors, bool[] is_written, Scalar[] numbers) -> ()");
}

}  // namespace rankwise
