// What a dry run makes up where values would decide. docs/dry-run.md states these rules.
#pragma once

#include "shapes.h"

namespace rankwise {

// Whether the size of the result depends on values, so that no meta kernel can tell it.
bool is_sized_by_values(const c10::OperatorHandle& op, const Plan& plan, Values arguments);
// For such a call. A mask without values selects every element, and all such values differ.
ShapesPtr shapes_by_rule(const c10::OperatorHandle& op, const Plan& plan, Values arguments,
                         bool is_on_device);

// Whether the operator picks positions by comparing values, as a router picks experts.
bool picks_positions(const Plan& plan);
// For a tensor that was written by a kernel of which nothing is known.
void make_up_numbers(const at::Tensor& result);
// Gives a result that was not computed its values, if it is to have any, and marks it.
void make_up(const c10::OperatorHandle& op, const Plan& plan, Values arguments, const at::Tensor& result);

}  // namespace rankwise
