#include "vccl.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

namespace rankwise {
namespace {

using c10d::OpType;

template <class T>
T& only(std::vector<T>& items) {
  TORCH_CHECK_VALUE(items.size() == 1, "Expecting one tensor only but got ", items.size());
  return items[0];
}

// The first words of these errors are NCCL's and XCCL's, which tests match.
void check_gathered_size(const at::Tensor& output, const at::Tensor& input, int ranks) {
  check_contiguous({output, input});
  check_same_dtype({output}, {input});
  TORCH_CHECK_VALUE(output.numel() == input.numel() * ranks,
                    "output tensor size must be equal to world_size times input tensor size, but they have ",
                    output.numel(), " and ", input.numel(), " elements");
}

void check_scattered_size(const at::Tensor& output, const at::Tensor& input, int ranks) {
  TORCH_CHECK_TYPE(input.dtype() == output.dtype(),
                   "input tensor must be the same type as the output tensor. They are ", input.dtype(),
                   " and ", output.dtype());
  TORCH_CHECK_VALUE(input.numel() == output.numel() * ranks,
                    "input tensor must be the same size as output size times world size, but they have ",
                    input.numel(), " and ", output.numel(), " elements");
}

// A backend that does not look at the strides takes the memory from the first element on.
Tensors as_scatter_buffers(const Tensors& tensors) {
  Tensors buffers = tensors;
  if (!profile::flag("checks_scatter_layouts")) {
    for (at::Tensor& buffer : buffers) {
      if (!buffer.is_contiguous()) buffer = buffer.as_strided({buffer.numel()}, {1});
    }
  }
  check_contiguous(buffers);
  return buffers;
}

void multiply_by_factor(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  auto* factor = static_cast<c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(factor, "PreMulSum needs a factor");
  if (factor->tensor_factor.defined()) {
    tensor.mul_(factor->tensor_factor);
  } else {
    tensor.mul_(factor->double_factor);
  }
}

Operation with_record_stream(Operation operation, const Tensors& tensors) {
  if (profile::flag("records_streams")) operation.recorded = tensors;
  return operation;
}

void check_same_size(const Tensors& tensors, const at::Tensor& expected) {
  check_same_dtype(tensors, {expected});
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.sizes() == expected.sizes(), "invalid tensor size (expected ", expected.sizes(),
                      ", got ", tensor.sizes(), ")");
  }
}

}  // namespace

c10::intrusive_ptr<c10d::Backend> Vccl::split(const c10::intrusive_ptr<c10d::Store>& store,
                                              const std::vector<int>& ranks,
                                              const c10::intrusive_ptr<Options>& options) {
  // The group's CPU backend is split on the same store.
  c10::intrusive_ptr<c10d::Store> own_store = c10::make_intrusive<c10d::PrefixStore>("vccl", store);
  c10::intrusive_ptr<Backend> part = gloo_->split(own_store, ranks, options);
  if (!part) return part;
  auto vccl = c10::make_intrusive<Vccl>(std::move(part), std::move(own_store), communicators_.global_rank());
  vccl->communicators_.connect_early();
  return vccl;
}

// The call may start after the program has let go of the group.
WorkPtr Vccl::run(const Operation& operation, Start start) {
  auto self = c10::intrusive_ptr<Vccl>::reclaim_copy(this);
  return communicators_.run(operation, [self, start, extension = watchdog_.claim()](const Turn& turn) {
    Started started = start(turn);
    if (extension.count() == 0) return started;
    started.deliver = [self, extension, deliver = started.deliver] {
      self->watchdog_.take_back(extension);
      deliver();
    };
    return started;
  });
}

void Vccl::check_one_for_each_rank(const Tensors& tensors) const {
  TORCH_CHECK_VALUE(std::ssize(tensors) == size_, "Expected a list of ", size_,
                    " tensors, one for each rank, but got ", tensors.size());
}

void Vccl::check_rank(int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "invalid rank ", rank, " in a group of ", size_);
}

void Vccl::check_root(int64_t rank) const {
  TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "invalid root rank: ", rank, " in a group of ", size_);
}

WorkPtr Vccl::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  check_contiguous({only(tensors)});
  check_root(options.rootRank);
  Tensors written = options.rootRank == rank_ ? Tensors{} : tensors;
  return run({"broadcast", OpType::BROADCAST, tensors, written, options.asyncOp},
             [=, this](const Turn& turn) {
               Tensors bytes{pack(turn.reads)};
               return Started{gloo_->broadcast(bytes, options), [=] { unpack(bytes[0], turn.writes); }};
             });
}

Started Vccl::start_allreduce(const at::Tensor& numbers, const Reduction& reduction,
                              std::chrono::milliseconds timeout) {
  Tensors list{numbers};
  return {gloo_->allreduce(list, {.reduceOp = reduction.gloo_op(), .timeout = timeout})};
}

WorkPtr Vccl::reduce_all(const Tensors& tensors, const c10d::AllreduceOptions& options) {
  TORCH_CHECK_VALUE(!tensors.empty(), "Tensor list must be nonempty");
  check_same_dtype(tensors, {tensors[0]});
  Reduction reduction(options.reduceOp, tensors[0].scalar_type(), size_);
  return run({"all_reduce", OpType::ALLREDUCE, {}, tensors, options.asyncOp}, [=, this](const Turn& turn) {
    at::Tensor numbers = reduction.prepare(pack(turn.writes));
    Started started = start_allreduce(numbers, reduction, options.timeout);
    started.deliver = [=] { unpack(reduction.finish(numbers), turn.writes); };
    return started;
  });
}

WorkPtr Vccl::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  check_contiguous({only(tensors)});
  return reduce_all(tensors, options);
}

WorkPtr Vccl::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) {
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be non-overlapping and dense");
  }
  return reduce_all(tensors, options);
}

WorkPtr Vccl::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  check_contiguous({only(tensors)});
  check_root(options.rootRank);
  Reduction reduction(options.reduceOp, tensors[0].scalar_type(), size_);
  Tensors written = options.rootRank == rank_ ? tensors : Tensors{};
  return run({"reduce", OpType::REDUCE, tensors, written, options.asyncOp}, [=, this](const Turn& turn) {
    Tensors numbers{reduction.prepare(pack(turn.reads))};
    c10d::ReduceOptions gloo_options = options;
    gloo_options.reduceOp = reduction.gloo_op();
    return Started{gloo_->reduce(numbers, gloo_options),
                   [=] { unpack(reduction.finish(numbers[0]), turn.writes); }};
  });
}

Started Vccl::start_exchange(at::Tensor sent, std::vector<int64_t> sent_sizes, const Tensors& outputs,
                             std::vector<int64_t> output_sizes, Walk walk,
                             std::chrono::milliseconds timeout) {
  at::Tensor received = byte_buffer(total_bytes(outputs));
  return {gloo_->alltoall_base(received, sent, output_sizes, sent_sizes, {.timeout = timeout}),
          [=] { unpack(received, outputs, walk); }};
}

// The ranks' tensors may differ in size, as on NCCL.
WorkPtr Vccl::allgather(Lists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) {
  const Tensors& parts = only(outputs);
  check_contiguous({only(inputs)});
  check_one_for_each_rank(parts);
  check_same_dtype(parts, inputs);
  TORCH_CHECK_VALUE(parts[rank_].numel() == inputs[0].numel(), "all_gather's input has ", inputs[0].numel(),
                    " elements, but this rank's place in the output has ", parts[rank_].numel());
  return run({"all_gather", OpType::ALLGATHER, inputs, parts, options.asyncOp}, [=, this](const Turn& turn) {
    std::vector<int64_t> sizes = bytes_of_each(turn.writes), sent_sizes(size_, total_bytes(turn.reads));
    if (sizes != sent_sizes) {
      at::Tensor sent = pack(Tensors(size_, turn.reads[0]), Walk::kElementOrder);
      return start_exchange(sent, sent_sizes, turn.writes, sizes, Walk::kElementOrder, options.timeout);
    }
    Tensors sent{pack(turn.reads, Walk::kElementOrder)};
    at::Tensor received = byte_buffer(total_bytes(turn.writes));
    Lists rows{received.view({size_, sizes[0]}).unbind()};
    return Started{gloo_->allgather(rows, sent, options),
                   [=] { unpack(received, turn.writes, Walk::kElementOrder); }};
  });
}

WorkPtr Vccl::_allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) {
  Tensors outputs{output}, inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Vccl::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "Expected as many outputs as inputs");
  for (size_t index = 0; index < inputs.size(); ++index)
    check_gathered_size(outputs[index], inputs[index], size_);
  return run({"all_gather", OpType::_ALLGATHER_BASE, inputs, outputs, options.asyncOp},
             [=, this](const Turn& turn) {
               at::Tensor sent = pack(turn.reads), received = byte_buffer(total_bytes(turn.writes));
               Tensors sent_list{sent};
               Lists rows{received.view({size_, sent.numel()}).unbind()};
               auto deliver = [=, sizes = bytes_of_each(turn.reads), ranks = size_] {
                 Tensors columns = received.view({ranks, sent.numel()}).split_with_sizes(sizes, 1);
                 for (size_t index = 0; index < turn.writes.size(); ++index)
                   unpack(columns[index].contiguous(), {turn.writes[index]});
               };
               return Started{gloo_->allgather(rows, sent_list, options), deliver};
             });
}

WorkPtr Vccl::gather_to_root(const Tensors& outputs, const at::Tensor& input,
                             const c10d::GatherOptions& options) {
  return run({"gather", OpType::GATHER, {input}, outputs, options.asyncOp}, [=, this](const Turn& turn) {
    Tensors sent{pack(turn.reads)};
    at::Tensor received = byte_buffer(total_bytes(turn.writes));
    Lists rows;
    if (options.rootRank == rank_) rows.push_back(received.view({size_, sent[0].numel()}).unbind());
    return Started{gloo_->gather(rows, sent, options), [=] { unpack(received, turn.writes); }};
  });
}

WorkPtr Vccl::gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  check_contiguous({only(inputs)});
  check_root(options.rootRank);
  if (options.rootRank != rank_) return gather_to_root({}, inputs[0], options);
  check_one_for_each_rank(only(outputs));
  check_same_size(outputs[0], inputs[0]);
  for (const at::Tensor& output : outputs[0]) check_dense_for_p2p(output);
  return gather_to_root(outputs[0], inputs[0], options);
}

#if RANKWISE_HAS_GATHER_SINGLE
WorkPtr Vccl::gather_single(at::Tensor& output, at::Tensor& input, const c10d::GatherOptions& options) {
  check_contiguous({input});
  check_root(options.rootRank);
  if (options.rootRank != rank_) return gather_to_root({}, input, options);
  check_gathered_size(output, input, size_);
  return gather_to_root({output}, input, options);
}
#endif

WorkPtr Vccl::scatter(Tensors& outputs, Lists& inputs, const c10d::ScatterOptions& options) {
  Tensors buffers = as_scatter_buffers({only(outputs)});
  check_root(options.rootRank);
  Tensors parts = options.rootRank == rank_ ? only(inputs) : Tensors{};
  if (options.rootRank == rank_) check_one_for_each_rank(parts);
  check_same_size(parts, outputs[0]);
  for (const at::Tensor& part : parts) check_dense_for_p2p(part);
  Operation operation{"scatter", OpType::SCATTER, parts, buffers, options.asyncOp};
  return run(with_record_stream(operation, parts), [=, this](const Turn& turn) {
    Tensors received{byte_buffer(total_bytes(turn.writes))};
    Lists rows;
    if (options.rootRank == rank_)
      rows.push_back(pack(turn.reads).view({size_, received[0].numel()}).unbind());
    return Started{gloo_->scatter(received, rows, options), [=] { unpack(received[0], turn.writes); }};
  });
}

WorkPtr Vccl::reduce_scatter(Tensors& outputs, Lists& inputs, const c10d::ReduceScatterOptions& options) {
  const Tensors& parts = only(inputs);
  check_contiguous({only(outputs)});
  check_one_for_each_rank(parts);
  check_same_dtype(parts, outputs);
  TORCH_CHECK_VALUE(parts[rank_].numel() == outputs[0].numel(), "reduce_scatter's output has ",
                    outputs[0].numel(), " elements, but this rank's part of the input has ",
                    parts[rank_].numel());
  Reduction reduction(options.reduceOp, outputs[0].scalar_type(), size_);
  return run({"reduce_scatter", OpType::REDUCE_SCATTER, parts, outputs, options.asyncOp},
             [=, this](const Turn& turn) {
               at::Tensor numbers = reduction.prepare(pack(turn.reads, Walk::kElementOrder));
               Started started = start_allreduce(numbers, reduction, options.timeout);
               started.deliver = [=, sizes = bytes_of_each(turn.reads), rank = rank_] {
                 unpack(reduction.finish(numbers).split_with_sizes(sizes)[rank], turn.writes,
                        Walk::kElementOrder);
               };
               return started;
             });
}

WorkPtr Vccl::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output}, inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

WorkPtr Vccl::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& options) {
  TORCH_CHECK_VALUE(!inputs.empty() && outputs.size() == inputs.size(), "Expected as many outputs as inputs");
  for (size_t index = 0; index < inputs.size(); ++index)
    check_scattered_size(outputs[index], inputs[index], size_);
  check_same_dtype(inputs, {inputs[0]});
  Reduction reduction(options.reduceOp, inputs[0].scalar_type(), size_);
  Tensors reads = as_scatter_buffers(inputs), writes = as_scatter_buffers(outputs);
  if (options.reduceOp == c10d::ReduceOp::PREMUL_SUM && profile::flag("premultiplies_in_place")) {
    for (const at::Tensor& input : inputs) multiply_by_factor(input, options.reduceOp);
    reduction = Reduction(c10d::ReduceOp::SUM, inputs[0].scalar_type(), size_);
  }
  return run({"reduce_scatter", OpType::_REDUCE_SCATTER_BASE, reads, writes, options.asyncOp},
             [=, this](const Turn& turn) {
               at::Tensor numbers = reduction.prepare(pack(turn.reads));
               Started started = start_allreduce(numbers, reduction, options.timeout);
               started.deliver = [=, sizes = bytes_of_each(turn.reads), rank = rank_, ranks = size_] {
                 Tensors wholes = reduction.finish(numbers).split_with_sizes(sizes);
                 for (size_t index = 0; index < turn.writes.size(); ++index) {
                   unpack(wholes[index].view({ranks, sizes[index] / ranks})[rank], {turn.writes[index]});
                 }
               };
               return started;
             });
}

std::vector<int64_t> Vccl::split_bytes(const at::Tensor& tensor, const std::vector<int64_t>& splits) const {
  check_contiguous({tensor});
  c10d::checkSplitSizes(splits, tensor, size_);
  auto size = static_cast<int64_t>(tensor.nbytes());
  std::vector<int64_t> sizes(size_, size / size_);
  for (size_t rank = 0; rank < splits.size(); ++rank)
    sizes[rank] = size ? size / tensor.size(0) * splits[rank] : 0;
  return sizes;
}

WorkPtr Vccl::alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                            std::vector<int64_t>& input_splits, const c10d::AllToAllOptions& options) {
  check_same_dtype({output}, {input});
  std::vector<int64_t> sent_sizes = split_bytes(input, input_splits),
                       output_sizes = split_bytes(output, output_splits);
  Operation operation{"all_to_all", OpType::ALLTOALL_BASE, {input}, {output}, options.asyncOp};
  return run(with_record_stream(operation, {output}), [=, this](const Turn& turn) {
    return start_exchange(pack(turn.reads), sent_sizes, turn.writes, output_sizes, Walk::kMemoryOrder,
                          options.timeout);
  });
}

WorkPtr Vccl::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  for (const Tensors& tensors : {outputs, inputs}) {
    check_one_for_each_rank(tensors);
    check_contiguous(tensors);
  }
  return run({"all_to_all", OpType::ALLTOALL, inputs, outputs, options.asyncOp}, [=, this](const Turn& turn) {
    return start_exchange(pack(turn.reads), bytes_of_each(turn.reads), turn.writes,
                          bytes_of_each(turn.writes), Walk::kMemoryOrder, options.timeout);
  });
}

WorkPtr Vccl::send(Tensors& tensors, int peer, int) {
  check_dense_for_p2p(only(tensors));
  check_rank(peer);
  return run({"send", OpType::SEND, tensors, {}, true, peer}, [=, this](const Turn& turn) {
    Tensors bytes{pack(turn.reads)};
    if (peer != rank_) return Started{gloo_->send(bytes, peer, turn.tag)};
    sent_to_self_.push_back(bytes[0]);
    return Started{};
  });
}

WorkPtr Vccl::recv(Tensors& tensors, int peer, int) {
  check_dense_for_p2p(only(tensors));
  check_rank(peer);
  return run({"recv", OpType::RECV, {}, tensors, true, peer}, [=, this](const Turn& turn) {
    if (peer == rank_) {
      auto deliver = [=, this] {
        at::Tensor message = sent_to_self_.front();
        sent_to_self_.pop_front();
        unpack(message, turn.writes);
      };
      return Started{nullptr, deliver};
    }
    Tensors bytes{byte_buffer(total_bytes(turn.writes))};
    return Started{gloo_->recv(bytes, peer, turn.tag), [=] { unpack(bytes[0], turn.writes); }};
  });
}

WorkPtr Vccl::recvAnysource(Tensors&, int) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "recv from any source, which NCCL lacks too,", kUnsupported);
}

// The device is chosen as NCCL chooses it.
WorkPtr Vccl::barrier(const c10d::BarrierOptions& options) {
  std::optional<c10::DeviceIndex> device = communicators_.used_device();
  if (options.device && options.device->has_index()) device = options.device->index();
  if (!options.device_ids.empty()) device = static_cast<c10::DeviceIndex>(options.device_ids[0]);
  Operation operation{"barrier", OpType::BARRIER, {}, {}, options.asyncOp};
  operation.device = resolve(device.value_or(communicators_.global_rank() % device_count()));
  operation.is_device_guessed = !device;
  WorkPtr work = run(operation, [=, this](const Turn&) { return Started{gloo_->barrier(options)}; });
  if (!options.asyncOp) synchronize(current_stream(*operation.device));
  return work;
}

}  // namespace rankwise
