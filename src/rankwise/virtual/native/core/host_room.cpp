#include "host_room.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

namespace rankwise {
namespace {

constexpr size_t kKiB = 1024;
constexpr size_t kSmallestPage = 4096;
constexpr size_t kLeastMargin = 256 << 20;
constexpr size_t kMarginFraction = 20;

struct CgroupFiles {
  const char* root;
  const char* limit;
  const char* usage;
  const char* cache_fields[2];
};
constexpr CgroupFiles kCgroupV1{"/sys/fs/cgroup/memory",
                                "/memory.limit_in_bytes",
                                "/memory.usage_in_bytes",
                                {"total_inactive_file ", "total_active_file "}};
constexpr CgroupFiles kCgroupV2{
    "/sys/fs/cgroup", "/memory.max", "/memory.current", {"inactive_file ", "active_file "}};

// The number after `label` on the first line that starts with it.
std::optional<size_t> read_number(const std::string& path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    size_t number;
    if (line.starts_with(label) && std::istringstream(line.substr(label.size())) >> number) return number;
  }
  return std::nullopt;
}

size_t less_margin(size_t left, size_t total) {
  return left - std::min(left, std::max(kLeastMargin, total / kMarginFraction));
}

size_t room_in_folder(const std::string& folder, const CgroupFiles& files) {
  std::optional<size_t> limit = read_number(folder + files.limit), used = read_number(folder + files.usage);
  if (!limit || !used) return SIZE_MAX;
  // The kernel drops cached files before it kills anything.
  for (const char* field : files.cache_fields)
    *used -= std::min(*used, read_number(folder + "/memory.stat", field).value_or(0));
  return less_margin(*limit - std::min(*limit, *used), *limit);
}

// Every ancestor's limit counts. A container may see its own group as the root, under none of its names.
size_t room_in_cgroup(std::string group, const CgroupFiles& files) {
  size_t room = room_in_folder(files.root, files);
  for (; group.size() > 1; group.resize(group.rfind('/')))
    room = std::min(room, room_in_folder(files.root + group, files));
  return room;
}

}  // namespace

size_t host_room() {
  size_t room = SIZE_MAX;
  if (std::optional<size_t> available = read_number("/proc/meminfo", "MemAvailable:"))
    room = less_margin(*available * kKiB, read_number("/proc/meminfo", "MemTotal:").value_or(0) * kKiB);
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    size_t path = line.find(":/");
    if (path == line.npos) continue;
    std::string_view controllers(line.data(), path);
    if (controllers == "0:" || controllers.ends_with(":memory")) {
      const CgroupFiles& files = controllers == "0:" ? kCgroupV2 : kCgroupV1;
      room = std::min(room, room_in_cgroup(line.substr(path + 1), files));
    }
  }
  return room;
}

size_t resident_bytes() { return read_number("/proc/self/status", "RssAnon:").value_or(0) * kKiB; }

void make_resident(void* memory, size_t size) {
  for (size_t offset = 0; offset < size; offset += kSmallestPage)
    __atomic_fetch_or(static_cast<char*>(memory) + offset, 0, __ATOMIC_RELAXED);
}

}  // namespace rankwise
