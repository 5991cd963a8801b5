#pragma once

// A block records one full-batch step and runs it inside a budget.
//
//   Block block(options, frontend);
//   x = block.split({{x, 0}})[0];
//   ...                   // The front end hands every operator call to block.dispatch.
//   block.commit();       // Or block.abort(), which leaves everything as it was.
//   std::cout << block.report().to_table();

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "wholebatch/errors.h"
#include "wholebatch/frontend.h"
#include "wholebatch/options.h"
#include "wholebatch/report.h"

namespace wholebatch {

/// A tensor to be split along `dim`. Errors call it `name`.
struct Batched {
  at::Tensor tensor;
  int64_t dim = 0;
  std::string name = "a tensor";
};

/// This process's part of a weight that is divided along `dim` among `count` processes in a row.
struct Shard {
  at::Tensor local;
  /// Of the whole weight.
  std::vector<int64_t> sizes;
  int64_t dim = 0;
  int64_t count = 1;
  /// The same on all processes.
  std::string name;
};

struct BlockParts;

namespace run {
class Compiler;
}

/// Not thread-safe: the front end serialises the calls of autograd's threads.
class Block {
 public:
  /// Starts counting this thread's memory. `frontend` must outlive the block.
  Block(const Options& options, Frontend& frontend);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  /// Has the regions of sweeps compiled from now on. It must outlive the block.
  void set_compiler(run::Compiler* compiler);

  /// Records or runs one call from below autograd, and leaves its returns on the stack.
  void dispatch(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  /// Marks the batch axis of each tensor, and with it of its aliases, and returns the tensors. With
  /// `batch_across` they are this process's rows, and it returns the rows of all processes.
  std::vector<at::Tensor> split(std::vector<Batched> members);
  /// Guarantees that the tensor has its data after the block.
  void keep(const at::Tensor& tensor);

  /// Whether the tensor's data has yet to be computed.
  bool is_pending(const at::Tensor& tensor) const;
  /// The dimension that holds the tensor's batch, or -1.
  int64_t batch_dim(const at::Tensor& tensor);
  /// Whether the tensor holds this process's rows of a global batch that has a gradient, and will
  /// get its share of that only at `commit`.
  bool awaits_gradient(const at::Tensor& tensor);
  /// A real tensor with the same values, for reading only. `cause` names the reader in the report.
  at::Tensor read(const at::Tensor& tensor, const std::string& cause);
  /// Gives the tensor itself its data, for code that goes by its storage.
  void settle(const at::Tensor& tensor, const std::string& cause);
  /// The same for code that keeps its pointer, as NumPy does. Later writes are then made at once.
  void expose(const at::Tensor& tensor, const std::string& cause);
  /// Call before a tensor is written through its pointer, or a storage is resized. What was
  /// recorded so far keeps the old values, and `abort` restores them.
  void prepare_write(const at::Tensor& tensor, const std::string& cause);
  void prepare_resize(const c10::Storage& storage);
  /// While this is on, operators run at once, so that their results have data. Returns what it was.
  bool set_runs_at_once(bool is_on);
  /// Gives data to the pending tensors that owe nothing to the batch, as a forked process needs.
  /// Those that do not fit stay pending.
  void settle_constants();

  /// Call before `.grad` or `.data` is assigned, so that `abort` can undo it.
  void remember_grad(const at::Tensor& tensor);
  void remember_data(const at::Tensor& tensor);

  // For the wrappers of a parallel model. All processes of the group must make these calls alike.

  /// From now on the group's other processes hear of a failure. With `is_assembled`, they all make
  /// this call. Only the first group counts.
  void join(c10d::ProcessGroup& group, bool is_assembled);
  /// Gives the tensors the values that they have on rank 0.
  void broadcast(const std::vector<at::Tensor>& tensors);
  /// Computes the gradients, and replaces each by its mean over the processes.
  void average_gradients(const std::vector<at::Tensor>& parameters);
  /// The whole weight. It is gathered when a plan needs it, and may be dropped and gathered again.
  at::Tensor unshard(const Shard& shard, at::ScalarType dtype, at::Device device);
  /// Takes the gradients off these whole weights, of which some may be undefined. Returns this
  /// process's shard of the sum of each over the processes, or nothing if none has a gradient.
  std::vector<at::Tensor> reshard_gradients(const std::vector<Shard>& shards,
                                            const std::vector<at::Tensor>& wholes);

  /// The first BudgetError that any call has thrown. The step has then skipped some of its work, so
  /// `commit` and `rehearse` throw it again.
  std::optional<BudgetError> refusal() const;

  /// Computes what is still referenced and applies the pending writes. If it throws, call `abort`.
  void commit();
  /// Fills in the report as `commit` would, without the work. Call `abort` next.
  void rehearse();
  /// With `batch_across`, the other processes throw an error that quotes `cause`.
  void abort(const std::exception_ptr& cause = nullptr) noexcept;

  bool is_open() const { return parts_ != nullptr; }
  const Report& report() const;
  /// After a `commit` that has failed with `atomic` off: whether it has changed something.
  bool is_partly_applied() const;

 private:
  BlockParts& open() const;

  std::unique_ptr<BlockParts> parts_;
  Report report_;
};

/// False for a tensor that is pending in any block, or that a block dropped.
bool has_data(const at::Tensor& tensor);

/// Returns the memory that is held for reuse by later blocks to the operating system.
WHOLEBATCH_API void empty_cache();

}  // namespace wholebatch
