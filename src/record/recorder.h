#pragma once

#include <exception>
#include <span>

#include "record/deferrals.h"
#include "record/journal.h"
#include "record/kernels.h"
#include "record/storages.h"
#include "wholebatch/options.h"

namespace wholebatch::record {

/// What the recorder asks of whoever runs the graph.
class Runner {
 public:
  Runner() = default;
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  virtual ~Runner() = default;

  /// Computes values in mid-step, for the operator or method `cause`.
  virtual std::vector<at::Tensor> read(std::span<const ValueId> values,
                                       const std::string& cause) = 0;
  /// Called before a device is used. Throws if it cannot be.
  virtual void use_device(at::Device device) = 0;
  /// Runs a kernel that takes `bytes` from malloc. Throws if the budget has no room for those.
  virtual void with_heap(int64_t bytes, const std::function<void()>& kernel) = 0;
  /// An operator took a split tensor whole, at once.
  virtual void ran_whole(const Site& site) = 0;
  /// An operator that ran at once has made this.
  virtual void made_at_once(const std::string& name, const at::Tensor& result) = 0;
  virtual void drew_by_counter() = 0;
  /// These were drawn at once by an operator whose operands owe something to the batch.
  virtual void drew_at_once(std::span<const at::Tensor> results) = 0;
  /// Called last before a collective of the user's runs.
  virtual void before_collective(const rules::Call& call) = 0;
  /// Lets go of the held values that no storage leads to.
  virtual void release_unreachable() = 0;

  // See Note [Overdraft].

  /// Makes a call that could also wait. False if the budget has no room for it, so that it must.
  virtual bool try_at_once(const std::string& name, c10::function_ref<void()> call) = 0;
  virtual bool is_overdrawn() const = 0;
  /// The most that such calls would have held at once so far.
  virtual void count_deferred(int64_t bytes) = 0;
};

/// Decides, for each operator call, whether it runs at once or becomes a node.
class Recorder final : private rules::Tracer {
 public:
  Recorder(Trace& trace, Storages& storages, Journal& journal, Runner& runner, Frontend& frontend,
           Random random, bool is_atomic)
      : trace_(trace),
        storages_(storages),
        journal_(journal),
        runner_(runner),
        frontend_(frontend),
        random_(random),
        is_atomic_(is_atomic) {}

  void dispatch(const c10::OperatorHandle& op, Stack& stack);

  void split(const at::Tensor& tensor, int64_t dim);
  /// Gives a tensor its data, and has it read afresh, as a new batch must be.
  Tracked& prepare_split(const at::Tensor& tensor);
  /// Computes what is pending in a storage, and puts it there.
  void settle(Tracked& tracked, const std::string& cause);
  /// The same for many tensors, in one evaluation, and with no second copy of their data.
  void settle_all(std::span<const at::Tensor> tensors, const std::string& cause);
  /// Makes the writes that wait to reach the tensor's memory through another storage.
  void settle_twins(const at::Tensor& tensor, const std::string& cause);
  /// Settles a tensor for code that goes by its storage. A write that the recorder does not see
  /// then causes an error, if the graph reads those bytes.
  void hand_out(const at::Tensor& tensor, const std::string& cause);
  /// The same, and all later writes to it are made at once.
  void expose(const at::Tensor& tensor, const std::string& cause);
  /// Call before a tensor is written, or its storage resized, with no operator.
  void prepare_write(const at::Tensor& tensor, const std::string& cause);
  void prepare_resize(const at::Tensor& tensor);
  /// Call before the engine itself writes to a tensor that has its data.
  void protect_target(const at::Tensor& target, bool may_resize);
  /// While this is on, no call is recorded. Returns what it was.
  bool set_runs_at_once(bool is_on) { return std::exchange(runs_at_once_, is_on); }
  void remember_data(const at::Tensor& tensor);

 private:
  /// One call, on its way through `dispatch`.
  struct Pending {
    const c10::OperatorHandle& op;
    const OperatorInfo& info;
    Stack& stack;
    std::vector<Position> positions;
    bool is_traced = false;

    rules::Call call() const { return {op, stack}; }
    at::Tensor operand(Position position) const { return tensor_at(stack, position); }
  };

  /// What a call's operands owe to the batch: the first that has one, with its sizes.
  struct Lineage {
    bool descends = false;
    ir::Layout batch;
    ir::Shape sizes;

    ir::Layout batch_in(const at::Tensor& result, bool is_dynamic) const;
  };

  bool draws_by_counter(const at::Tensor& tensor) override;
  int64_t batch_rows(const at::Tensor& tensor) override;
  void give_data(const at::Tensor& tensor, const rules::Call& call) override;

  void view(Pending& pending);
  void note_lossy_views(const Pending& pending, const at::Tensor& base);
  void change_metadata(Pending& pending);
  bool write_out(Pending& pending);
  void compute(Pending& pending);
  bool lower(Pending& pending);
  bool compute_by_item(Pending& pending);
  bool should_wait(const Pending& pending, const Kernel& kernel) const;
  bool can_record(const Pending& pending) const;
  KernelPtr kernel_for(const Pending& pending, std::exception_ptr& failure);
  bool runs_in_budget(Pending& pending, const Kernel& kernel);
  void record_overdrawn(Pending& pending, const Kernel& kernel);
  void record(Pending& pending, const Kernel& kernel);
  Lineage lineage_of(const Pending& pending);
  Stack real_arguments(const Pending& pending);
  void run_at_once(Pending& pending);
  void install(Tracked& tracked, std::vector<at::Tensor> data);
  void note_history(const Pending& pending, bool is_split, std::span<const at::Tensor> results);

  Trace& trace_;
  Storages& storages_;
  Journal& journal_;
  Runner& runner_;
  Frontend& frontend_;
  Random random_;
  bool is_atomic_;
  Deferrals deferrals_;
  bool runs_at_once_ = false;
  Expander expander_{frontend_};
  /// The operator whose lowering is running. Its own calls of that operator are not lowered again.
  const OperatorInfo* lowering_ = nullptr;
};

}  // namespace wholebatch::record
