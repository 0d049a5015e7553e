#include "python_stack.h"

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <map>

#include "../../../_native/python_frames.h"
#include "device.h"

namespace rankwise {
namespace {

using OwnerOfFile = int (*)(const char*);
std::atomic<OwnerOfFile> owner_of_file = nullptr;

// Python's own lock guards these.
auto& known_code = immortal<ska::flat_hash_map<PyOpaque*, Code*>>();
auto& known_frames = immortal<std::map<std::tuple<const Frame*, const Code*, int>, Frame>>();
auto& stream_makers = immortal<std::map<std::pair<int, int64_t>, const Frame*>>();
Site backward_site;
int owners_version = 1;

std::string text_attribute(PyOpaque* object, const char* name) {
  PyOpaque* text = PyObject_GetAttrString(object, name);
  PyOpaque* bytes = text ? PyUnicode_EncodeFSDefault(text) : nullptr;
  std::string result = bytes ? PyBytes_AsString(bytes) : "";
  Py_DecRef(bytes);
  Py_DecRef(text);
  return result;
}

Code* code_of(PyOpaque* object) {
  if (auto found = known_code.find(object); found != known_code.end()) return found->second;
  Py_IncRef(object);  // Its address must never come to mean other code.
  auto* code = new Code{text_attribute(object, "co_filename"), text_attribute(object, "co_name")};
  return known_code[object] = code;
}

Owner owner_of(Code& code) {
  OwnerOfFile ask = owner_of_file;
  if (ask && code.owners_version != owners_version) {
    code.owner = static_cast<Owner>(ask(code.file.c_str()));
    code.owners_version = owners_version;
  }
  return code.owner;
}

Site own_site(const python::Gil& gil) {
  Site user, library;
  python::walk_frames(gil, [&](PyOpaque* frame, PyOpaque* object) {
    Code* code = code_of(object);
    Owner owner = owner_of(*code);
    if (owner == Owner::kUser) user = {code, PyFrame_GetLineNumber(frame)};
    // Generated code, such as `<string>`, gives way to a line that can be read.
    bool wants_library = !library.code || library.code->file.starts_with('<');
    bool is_shown = owner == Owner::kLibrary || owner == Owner::kCompiled;
    if (is_shown && wants_library) library = {code, PyFrame_GetLineNumber(frame)};
    return !user.code;
  });
  if (!user.code) return library;
  return {user.code, user.line, library.line, library.code};
}

}  // namespace

bool can_call_python() { return owner_of_file && python::knows_this_thread(); }

Site user_site() {
  if (!can_call_python()) return {};
  python::Gil gil;
  Site site = own_site(gil);
  if (site.code && site.code->owner == Owner::kCompiled && backward_site.code)
    return {backward_site.code, backward_site.line, site.line, site.code};
  return site.code ? site : backward_site;
}

void note_backward_call() {
  if (!can_call_python()) return;
  python::Gil gil;
  if (Site site = own_site(gil); site.code) backward_site = site;
}

const Frame* whole_stack() {
  if (!can_call_python()) return nullptr;
  python::Gil gil;
  c10::SmallVector<Site, python::kMaxStackDepth> sites;
  python::walk_frames(gil, [&](PyOpaque* frame, PyOpaque* code) {
    sites.push_back({code_of(code), PyFrame_GetLineNumber(frame)});
    return sites.size() < python::kMaxStackDepth;
  });
  const Frame* stack = nullptr;
  for (auto site = sites.rbegin(); site != sites.rend(); ++site) {
    stack = &known_frames.try_emplace({stack, site->code, site->line}, Frame{*site, stack}).first->second;
  }
  return stack;
}

c10::Stream note_maker_of(c10::Stream stream) {
  if (!can_call_python()) return stream;
  const Frame* stack = whole_stack();
  python::Gil gil;
  stream_makers[{stream.device_index(), stream.id()}] = stack;
  return stream;
}

// The stack that last took this stream from the pool, for `rankwise_read_frame`.
RANKWISE_EXPORT void rankwise_stream_maker(int device, int stream, const Frame** stack) {
  python::Gil gil;
  auto found = stream_makers.find({device, stream});
  *stack = found == stream_makers.end() ? nullptr : found->second;
}

// Null says that Python is shutting down.
RANKWISE_EXPORT void rankwise_set_owner_of_file(OwnerOfFile ask) { owner_of_file = ask; }

RANKWISE_EXPORT void rankwise_forget_owners() {
  python::Gil gil;
  ++owners_version;
}

}  // namespace rankwise
