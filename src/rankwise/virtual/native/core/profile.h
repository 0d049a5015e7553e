// The vendor's rules. Python copies every field of devices/profile.py's Profile here, under its own name.
#pragma once

#include <c10/core/ScalarType.h>

#include <string>
#include <string_view>
#include <vector>

namespace rankwise::profile {

// All of a field that is a tuple or a set.
const std::vector<std::string>& values_of(std::string_view field);
// A field that is a string, such as "backend".
const std::string& text(std::string_view field);
// A field that is a bool, such as "splits_groups".
bool flag(std::string_view field);
// Whether a field that is a set, such as "reductions", holds this name.
bool lists(std::string_view field, std::string_view name);
// The same for a set of dtypes. A complex dtype counts as that of its parts.
bool lists(std::string_view field, c10::ScalarType dtype);
// One of its names as torch's messages spell it, such as `NCCL`.
std::string in_capitals(std::string name);

}  // namespace rankwise::profile
