// What the device needs to know about an operator, worked out once from its schema.
#pragma once

#include "../core/region.h"
#include "waits.h"

namespace rankwise {

struct Plan {
  struct Argument {
    bool is_written = false;
    bool is_running_statistic = false;  // Batch norm writes these, though its schemas do not say so.
    bool is_generator = false;
    bool may_be_on_host = false;
    bool may_be_host_scalar = false;
    Extent extent = Extent::kWhole;
  };

  std::string qualified_name;
  const char* name;  // As users know it. Lives for ever.
  std::vector<Argument> arguments;
  size_t result_count;
  WaitRule wait_rule = nullptr;
  bool counts_temporaries = true;
  bool is_attention = false;  // Its results include lengths, which depend on shapes alone.
};

const Plan& plan_for(const c10::OperatorHandle& op);
// A copy that lives for ever, with no `aten::`.
const char* display_name(std::string_view qualified_name);

}  // namespace rankwise
