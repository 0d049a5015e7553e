#include "region.h"

#include <algorithm>

namespace rankwise {

Region::Region(const void* start, size_t size)
    : begin_(reinterpret_cast<uintptr_t>(start)), end_(begin_ + size), run_(size) {}

Region::Region(const c10::TensorImpl& tensor, Extent extent)
    : Region(tensor.data(), tensor.numel() * tensor.itemsize()) {
  extent_ = extent;
  if (tensor.is_non_overlapping_and_dense()) return;
  c10::SmallVector<std::pair<size_t, size_t>, 6> dimensions;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1)
      dimensions.emplace_back(tensor.stride(dim) * tensor.itemsize(), tensor.size(dim));
  }
  std::sort(dimensions.begin(), dimensions.end());
  run_ = tensor.itemsize();
  end_ = begin_ + run_;
  for (auto [stride, count] : dimensions) {
    end_ += stride * (count - 1);
    if (stride <= run_) {
      run_ += stride * (count - 1);
    } else {
      repeats_.emplace_back(stride, count);
    }
  }
}

std::vector<uintptr_t> Region::run_starts() const {
  std::vector<uintptr_t> starts{begin_};
  for (auto [stride, count] : repeats_) {
    size_t inner = starts.size();
    for (size_t index = inner; index < inner * count; ++index)
      starts.push_back(starts[index - inner] + stride);
  }
  if (!std::is_sorted(starts.begin(), starts.end())) std::sort(starts.begin(), starts.end());
  return starts;
}

bool Region::overlaps(const Region& other) const {
  if (end_ <= other.begin_ || other.end_ <= begin_) return false;
  if (extent_ != Extent::kWhole) return other.contains(*this);
  if (other.extent_ != Extent::kWhole) return contains(other);
  if (begin_ == other.begin_ || (repeats_.empty() && other.repeats_.empty())) return true;
  std::vector<uintptr_t> ours = run_starts(), theirs = other.run_starts();
  auto our = ours.begin(), their = theirs.begin();
  while (our != ours.end() && their != theirs.end()) {
    if (*our + run_ <= *their) {
      ++our;
    } else if (*their + other.run_ <= *our) {
      ++their;
    } else {
      return true;
    }
  }
  return false;
}

bool Region::contains(const Region& other) const {
  if (extent_ != Extent::kWhole) return false;
  return repeats_.empty() ? begin_ <= other.begin_ && other.end_ <= end_ : has_same_bytes(other);
}

bool Region::has_same_bytes(const Region& other) const {
  return begin_ == other.begin_ && run_ == other.run_ && repeats_ == other.repeats_;
}

size_t Region::bytes() const {
  size_t bytes = run_;
  for (const auto& [stride, count] : repeats_) bytes *= count;
  return bytes;
}

bool Region::operator<(const Region& other) const {
  return std::tie(begin_, run_, extent_, repeats_) <
         std::tie(other.begin_, other.run_, other.extent_, other.repeats_);
}

}  // namespace rankwise
