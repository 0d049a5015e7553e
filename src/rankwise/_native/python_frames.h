// Walks the calling thread's Python stack, for the memory tap and the virtual device.
#pragma once

#include <cstddef>

// Declared here so that Python's headers, which many systems pack apart, are not needed.
extern "C" {
#pragma GCC visibility push(default)
struct PyOpaque;
PyOpaque* PyGILState_GetThisThreadState();
int PyGILState_Ensure();
void PyGILState_Release(int state);
int PyGC_Disable();
int PyGC_Enable();
void PyErr_Fetch(PyOpaque** type, PyOpaque** value, PyOpaque** traceback);
void PyErr_Restore(PyOpaque* type, PyOpaque* value, PyOpaque* traceback);
PyOpaque* PyThreadState_GetFrame(PyOpaque* thread);
PyOpaque* PyFrame_GetBack(PyOpaque* frame);
PyOpaque* PyFrame_GetCode(PyOpaque* frame);
int PyFrame_GetLineNumber(PyOpaque* frame);
int PyFrame_GetLasti(PyOpaque* frame) __attribute__((weak));  // Since Python 3.11.
int PyCode_Addr2Line(PyOpaque* code, int offset);
PyOpaque* PyObject_GetAttrString(PyOpaque* object, const char* name);
PyOpaque* PyUnicode_EncodeFSDefault(PyOpaque* text);
char* PyBytes_AsString(PyOpaque* bytes);
void Py_IncRef(PyOpaque* object);
void Py_DecRef(PyOpaque* object);
#pragma GCC visibility pop
}

namespace rankwise::python {

// Deep enough to reach the user's line from a layer of a wrapped model under a trainer.
constexpr size_t kMaxStackDepth = 192;

// A thread that Python does not know, such as gloo's, must not wait for a GIL whose holder waits for it.
inline bool knows_this_thread() { return PyGILState_GetThisThreadState() != nullptr; }

// Holds the GIL. A tensor may be freed while an exception unwinds, so that is set aside meanwhile.
class Gil {
 public:
  Gil() : state_(PyGILState_Ensure()) { PyErr_Fetch(&type_, &value_, &traceback_); }
  Gil(const Gil&) = delete;
  ~Gil() noexcept(false) {
    PyErr_Restore(type_, value_, traceback_);
    PyGILState_Release(state_);
  }

 private:
  int state_;
  PyOpaque *type_, *value_, *traceback_;
};

// Calls `visit(frame, code)` from the innermost frame outwards, until it returns false. Both are borrowed.
template <class Visit>
void walk_frames(const Gil&, Visit visit) {
  PyOpaque* frame = PyThreadState_GetFrame(PyGILState_GetThisThreadState());
  while (frame) {
    PyOpaque* code = PyFrame_GetCode(frame);
    Py_DecRef(code);  // The frame keeps it alive.
    PyOpaque* caller = visit(frame, code) ? PyFrame_GetBack(frame) : nullptr;
    Py_DecRef(frame);
    frame = caller;
  }
}

}  // namespace rankwise::python
