#include "host_checker.h"

#include <atomic>
#include <unordered_map>

#include "host_memory.h"
#include "tripwire.h"

namespace rankwise {
namespace {

constexpr size_t kFingerprintBytes = 256 << 10;
constexpr size_t kMaxFingerprints = 16;
constexpr const char* kExport = "tolist() or numpy()";

// NumPy writes to a tensor without torch knowing, but the change itself can be seen afterwards.
struct Fingerprint {
  std::string_view bytes;
  size_t hash;
  Use use;
};

struct CopiedStorage {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  const void* data;
  Accesses accesses = {};
  std::vector<Fingerprint> fingerprints = {};
};

auto& copied = immortal<std::unordered_map<const c10::StorageImpl*, CopiedStorage>>();
std::atomic<bool> has_copies = false;
size_t sweep_at = 64;
void (*copy_watcher)(bool) = nullptr;

void update_watcher(const Lock&) {
  bool is_needed = !copied.empty();
  if (has_copies.exchange(is_needed) != is_needed) copy_watcher(is_needed);
}

CopiedStorage* find_copied(const c10::StorageImpl* storage, const Lock&) {
  auto found = copied.find(storage);
  return found != copied.end() && found->second.data == storage->data() ? &found->second : nullptr;
}

const c10::StorageImpl* storage_of(const c10::TensorImpl& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

std::optional<Fault> check_unchanged(const std::vector<Fingerprint>& fingerprints) {
  for (const Fingerprint& fingerprint : fingerprints) {
    if (std::hash<std::string_view>()(fingerprint.bytes) == fingerprint.hash) continue;
    Side noticed = side_at(user_site());
    Lock lock;
    return Fault{FaultKind::kChangedUnderCopy, side_of(fingerprint.use, lock), noticed, {}};
  }
  return std::nullopt;
}

// Moves the fingerprints of copies that the host has waited for out of `entry`.
std::vector<Fingerprint> take_finished(CopiedStorage& entry, const Lock& lock) {
  std::vector<Fingerprint> finished;
  std::erase_if(entry.fingerprints, [&](const Fingerprint& fingerprint) {
    if (!host_follows(fingerprint.use.moment, lock)) return false;
    finished.push_back(fingerprint);
    return true;
  });
  return finished;
}

CopiedStorage& entry_for(const c10::TensorImpl& host, const Lock& lock) {
  if (CopiedStorage* entry = find_copied(storage_of(host), lock)) return *entry;
  if (copied.size() >= sweep_at) {
    std::erase_if(copied, [](const auto& item) { return item.second.storage.expired(); });
    sweep_at = 2 * copied.size() + 64;
  }
  CopiedStorage entry{host.storage().getWeakStorageImpl(), host.storage().data()};
  return copied.insert_or_assign(storage_of(host), std::move(entry)).first->second;
}

void check_host_region(const c10::StorageImpl* storage, const Region& region, const char* op, bool writes) {
  Fault fault{FaultKind::kHostRace, {}, {}, {}};
  {
    Lock lock;
    CopiedStorage* entry = find_copied(storage, lock);
    const Use* copy = entry ? entry->accesses.conflict(region, writes, nullptr, lock) : nullptr;
    if (!copy) return;
    fault.earlier = side_of(*copy, lock);
    entry->fingerprints.clear();
  }
  fault.later = side_at(user_site(), op, writes);
  report(fault, /*can_throw=*/false);
}

void check_exported_byte(const void* storage, const void* address) {
  check_host_region(static_cast<const c10::StorageImpl*>(storage), Region(address, 1), kExport, false);
}

}  // namespace

void set_copy_watcher(void (*watch)(bool)) { copy_watcher = watch; }

std::optional<Fault> track_copy(const c10::TensorImpl& host, const Use& use) {
  Region region(host);
  if (!use.writes) lift_tripwire(host.storage().data());
  std::string_view bytes = region.first_run().substr(0, kFingerprintBytes);
  size_t hash = use.writes ? 0 : std::hash<std::string_view>()(bytes);
  Lock lock;
  CopiedStorage& entry = entry_for(host, lock);
  std::optional<Fault> fault;
  if (const Use* earlier =
          entry.accesses.conflict(region, use.writes, &timeline_at(use.moment.slot, lock), lock)) {
    fault = Fault{FaultKind::kStreamRace, side_of(*earlier, lock), side_of(use, lock), {}};
  }
  entry.accesses.add(region, use, lock);
  if (use.writes) {
    entry.fingerprints.clear();
  } else if (entry.fingerprints.size() < kMaxFingerprints) {
    entry.fingerprints.push_back({bytes, hash, use});
  }
  update_watcher(lock);
  return fault;
}

std::optional<Fault> check_blocking_copy(const c10::TensorImpl& host, bool writes, c10::Stream stream,
                                         Site site) {
  if (!is_under_copy(host)) return std::nullopt;
  Region region(host);
  Lock lock;
  CopiedStorage* entry = find_copied(storage_of(host), lock);
  if (!entry) return std::nullopt;
  if (writes) entry->fingerprints.clear();
  const Timeline& timeline = timeline_of(stream, lock);
  const Use* earlier = entry->accesses.conflict(region, writes, &timeline, lock);
  if (!earlier) return std::nullopt;
  Use use{"copy_", site, {timeline.slot, 0}, writes};
  return Fault{FaultKind::kStreamRace, side_of(*earlier, lock), side_of(use, lock), {}};
}

void retire_finished_copies() {
  if (!has_copies) return;
  std::vector<CopiedStorage> to_verify;
  {
    Lock lock;
    for (auto item = copied.begin(); item != copied.end();) {
      CopiedStorage& entry = item->second;
      if (auto finished = take_finished(entry, lock); !finished.empty()) {
        to_verify.push_back({entry.storage, entry.data, {}, std::move(finished)});
      }
      item = entry.accesses.has_finished(lock) ? copied.erase(item) : std::next(item);
    }
    update_watcher(lock);
  }
  for (const CopiedStorage& entry : to_verify) {
    auto storage = entry.storage.lock();
    if (!storage || storage->data() != entry.data) continue;
    if (auto fault = check_unchanged(entry.fingerprints)) report(*fault, /*can_throw=*/false);
  }
}

bool is_under_copy(const c10::TensorImpl& host) {
  if (!has_copies || !host.is_cpu() || !host.has_storage()) return false;
  {
    Lock lock;
    if (!copied.contains(storage_of(host))) return false;
  }
  return host.numel() > 0;
}

void check_host_access(const c10::TensorImpl& host, const char* op, bool writes) {
  lift_tripwire(host.storage().data());
  check_host_region(storage_of(host), Region(host), op, writes);
}

void check_host_export(const c10::TensorImpl& host) {
  Moment end;
  {
    Lock lock;
    CopiedStorage* entry = find_copied(storage_of(host), lock);
    const Use* copy = entry ? entry->accesses.conflict(Region(host), false, nullptr, lock) : nullptr;
    if (!copy) return;
    end = copy->moment;
  }
  void* data = const_cast<void*>(host.storage().data());
  size_t size = pinned_pages_at(data);
  if (size && set_tripwire(data, size, end, storage_of(host), check_exported_byte)) return;
  check_host_access(host, kExport, false);
}

RANKWISE_EXPORT void rankwise_check_storage_read(const c10::StorageImpl* storage) {
  lift_tripwire(storage->data());
  if (has_copies) check_host_region(storage, Region(storage->data(), storage->nbytes()), "save", false);
}

}  // namespace rankwise
