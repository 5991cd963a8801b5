#pragma once

// A region's calls at the shapes of one micro-batch, as data, and whoever compiles them.

#include <functional>
#include <optional>
#include <string>

#include "aten/kernel.h"

namespace wholebatch::run {

/// Values are numbered: first the inputs, and then one for each instruction.
struct Recipe {
  struct Instruction {
    /// Null for a view.
    const Kernel* kernel = nullptr;
    std::vector<int32_t> operands;
    /// Of the call, less its operands.
    Stack arguments;
    /// Dense, unless it is a view. A view's base is dense.
    TensorType type;
  };

  /// Each says more than the one before. Recipes with equal `scalars` compute the same.
  struct Keys {
    std::string structure;
    std::string shapes;
    std::string scalars;
  };

  std::vector<TensorType> inputs;
  std::vector<Instruction> instructions;
  std::vector<int32_t> outputs;
  /// Keeps the kernels alive.
  std::vector<std::shared_ptr<const ir::Signature>> signatures;

  Keys keys() const;
  /// Computes the outputs by functional operators that a tracer can follow. Each comes back flat,
  /// in the order of its memory.
  std::vector<at::Tensor> replay(std::vector<at::Tensor> values) const;
};

/// Whether a recipe can hold a call of this kernel.
bool can_replay(const Kernel& kernel);

class Compiler {
 public:
  /// Does what `replay` does, for inputs of the recipe's types.
  using Function = std::function<std::vector<at::Tensor>(const std::vector<at::Tensor>& inputs)>;

  Compiler() = default;
  Compiler(const Compiler&) = delete;
  Compiler& operator=(const Compiler&) = delete;
  virtual ~Compiler() = default;

  /// Empty if it cannot.
  virtual Function compile(std::shared_ptr<const Recipe> recipe) = 0;

  /// The same, but once for each process. A recipe whose shapes or scalars keep changing gets none.
  Function find_or_compile(std::shared_ptr<const Recipe> recipe);
};

}  // namespace wholebatch::run
