// Reads the calling thread's Python stack. Call these without the state lock.
#pragma once

#include <string>

namespace rankwise {

// As records.frames.Owner.
enum class Owner { kUser, kLibrary, kMachinery };

struct Code {
  std::string file;
  std::string function;
  Owner owner;
};

struct Site {
  const Code* code = nullptr;
  int line = 0;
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

// False on threads that Python does not know, and while it shuts down.
bool can_call_python();

}  // namespace rankwise
