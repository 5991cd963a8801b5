#pragma once

// `split` in a block with `batch_across`: from each process's rows to the global batch.

#include "dist/peers.h"
#include "record/recorder.h"
#include "wholebatch/block.h"

namespace wholebatch::dist {

class GlobalBatches {
 public:
  GlobalBatches(Peers& peers, record::Trace& trace, record::Storages& storages,
                record::Recorder& recorder)
      : peers_(peers), trace_(trace), storages_(storages), recorder_(recorder) {}

  /// Whether the tensor comes from a global batch, and so is the same on all processes.
  bool is_global(const at::Tensor& tensor);

  /// Replaces each tensor of this process's rows by one of all processes' rows, in rank order. Dims
  /// must not be negative.
  void join(const std::vector<Batched*>& members);

  /// Call after each operator. What `empty` returns differs between processes, and would make
  /// tensors that are then filled bit by bit look unequal, so it is cleared.
  void note_call(const c10::OperatorHandle& op, const Stack& returns);

  /// The data of the block's gradients that owe nothing to a global batch.
  std::vector<at::Tensor> private_gradients(const record::Journal& journal, record::Runner& runner);
  /// Adds its own rows of each global leaf's gradient to the leaf that this process had split.
  void return_gradients();
  /// Whether `return_gradients` would change the tensor's.
  bool awaits_gradient(const at::Tensor& tensor) const;

 private:
  struct Leaf {
    at::Tensor own;
    at::Tensor global;
    int64_t dim = 0;
    ir::Rows share;
  };

  at::Tensor make_global(const Batched& member, const TensorType& type, int64_t dim,
                         const Spread& held);
  at::Tensor move_rows(const Batched& member, const TensorType& type, int64_t dim,
                       const Spread& held, const std::function<ir::Rows(int)>& wanted_by);

  Peers& peers_;
  record::Trace& trace_;
  record::Storages& storages_;
  record::Recorder& recorder_;
  std::vector<Leaf> leaves_;
};

}  // namespace wholebatch::dist
