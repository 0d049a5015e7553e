// What the device needs to know about an operator, worked out once from its schema.
#pragma once

#include "../core/region.h"
#include "boxed.h"

namespace rankwise {

struct Plan {
  struct Argument {
    bool is_written = false;
    bool is_generator = false;
    bool may_be_on_host = false;
    Extent extent = Extent::kWhole;
  };
  // When the host must wait for the stream, because the result's value or size is needed at once.
  enum class Wait { kNever, kAlways, kForMaskIndex };

  std::string qualified_name;
  const char* name;  // As users know it. Lives for ever.
  std::vector<Argument> arguments;
  size_t result_count;
  Wait wait = Wait::kNever;
  bool counts_temporaries = true;
};

const Plan& plan_for(const c10::OperatorHandle& op);
// A copy that lives for ever, with no `aten::`.
const char* display_name(std::string_view qualified_name);

}  // namespace rankwise
