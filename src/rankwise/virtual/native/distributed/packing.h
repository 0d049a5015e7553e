// Between host aliases of device tensors and the flat host buffers that gloo moves.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "work.h"

namespace rankwise {

// NCCL reads a tensor in memory order, except that it copies the members of a list element by element.
enum class Walk { kMemoryOrder, kElementOrder };

void check_contiguous(const Tensors& tensors);
void check_dense_for_p2p(const at::Tensor& tensor);
void check_same_dtype(const Tensors& first, const Tensors& second);
int64_t total_bytes(const Tensors& tensors);
std::vector<int64_t> bytes_of_each(const Tensors& tensors);

at::Tensor byte_buffer(int64_t size);
at::Tensor pack(const Tensors& tensors, Walk walk = Walk::kMemoryOrder);
void unpack(const at::Tensor& bytes, const Tensors& tensors, Walk walk = Walk::kMemoryOrder);

// One of NCCL's reductions, in terms of those that gloo has.
class Reduction {
 public:
  Reduction(const c10d::ReduceOp& op, at::ScalarType dtype, int group_size);

  c10d::ReduceOp gloo_op() const { return gloo_op_; }
  // The packed bytes as the numbers for gloo to reduce.
  at::Tensor prepare(const at::Tensor& bytes) const;
  // The reduced numbers as bytes.
  at::Tensor finish(const at::Tensor& numbers) const;

 private:
  c10d::ReduceOp op_;
  c10d::ReduceOp gloo_op_;
  at::ScalarType dtype_;
  int group_size_;
};

}  // namespace rankwise
