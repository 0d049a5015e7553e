// What the tap has seen, as flat tables of integers that Python copies out.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#define RANKWISE_EXPORT extern "C" __attribute__((visibility("default")))

namespace rankwise::tap {

using Id = int64_t;  // A row of a table.
constexpr Id kNone = -1;
constexpr int64_t kNever = int64_t{1} << 62;

struct Frame { int64_t code, line; };
struct Stack { int64_t first_frame, depth; };
struct Site { Id stack, op, node, forward_stack; int64_t is_after_node; };
struct Block { int64_t address, size; Id site; int64_t born, freed; };
struct Failure { int64_t position, size; Id site; };
struct Moment { int64_t time; Id site; };

// Numbers distinct byte strings from 0.
class Interner {
 public:
  std::pair<Id, bool> add(std::string_view key) {
    if (auto found = ids_.find(key); found != ids_.end()) return {found->second, false};
    Id id = static_cast<Id>(ids_.size());
    ids_.emplace(key, id);
    return {id, true};
  }

 private:
  struct Hash : std::hash<std::string_view> { using is_transparent = void; };
  std::unordered_map<std::string, Id, Hash, std::equal_to<>> ids_;
};

// The stack that made each autograd node of one thread, by sequence number.
struct NodeStacks {
  uint64_t first = 0;
  std::vector<int32_t> stacks;
};

struct Log {
  std::vector<Frame> frames;
  std::vector<Stack> stacks;
  std::vector<Site> sites;
  std::vector<Block> blocks;
  std::vector<int64_t> times;  // One for each allocation and free.
  std::vector<Failure> failures;
  std::vector<Moment> backward_moments;
  std::vector<Moment> record_stream_calls;
  std::string names;  // Each ends in a zero byte.

  Interner stack_ids, site_ids, name_ids;
  std::unordered_map<void*, Id> live_blocks;
  std::unordered_map<uint64_t, NodeStacks> node_stacks;

  Id name(const char* text) {
    if (text == nullptr) return kNone;
    auto [id, is_new] = name_ids.add(text);
    if (is_new) names.append(text).push_back('\0');
    return id;
  }

  Id site(Site site) {
    // Another thread may have replaced the log since this one captured its stacks.
    if (site.stack >= std::ssize(stacks)) site.stack = kNone;
    if (site.forward_stack >= std::ssize(stacks)) site.forward_stack = kNone;
    auto [id, is_new] = site_ids.add({reinterpret_cast<const char*>(&site), sizeof site});
    if (is_new) sites.push_back(site);
    return id;
  }
};

// Never take the GIL while holding the mutex. Neither is destroyed, as tensors are freed after exit begins.
inline std::mutex& mutex = *new std::mutex;
inline Log& seen = *new Log;
inline std::atomic<bool> is_on{false};
inline std::atomic<uint64_t> generation{0};  // Ids from an earlier one mean nothing.

inline int64_t now() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

Id python_stack();
void release_code_objects(const std::vector<Frame>& frames);

// The stack of this thread, and its site. Only the first may wait for the GIL; the second needs the mutex.
Id current_stack();
Id current_site(Id stack);

}  // namespace rankwise::tap
