#include "contents.h"

#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <map>

#include "../core/host_memory.h"
#include "../core/streams.h"

namespace rankwise {
namespace {

// Whole numbers and truth values steer a program: they are tokens, masks, lengths and pickled objects.
constexpr size_t kMostWholeNumberBytes = 64 << 20;
constexpr size_t kMostRealNumberBytesOnHost = 1 << 20;

struct Allocation {
  size_t mapped_bytes;  // Zero for one from the heap.
  Contents contents;
};

// Mirrored in virtual/dry.py.
struct MadeUpRead {
  const char* what;
  const char* file;
  int64_t line;
  int64_t count;
};

bool has_started_dry = false;
auto& contents_mutex = immortal<std::mutex>();
auto& dry_allocations = immortal<ska::flat_hash_map<const void*, Allocation>>();
auto& made_up_reads = immortal<std::map<std::tuple<const char*, const Code*, int>, int64_t>>();

void* enrol(void* address, size_t mapped_bytes) {
  std::lock_guard guard(contents_mutex);
  dry_allocations[address] = {mapped_bytes, Contents::kReal};
  return address;
}

struct DryAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, nullptr, free_dry, c10::kCPU};
    void* address =
        size >= kSmallestMapping ? map_unwritten(size) : enrol(std::memset(c10::alloc_cpu(size), 0, size), 0);
    return {address, address, free_dry, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_dry; }
  void copy_data(void* target, const void* source, size_t size) const override {
    Contents contents = contents_at(source);
    if (contents != Contents::kHollow) default_copy_data(target, source, size);
    set_contents(target, contents);
  }
};

}  // namespace

bool is_dry() { return has_started_dry; }

void start_dry_memory() {
  auto unlock = [] { contents_mutex.unlock(); };
  pthread_atfork([] { contents_mutex.lock(); }, unlock, unlock);
  has_started_dry = true;
  replace_host_allocator(dry_allocator());
}

c10::Allocator* dry_allocator() {
  static auto& allocator = immortal<DryAllocator>();
  return &allocator;
}

void* map_unwritten(size_t size) {
  void* address =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, address != MAP_FAILED, "out of memory. Tried to allocate ", size,
                   " bytes, for which this machine has no addresses even in a dry run");
  return enrol(address, size);
}

// It is also given the heap's memory from before the dry run began.
void free_dry(void* address) {
  size_t mapped_bytes = 0;
  {
    std::lock_guard guard(contents_mutex);
    if (auto found = dry_allocations.find(address); found != dry_allocations.end()) {
      mapped_bytes = found->second.mapped_bytes;
      dry_allocations.erase(found);
    }
  }
  if (mapped_bytes) {
    munmap(address, mapped_bytes);
  } else {
    c10::free_cpu(address);
  }
}

bool holds_whole_numbers(at::ScalarType dtype) { return c10::isIntegralType(dtype, /*includeBool=*/true); }

bool is_worth_computing(size_t bytes, at::ScalarType dtype, bool is_on_device) {
  if (holds_whole_numbers(dtype)) return bytes <= kMostWholeNumberBytes;
  return bytes < (is_on_device ? kSmallestMapping : kMostRealNumberBytesOnHost);
}

bool fills_storage(const c10::TensorImpl& tensor) {
  return tensor.numel() * tensor.itemsize() == tensor.storage().nbytes();
}

Contents contents_at(const void* address) {
  std::lock_guard guard(contents_mutex);
  auto found = dry_allocations.find(address);
  return found == dry_allocations.end() ? Contents::kReal : found->second.contents;
}

Contents contents_of(const c10::TensorImpl& tensor, bool is_on_device) {
  if (!tensor.has_storage() || tensor.numel() == 0) return Contents::kReal;
  Contents marked = contents_at(tensor.storage().data());
  if (marked != Contents::kReal) return marked;
  bool is_computed =
      is_worth_computing(tensor.storage().nbytes(), tensor.dtype().toScalarType(), is_on_device);
  return is_computed ? Contents::kReal : Contents::kHollow;
}

void set_contents(const void* address, Contents contents) {
  std::lock_guard guard(contents_mutex);
  if (auto found = dry_allocations.find(address); found != dry_allocations.end())
    found->second.contents = contents;
}

// A mask of made-up falsehoods would select nothing, and so hide the memory that its selection takes.
void mark_unknown(const c10::TensorImpl& tensor) {
  bool is_hollow = tensor.storage().nbytes() >= kSmallestMapping || tensor.dtype() == at::kBool;
  set_contents(tensor.storage().data(), is_hollow ? Contents::kHollow : Contents::kMadeUp);
}

void note_made_up_read(const char* what) {
  if (is_unobserved()) return;
  Site site = user_site();
  std::lock_guard guard(contents_mutex);
  ++made_up_reads[{what, site.code, site.line}];
}

// Valid until this thread's next call.
RANKWISE_EXPORT const void* rankwise_made_up_reads(size_t* count) {
  thread_local std::vector<MadeUpRead> reads;
  reads.clear();
  std::lock_guard guard(contents_mutex);
  for (const auto& [place, times] : made_up_reads) {
    auto [what, code, line] = place;
    reads.push_back({what, code ? code->file.c_str() : "", line, times});
  }
  *count = reads.size();
  return reads.data();
}

RANKWISE_EXPORT int rankwise_contents_at(const void* address) {
  return static_cast<int>(contents_at(address));
}

}  // namespace rankwise
