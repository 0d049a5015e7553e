// Puts an operator off while a peer has yet to send what it needs, so that the host goes on as on a GPU.
//
// The program must be given its results at once. So the kernel is first rehearsed on zeros, which gives
// tensors of the right shapes. It runs again from the backlog, and fills them.
#pragma once

#include "../core/backlog.h"
#include "plan.h"

namespace rankwise {

// One for each call: make it before the arguments move to the host, `call` the kernel, and `queue`.
class Deferral {
 public:
  // Blocks if the call needs the backlog and cannot be put off, as it cannot where `host_waits`.
  Deferral(const c10::OperatorHandle& op, c10::DispatchKey key, c10::ArrayRef<c10::IValue> arguments,
           c10::Stream stream, bool host_waits);

  // Runs or rehearses the kernel. The stack holds host aliases.
  void call(torch::jit::Stack* stack);
  // `results` are on the device again.
  void queue(c10::ArrayRef<c10::IValue> results, Moment moment);

 private:
  bool can_wait(c10::ArrayRef<c10::IValue> arguments, const Clock& clock) const;
  bool rehearse(torch::jit::Stack* stack);

  c10::OperatorHandle op_;
  c10::DispatchKey key_;
  c10::Stream stream_;
  ChorePtr chore_;  // Null unless the call is put off.
  std::vector<c10::Storage> leases_;
  torch::jit::Stack later_;
};

}  // namespace rankwise
