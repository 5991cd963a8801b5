#pragma once

// Runs an unchanged full-batch LibTorch step inside a memory budget, with the full-batch result.
//
//   {
//     wholebatch::Scope scope("2GiB");
//     wholebatch::split({x, y});
//     torch::cross_entropy_loss(model->forward(x), y).backward();
//     std::cout << scope.finish().to_table();
//   }
//   optimizer.step();
//
// With no open scope on the thread, the functions here change nothing.

#include <ATen/core/Tensor.h>

#include <memory>
#include <source_location>
#include <string_view>
#include <vector>

#include "wholebatch/errors.h"
#include "wholebatch/options.h"
#include "wholebatch/report.h"

namespace torch::optim {
class Optimizer;
}

namespace wholebatch {

/// Records this thread's operators from its construction on, and runs them when it finishes. If an
/// exception ends it, every tensor from before has the values and the gradient that it had then.
/// Scopes cannot be nested, and each belongs to the thread that made it.
class WHOLEBATCH_API Scope {
 public:
  /// The report names `where` as the user's line.
  explicit Scope(const Options& options = {},
                 std::source_location where = std::source_location::current());
  /// These replace `options.memory`, by bytes or by text such as "2GiB" or "80%".
  explicit Scope(int64_t bytes, Options options = {},
                 std::source_location where = std::source_location::current());
  explicit Scope(std::string_view memory, Options options = {},
                 std::source_location where = std::source_location::current());
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  /// Undoes the step if an exception is passing. Otherwise it finishes it, and so may throw.
  ~Scope() noexcept(false);

  /// Does the work and closes the scope. If that throws, as with BudgetError, the step is undone.
  /// A BudgetError that was caught inside the scope is thrown again.
  Report finish();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Marks the batch axis of a tensor and of its aliases, and returns it. The tensors of one call
/// must have the same number of rows. Those with no dimensions are passed over. With
/// `batch_across`, takes this process's rows and returns those of all processes.
WHOLEBATCH_API at::Tensor split(at::Tensor tensor, int64_t dim = 0);
WHOLEBATCH_API std::vector<at::Tensor> split(std::vector<at::Tensor> tensors, int64_t dim = 0);

/// Guarantees that a tensor has its data after the scope, and returns it.
WHOLEBATCH_API at::Tensor keep(at::Tensor tensor);
WHOLEBATCH_API std::vector<at::Tensor> keep(std::vector<at::Tensor> tensors);

/// The tensor's present values, computed now, to print or to read through a pointer.
WHOLEBATCH_API at::Tensor read(const at::Tensor& tensor);
/// Gives the tensor itself its data, so that it can be written through a pointer, and returns it.
WHOLEBATCH_API at::Tensor expose(at::Tensor tensor);

/// Has a failure also undo what sends no operator: `set_data`, `zero_grad` and other assignments to
/// `mutable_grad`. Call it before those.
WHOLEBATCH_API void protect(at::TensorList tensors);
/// The same for an optimizer's parameters, and for its state. It must outlive the scope.
WHOLEBATCH_API void protect(torch::optim::Optimizer& optimizer);

/// Returns the memory that is held for reuse by later scopes to the operating system.
WHOLEBATCH_API void empty_cache();

}  // namespace wholebatch
