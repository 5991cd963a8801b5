#pragma once

// A region at the shapes of one micro-batch, ready to run. See Note [Regions].

#include <c10/util/FunctionRef.h>

#include "run/recipe.h"
#include "run/regions.h"

namespace wholebatch::run {

/// What the executor knows of the present micro-batch.
class Pieces {
 public:
  Pieces() = default;
  Pieces(const Pieces&) = delete;
  Pieces& operator=(const Pieces&) = delete;
  virtual ~Pieces() = default;

  virtual at::Tensor operand_of(plan::OpId op, size_t index) = 0;
  virtual TensorType piece_type(plan::SlotId id) = 0;
  virtual std::span<const c10::IValue> scalars_of(plan::OpId op) = 0;
  virtual void set_piece(plan::SlotId id, at::Tensor piece) = 0;
};

class CompiledRegion {
 public:
  /// Call when the region is about to run.
  CompiledRegion(const plan::Program& program, const plan::Script& script, Region region,
                 Pieces& pieces, Compiler& compiler);

  /// Makes the pieces that outlive the region. False if its steps have to run one by one.
  bool run(Pieces& pieces) const;

 private:
  /// The first operand that shows each input.
  std::vector<std::pair<plan::OpId, size_t>> inputs_;
  std::vector<plan::SlotId> outputs_;
  std::shared_ptr<Recipe> recipe_ = std::make_shared<Recipe>();
  Compiler::Function function_;
};

}  // namespace wholebatch::run
