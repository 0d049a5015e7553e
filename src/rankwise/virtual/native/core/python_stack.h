// Reads the calling thread's Python stack. Call these without the state lock.
#pragma once

#include <c10/core/Stream.h>

#include <string>

namespace rankwise {

// As support.frames.Owner, and Inductor's code, whose lines Python can trace back to the program's.
enum class Owner { kUser, kLibrary, kMachinery, kCompiled };

struct Code {
  std::string file;
  std::string function;
  Owner owner = Owner::kMachinery;
  int owners_version = 0;  // A project's settings can change whose code it is.
};

struct Site {
  const Code* code = nullptr;
  int line = 0;
  // The innermost line of a library, or of compiled code, that this line led to.
  int library_line = 0;
  const Code* library_code = nullptr;
  bool operator==(const Site&) const = default;
};

// Equal stacks are one object, which is never freed.
struct Frame {
  Site site;
  const Frame* caller;
};

// The innermost line of the user's code. On autograd's threads, the line that called backward().
Site user_site();
void note_backward_call();
const Frame* whole_stack();
// Remembers who asked for a new stream, since only they can wait for it. Returns the stream.
c10::Stream note_maker_of(c10::Stream stream);

// False on threads that Python does not know, and while it shuts down.
bool can_call_python();

}  // namespace rankwise
