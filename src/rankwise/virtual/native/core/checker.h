// The happens-before check of one piece of device work.
#pragma once

#include <c10/core/Storage.h>

#include "block.h"
#include "faults.h"

namespace rankwise {

// Make one, do the work, say what it touched, and commit.
class Launch {
 public:
  // Whether the work waits for its stream's backlog here, or its caller sees to that.
  enum class Order { kAfterBacklog, kAlongsideBacklog };

  // `op` must live for ever.
  Launch(const char* op, c10::Stream stream, Order order = Order::kAfterBacklog);

  Site site() const { return site_; }
  void touch(const c10::DataPtr& memory, Region region, bool writes);
  // A host tensor is one end of a copy, which the host does not wait for.
  void touch(const c10::TensorImpl& tensor, bool writes, Extent extent = Extent::kWhole);
  // Takes its place on the stream. The memory touched must still be alive.
  Moment enqueue();
  void report_fault() const;
  void commit();

 private:
  struct Touch {
    Block* block;
    Region region;
    bool writes;
  };
  void check(const Touch& touch, const Use& use, const Timeline& timeline, const Lock&);

  const char* op_;
  c10::Stream stream_;
  bool is_checked_;
  Site site_;
  c10::SmallVector<Touch, 6> touches_;
  const c10::TensorImpl* host_tensor_ = nullptr;
  bool writes_host_ = false;
  std::optional<Fault> fault_;
};

}  // namespace rankwise
