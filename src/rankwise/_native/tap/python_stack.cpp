// Captures the calling thread's Python stack.
#include "log.h"

// Declared here so that Python's headers, which many systems pack apart, are not needed.
extern "C" {
#pragma GCC visibility push(default)
void* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int state);
int PyGC_Disable();
int PyGC_Enable();
void* PyEval_GetFrame();
void* PyFrame_GetBack(void* frame);
void* PyFrame_GetCode(void* frame);
int PyFrame_GetLineNumber(void* frame);
int PyFrame_GetLasti(void* frame) __attribute__((weak));  // Since Python 3.11.
int PyCode_Addr2Line(void* code, int offset);
void Py_IncRef(void* object);
void Py_DecRef(void* object);
#pragma GCC visibility pop
}

namespace rankwise::tap {
namespace {

constexpr size_t kMaxDepth = 64;
void* outermost_code = nullptr;  // Guarded by the GIL.

// A collection could start when a frame object is made, and run any finalizer inside the allocator.
class QuietGil {
 public:
  QuietGil() : state_(PyGILState_Ensure()), was_collecting_(PyGC_Disable()) {}
  ~QuietGil() {
    if (was_collecting_) PyGC_Enable();
    PyGILState_Release(state_);
  }

 private:
  int state_, was_collecting_;
};

void keep_stack(const Frame* frames, size_t depth) {
  seen.stacks.push_back({static_cast<int64_t>(seen.frames.size()), static_cast<int64_t>(depth)});
  for (size_t index = 0; index < depth; ++index) {
    auto [address, place] = frames[index];
    void* code = reinterpret_cast<void*>(address);
    Py_IncRef(code);
    seen.frames.push_back({address, PyFrame_GetLasti ? PyCode_Addr2Line(code, place) : place});
  }
}

}  // namespace

Id python_stack() {
  // A thread that Python does not know, such as gloo's, must not wait for a GIL whose holder waits for it.
  if (PyGILState_GetThisThreadState() == nullptr) return kNone;
  QuietGil gil;
  std::array<Frame, kMaxDepth> frames;
  size_t depth = 0;
  // Running frames own their code and their callers, so borrowing them is safe.
  for (void* frame = PyEval_GetFrame(); frame != nullptr && depth < kMaxDepth;) {
    void* code = PyFrame_GetCode(frame);
    Py_DecRef(code);
    // Finding the line is slow, so the instruction stands for it until the stack turns out to be new.
    int place = PyFrame_GetLasti ? PyFrame_GetLasti(frame) : PyFrame_GetLineNumber(frame);
    frames[depth++] = {reinterpret_cast<int64_t>(code), place};
    if (code == outermost_code) break;
    frame = PyFrame_GetBack(frame);
    Py_DecRef(frame);
  }
  std::lock_guard lock(mutex);
  auto [id, is_new] = seen.stack_ids.add({reinterpret_cast<const char*>(frames.data()), depth * sizeof(Frame)});
  if (is_new) keep_stack(frames.data(), depth);
  return id;
}

RANKWISE_EXPORT void rankwise_end_stacks_at(void* code) { outermost_code = code; }

void release_code_objects(const std::vector<Frame>& frames) {
  QuietGil gil;
  for (const Frame& frame : frames) Py_DecRef(reinterpret_cast<void*>(frame.code));
}

}  // namespace rankwise::tap
