#pragma once

#include <functional>
#include <span>
#include <vector>

#include "aten/kernel.h"
#include "plan/plan.h"
#include "run/exchange.h"
#include "run/memory.h"
#include "run/spill.h"

namespace wholebatch::run {

class Compiler;

/// The data of a whole value: in memory, on disk, or both.
struct Data {
  at::Tensor tensor;
  std::shared_ptr<Blob> blob;
  /// It stands for a global batch, of which `tensor` has this process's rows.
  bool is_own_rows = false;
};

/// What a plan leaves open, by the nodes of the graph that was planned. Its leaves come first.
struct Bindings {
  std::vector<Data> leaves;
  std::vector<std::span<const c10::IValue>> scalars;
};

struct Resources {
  Memory& memory;
  /// May be null if the plan spills nothing.
  Spill* spill;
  /// Called often. It throws to stop the run.
  std::function<void()> poll;
  /// Null unless the batch is spread over processes.
  Exchange* exchange = nullptr;
  /// Takes a root by its index. See Note [Deliveries].
  std::function<void(int32_t root, const at::Tensor& data)> deliver;
  /// May be null if no op is remote.
  Remote* remote = nullptr;
  /// Null if nothing is to be compiled. See Note [Regions].
  Compiler* compiler = nullptr;
  /// The memory that the budget has beyond the plan's peak.
  int64_t slack = 0;
  /// Each kernel must give the bits that it gives in another plan with these micro-batches.
  bool repeats_bits = false;
};

/// Computes a plan's roots. It changes no leaf, so a run that fails can be repeated, unless it has
/// delivered one.
std::vector<at::Tensor> execute(const plan::Plan& plan, const Bindings& bindings,
                                const Resources& resources);

}  // namespace wholebatch::run
