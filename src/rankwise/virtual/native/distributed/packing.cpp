#include "packing.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include "../core/profile.h"
#include "../operators/aliases.h"

namespace rankwise {
namespace {

using Op = c10d::ReduceOp;

// The part of `bytes` from `offset` on, shaped like `tensor`.
at::Tensor shaped_like(const at::Tensor& tensor, const at::Tensor& bytes, int64_t offset) {
  return at::from_blob(bytes.data_ptr<uint8_t>() + offset, tensor.sizes(), tensor.scalar_type());
}

// As a Profile spells it.
const char* reduction_name(const Op& op) {
  static const std::map<Op::RedOpType, const char*> names = {
      {Op::SUM, "sum"}, {Op::AVG, "avg"},   {Op::PRODUCT, "product"},
      {Op::MIN, "min"}, {Op::MAX, "max"},   {Op::BAND, "band"},
      {Op::BOR, "bor"}, {Op::BXOR, "bxor"}, {Op::PREMUL_SUM, "premul_sum"}};
  return names.at(op.op_);
}

}  // namespace

void check_contiguous(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "Tensors must be ", own_device_type, " and dense");
    TORCH_CHECK_VALUE(tensor.is_contiguous(tensor.suggest_memory_format()), "Tensors must be contiguous");
  }
}

void check_dense_for_p2p(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(),
                    "Tensors for P2P must be non-overlapping and dense");
}

void check_same_dtype(const Tensors& first, const Tensors& second) {
  for (const at::Tensor& one : first) {
    for (const at::Tensor& other : second) {
      TORCH_CHECK_TYPE(one.dtype() == other.dtype(),
                       "output tensor must have the same type as input tensor, but got ", one.dtype(),
                       " and ", other.dtype());
    }
  }
}

std::vector<int64_t> bytes_of_each(const Tensors& tensors) {
  std::vector<int64_t> sizes;
  for (const at::Tensor& tensor : tensors) sizes.push_back(tensor.nbytes());
  return sizes;
}

int64_t total_bytes(const Tensors& tensors) { return c10::sum_integers(bytes_of_each(tensors)); }

// Zeroed, so that a message shorter than its buffer gives the same result in every run.
at::Tensor byte_buffer(int64_t size) { return at::zeros({size}, at::kByte); }

at::Tensor pack(const Tensors& tensors, Walk walk) {
  at::Tensor bytes = at::empty({total_bytes(tensors)}, at::kByte);
  int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    if (walk == Walk::kMemoryOrder) {
      std::memcpy(bytes.data_ptr<uint8_t>() + offset, tensor.const_data_ptr(), tensor.nbytes());
    } else {
      shaped_like(tensor, bytes, offset).copy_(tensor);
    }
    offset += tensor.nbytes();
  }
  return bytes;
}

void unpack(const at::Tensor& bytes, const Tensors& tensors, Walk walk) {
  TORCH_CHECK(total_bytes(tensors) <= bytes.numel(), "a message is shorter than the tensor that receives it");
  int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    if (walk == Walk::kMemoryOrder && tensor.is_non_overlapping_and_dense()) {
      std::memcpy(tensor.mutable_data_ptr(), bytes.data_ptr<uint8_t>() + offset, tensor.nbytes());
    } else {
      tensor.copy_(shaped_like(tensor, bytes, offset));
    }
    offset += tensor.nbytes();
  }
}

Reduction::Reduction(const Op& op, at::ScalarType dtype, int group_size)
    : op_(op),
      gloo_op_(op.op_ == Op::AVG || op.op_ == Op::PREMUL_SUM ? Op(Op::SUM) : op),
      dtype_(c10::toRealValueType(dtype)),
      group_size_(group_size) {
  const std::string& backend = profile::text("backend");
  bool is_bitwise = op.op_ == Op::BAND || op.op_ == Op::BOR || op.op_ == Op::BXOR;
  TORCH_CHECK_VALUE(profile::lists("reductions", reduction_name(op)), "Cannot use ReduceOp.",
                    profile::in_capitals(reduction_name(op)), " with ", profile::in_capitals(backend),
                    is_bitwise ? ", which has no such bitwise reduction" : "");
  TORCH_CHECK_TYPE(profile::lists("reduced_dtypes", dtype), "Input tensor data type is not supported for ",
                   backend, " in a reduction: ", dtype);
  TORCH_CHECK_TYPE(dtype != at::kBool || op.op_ != Op::AVG, "Cannot use ReduceOp.AVG with boolean inputs");
  TORCH_CHECK_TYPE(op.op_ != Op::PREMUL_SUM || c10::isFloatingType(dtype_),
                   "PreMulSum needs a floating-point type");
  if (dtype == at::kBool) {
    dtype_ = at::kByte;
    if (op.op_ == Op::SUM) gloo_op_ = Op(Op::MAX);
  }
}

at::Tensor Reduction::prepare(const at::Tensor& bytes) const {
  at::Tensor numbers = bytes.numel() ? bytes.view(dtype_) : at::empty({0}, dtype_);
  // gloo has no float8, and on NCCL the average of large half-precision numbers does not overflow.
  if (c10::isFloat8Type(dtype_) || (op_.op_ == Op::AVG && c10::isReducedFloatingType(dtype_))) {
    numbers = numbers.to(at::kFloat);
  }
  if (op_.op_ != Op::PREMUL_SUM) return numbers;
  auto* factor = static_cast<c10d::NCCLPreMulSumSupplement*>(op_.supplement_.get());
  TORCH_CHECK_VALUE(factor, "PreMulSum needs a factor");
  const at::Tensor& tensor = factor->tensor_factor;
  if (!tensor.defined()) return numbers.mul_(factor->double_factor);
  return numbers.mul_((is_on_device(tensor) ? host_alias(tensor) : tensor).item());
}

at::Tensor Reduction::finish(const at::Tensor& numbers) const {
  if (numbers.numel() == 0) return byte_buffer(0);
  if (op_.op_ == Op::AVG)
    numbers.is_floating_point() ? numbers.div_(group_size_) : numbers.div_(group_size_, "trunc");
  return numbers.to(dtype_).view(at::kByte);
}

}  // namespace rankwise
