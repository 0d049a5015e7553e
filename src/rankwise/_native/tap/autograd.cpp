// Follows operators and autograd nodes, to link an allocation in backward to the forward line behind it.
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include "log.h"

namespace rankwise::tap {
namespace {

constexpr std::string_view kEvaluating = "autograd::engine::evaluate_function: ";
constexpr Id kNotCaptured = -2;

// The engine's work on one node: its hooks, the node itself, then the sums of the gradients it sent.
struct Evaluation {
  const at::RecordFunction* scope;
  const char* node;
  Id forward_stack;
  bool is_after_node;
};

struct Thread {
  uint64_t generation = 0;
  const at::RecordFunction* op = nullptr;  // The outermost ATen operator.
  Id op_stack = kNotCaptured;
  uint64_t next_node = 0;  // The first sequence number that has no stack yet.
  Id last_forward_stack = kNone;
  std::vector<Evaluation> evaluations;  // Backward can be reentrant.
};

std::atomic<bool> logs_moments{false};

Thread& this_thread() {
  thread_local Thread thread;
  if (thread.generation != generation) {
    thread = Thread();
    thread.generation = generation;
    thread.next_node = at::sequence_number::peek();
  }
  return thread;
}

// An accelerator's allocator keeps its own trace, which is matched with these by time.
void log_moment() {
  if (!logs_moments) return;
  std::lock_guard lock(mutex);
  seen.backward_moments.push_back({now(), current_site(kNone)});
}

void name_new_nodes(Thread& thread) {
  uint64_t next = at::sequence_number::peek();
  if (next <= thread.next_node) return;
  Id stack = current_stack();
  std::lock_guard lock(mutex);
  NodeStacks& made = seen.node_stacks[at::RecordFunction::currentThreadId()];
  if (made.stacks.empty()) made.first = thread.next_node;
  made.stacks.resize(next - made.first, static_cast<int32_t>(stack));
  thread.next_node = next;
}

Id stack_that_made(const at::RecordFunction& node) {
  std::lock_guard lock(mutex);
  const NodeStacks& made = seen.node_stacks[node.forwardThreadId()];
  uint64_t index = static_cast<uint64_t>(node.seqNr()) - made.first;
  return index < made.stacks.size() ? made.stacks[index] : kNone;
}

void start_node(Thread& thread, const at::RecordFunction& node) {
  if (thread.evaluations.empty()) return;
  // AccumulateGrad belongs to no forward call, and runs right after the node that made its gradient.
  if (!std::string_view(node.name()).ends_with("AccumulateGrad")) {
    thread.last_forward_stack = stack_that_made(node);
  }
  thread.evaluations.back().forward_stack = thread.last_forward_stack;
  log_moment();
}

void start_operator(Thread& thread, const at::RecordFunction& op, std::string_view name) {
  if (name == "aten::record_stream") {
    Id stack = python_stack();
    std::lock_guard lock(mutex);
    seen.record_stream_calls.push_back({now(), current_site(stack)});
  }
  if (thread.op != nullptr) return;
  thread.op = &op;
  thread.op_stack = kNotCaptured;
  if (!thread.evaluations.empty()) log_moment();
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& scope) {
  if (!is_on) return nullptr;
  Thread& thread = this_thread();
  std::string_view name = scope.name();
  if (scope.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    start_node(thread, scope);
  } else if (name.starts_with("aten::")) {
    start_operator(thread, scope, name);
  } else if (name.starts_with(kEvaluating)) {
    thread.evaluations.push_back({&scope, scope.name() + kEvaluating.size(), kNone, false});
    log_moment();
  } else {
    thread.op_stack = kNotCaptured;  // Python ran inside the operator, as it does for a DTensor.
  }
  return nullptr;
}

void on_end(const at::RecordFunction& scope, at::ObserverContext*) {
  Thread& thread = this_thread();
  if (&scope == thread.op) {
    if (is_on) name_new_nodes(thread);
    thread.op = nullptr;
  } else if (thread.evaluations.empty()) {
    return;
  } else if (&scope == thread.evaluations.back().scope) {
    thread.evaluations.pop_back();
    log_moment();
  } else if (scope.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    thread.evaluations.back().is_after_node = true;
  }
}

}  // namespace

Id current_stack() {
  Thread& thread = this_thread();
  if (thread.op == nullptr) return python_stack();
  if (thread.op_stack == kNotCaptured) thread.op_stack = python_stack();
  return thread.op_stack;
}

Id current_site(Id stack) {
  Thread& thread = this_thread();
  Site site{stack, seen.name(thread.op ? thread.op->name() : nullptr), kNone, thread.last_forward_stack,
            false};
  if (!thread.evaluations.empty()) {
    const Evaluation& evaluation = thread.evaluations.back();
    site.node = seen.name(evaluation.node);
    site.forward_stack = evaluation.forward_stack;
    site.is_after_node = evaluation.is_after_node;
  }
  return seen.site(site);
}

RANKWISE_EXPORT void rankwise_follow_autograd(bool follow) {
  static at::CallbackHandle handle;
  if (follow) {
    auto scopes = {at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION};
    handle = at::addGlobalCallback(at::RecordFunctionCallback(on_start, on_end).scopes(scopes));
  } else {
    at::removeCallback(handle);
  }
}

RANKWISE_EXPORT void rankwise_log_moments(bool log) { logs_moments = log; }

}  // namespace rankwise::tap
