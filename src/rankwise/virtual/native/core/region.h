// The exact bytes that a strided tensor covers.
#pragma once

#include <c10/core/TensorImpl.h>
#include <c10/util/SmallVector.h>

namespace rankwise {

// An operator with indices or a mask touches only some elements, and which ones is not worked out.
enum class Extent { kWhole, kSomeElements };

class Region {
 public:
  Region(const void* start, size_t size);
  // The tensor must have elements.
  explicit Region(const c10::TensorImpl& tensor, Extent extent = Extent::kWhole);

  // Says no where the answer depends on which elements were touched.
  bool overlaps(const Region& other) const;
  // May say no where the answer is not obvious.
  bool contains(const Region& other) const;
  // The first stretch without gaps.
  std::string_view first_run() const { return {reinterpret_cast<const char*>(begin_), run_}; }
  size_t bytes() const;
  bool operator<(const Region& other) const;

 private:
  std::vector<uintptr_t> run_starts() const;
  bool has_same_bytes(const Region& other) const;

  // Runs of `run_` bytes, repeated along each (stride, count).
  uintptr_t begin_;
  uintptr_t end_;
  size_t run_;
  Extent extent_ = Extent::kWhole;
  std::vector<std::pair<size_t, size_t>> repeats_;
};

}  // namespace rankwise
