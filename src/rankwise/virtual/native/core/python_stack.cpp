#include "python_stack.h"

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <map>

#include "device.h"

// Python's stable ABI, declared here so that building needs no Python headers.
extern "C" {
struct PyOpaque;
int PyGILState_Ensure();
void PyGILState_Release(int);
PyOpaque* PyGILState_GetThisThreadState();
PyOpaque* PyThreadState_GetFrame(PyOpaque*);
PyOpaque* PyFrame_GetBack(PyOpaque*);
PyOpaque* PyFrame_GetCode(PyOpaque*);
int PyFrame_GetLineNumber(PyOpaque*);
PyOpaque* PyObject_GetAttrString(PyOpaque*, const char*);
PyOpaque* PyUnicode_EncodeFSDefault(PyOpaque*);
char* PyBytes_AsString(PyOpaque*);
void PyErr_Fetch(PyOpaque**, PyOpaque**, PyOpaque**);
void PyErr_Restore(PyOpaque*, PyOpaque*, PyOpaque*);
void Py_IncRef(PyOpaque*);
void Py_DecRef(PyOpaque*);
}

namespace rankwise {
namespace {

constexpr size_t kMaxStackDepth = 64;

using OwnerOfFile = int (*)(const char*);
std::atomic<OwnerOfFile> owner_of_file = nullptr;

// Python's own lock guards these.
auto& known_code = immortal<ska::flat_hash_map<PyOpaque*, const Code*>>();
auto& known_frames = immortal<std::map<std::tuple<const Frame*, const Code*, int>, Frame>>();
Site backward_site;

// Holds Python's lock. A tensor may be freed while an exception unwinds, so that is set aside meanwhile.
class PythonScope {
 public:
  PythonScope() : state_(PyGILState_Ensure()) { PyErr_Fetch(&type_, &value_, &traceback_); }
  ~PythonScope() noexcept(false) {
    PyErr_Restore(type_, value_, traceback_);
    PyGILState_Release(state_);
  }

 private:
  int state_;
  PyOpaque *type_, *value_, *traceback_;
};

std::string text_attribute(PyOpaque* object, const char* name) {
  PyOpaque* text = PyObject_GetAttrString(object, name);
  PyOpaque* bytes = text ? PyUnicode_EncodeFSDefault(text) : nullptr;
  std::string result = bytes ? PyBytes_AsString(bytes) : "";
  Py_DecRef(bytes);
  Py_DecRef(text);
  return result;
}

const Code* code_of(PyOpaque* frame) {
  PyOpaque* object = PyFrame_GetCode(frame);
  Py_DecRef(object);  // The frame keeps it alive.
  if (auto found = known_code.find(object); found != known_code.end()) return found->second;
  Py_IncRef(object);  // Its address must never come to mean other code.
  auto* code = new Code{text_attribute(object, "co_filename"), text_attribute(object, "co_name"), {}};
  OwnerOfFile ask = owner_of_file;
  code->owner = ask ? static_cast<Owner>(ask(code->file.c_str())) : Owner::kMachinery;
  return known_code[object] = code;
}

// Visits frames from the innermost outwards, until `visit` returns false.
template <class Visit>
void walk_frames(Visit visit) {
  PyOpaque* frame = PyThreadState_GetFrame(PyGILState_GetThisThreadState());
  while (frame) {
    PyOpaque* caller = visit(frame) ? PyFrame_GetBack(frame) : nullptr;
    Py_DecRef(frame);
    frame = caller;
  }
}

Site own_site() {
  Site site;
  walk_frames([&](PyOpaque* frame) {
    const Code* code = code_of(frame);
    if (code->owner == Owner::kUser || (code->owner == Owner::kLibrary && !site.code)) {
      site = {code, PyFrame_GetLineNumber(frame)};
    }
    return code->owner != Owner::kUser;
  });
  return site;
}

}  // namespace

bool can_call_python() { return owner_of_file && PyGILState_GetThisThreadState(); }

Site user_site() {
  if (!can_call_python()) return {};
  PythonScope python;
  Site site = own_site();
  return site.code ? site : backward_site;
}

void note_backward_call() {
  if (!can_call_python()) return;
  PythonScope python;
  if (Site site = own_site(); site.code) backward_site = site;
}

const Frame* whole_stack() {
  if (!can_call_python()) return nullptr;
  PythonScope python;
  c10::SmallVector<Site, kMaxStackDepth> sites;
  walk_frames([&](PyOpaque* frame) {
    sites.push_back({code_of(frame), PyFrame_GetLineNumber(frame)});
    return sites.size() < kMaxStackDepth;
  });
  const Frame* stack = nullptr;
  for (auto site = sites.rbegin(); site != sites.rend(); ++site) {
    stack = &known_frames.try_emplace({stack, site->code, site->line}, Frame{*site, stack}).first->second;
  }
  return stack;
}

// Null says that Python is shutting down.
RANKWISE_EXPORT void rankwise_set_owner_of_file(OwnerOfFile ask) { owner_of_file = ask; }

}  // namespace rankwise
