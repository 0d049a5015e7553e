#include "profile.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "device.h"

namespace rankwise::profile {
namespace {

// Filled before the device is registered and only read afterwards, so it needs no lock.
auto& fields = immortal<std::map<std::string, std::vector<std::string>, std::less<>>>();

}  // namespace

const std::vector<std::string>& values_of(std::string_view field) {
  auto found = fields.find(field);
  TORCH_CHECK(found != fields.end(), "the device's profile has no field ", field);
  return found->second;
}

const std::string& text(std::string_view field) { return values_of(field).at(0); }

bool flag(std::string_view field) { return text(field) == "True"; }

bool lists(std::string_view field, std::string_view name) {
  const std::vector<std::string>& names = values_of(field);
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool lists(std::string_view field, c10::ScalarType dtype) {
  return lists(field, c10::getDtypeNames(c10::toRealValueType(dtype)).first);
}

std::string in_capitals(std::string name) {
  for (char& letter : name) letter = static_cast<char>(std::toupper(letter));
  return name;
}

RANKWISE_EXPORT void rankwise_set_profile_field(const char* field, const char* const* values, int count) {
  fields[field].assign(values, values + count);
}

}  // namespace rankwise::profile
