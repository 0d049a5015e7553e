// Captures the calling thread's Python stack.
#include "../python_frames.h"
#include "log.h"

namespace rankwise::tap {
namespace {

void* outermost_code = nullptr;  // Guarded by the GIL.

// A collection could start when a frame object is made, and run any finalizer inside the allocator.
class QuietGil : public python::Gil {
 public:
  ~QuietGil() {
    if (was_collecting_) PyGC_Enable();
  }

 private:
  int was_collecting_ = PyGC_Disable();
};

void keep_stack(const Frame* frames, size_t depth) {
  seen.stacks.push_back({static_cast<int64_t>(seen.frames.size()), static_cast<int64_t>(depth)});
  for (size_t index = 0; index < depth; ++index) {
    auto [address, place] = frames[index];
    auto* code = reinterpret_cast<PyOpaque*>(address);
    Py_IncRef(code);
    seen.frames.push_back({address, PyFrame_GetLasti ? PyCode_Addr2Line(code, place) : place});
  }
}

}  // namespace

Id python_stack() {
  if (!python::knows_this_thread()) return kNone;
  QuietGil gil;
  std::array<Frame, python::kMaxStackDepth> frames;
  size_t depth = 0;
  python::walk_frames(gil, [&](PyOpaque* frame, PyOpaque* code) {
    // Finding the line is slow, so the instruction stands for it until the stack turns out to be new.
    int place = PyFrame_GetLasti ? PyFrame_GetLasti(frame) : PyFrame_GetLineNumber(frame);
    frames[depth++] = {reinterpret_cast<int64_t>(code), place};
    return code != outermost_code && depth < frames.size();
  });
  std::lock_guard lock(mutex);
  auto [id, is_new] =
      seen.stack_ids.add({reinterpret_cast<const char*>(frames.data()), depth * sizeof(Frame)});
  if (is_new) keep_stack(frames.data(), depth);
  return id;
}

RANKWISE_EXPORT void rankwise_end_stacks_at(void* code) { outermost_code = code; }

void release_code_objects(const std::vector<Frame>& frames) {
  QuietGil gil;
  for (const Frame& frame : frames) Py_DecRef(reinterpret_cast<PyOpaque*>(frame.code));
}

}  // namespace rankwise::tap
