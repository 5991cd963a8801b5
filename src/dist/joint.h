#pragma once

// Evaluations in a block with `batch_across`. Shared values are computed together, from the union
// of what the processes want, and then private ones alone. See Note [Shared and private values].

#include "dist/peers.h"

namespace wholebatch::dist {

/// The evaluations of one process, of which joint ones are made up.
class Evaluations {
 public:
  using Values = std::vector<ir::ValueId>;

  struct Outcome {
    size_t choice = 0;
    std::vector<at::Tensor> data;
  };

  Evaluations() = default;
  Evaluations(const Evaluations&) = delete;
  Evaluations& operator=(const Evaluations&) = delete;
  virtual ~Evaluations() = default;

  /// Computes the values, and those that are `due` if they come cheaply. Holds what is worth it.
  virtual std::vector<at::Tensor> read_and_hold(const Values& values, const std::string& cause,
                                                const std::function<Values()>& due) = 0;
  virtual std::vector<at::Tensor> read_once(const Values& values, const std::string& cause) = 0;
  /// Computes the first of these sets of values that fits. With `rehearse`, only plans it.
  virtual Outcome finish_first(std::vector<Values> choices, std::span<const ir::NodeId> effects,
                               bool rehearse) = 0;
};

/// `live` are the values that this process still refers to.
std::vector<at::Tensor> read_jointly(Peers& peers, Evaluations& evaluations,
                                     const Peers::Values& values, const std::string& cause,
                                     const Peers::Values& live,
                                     const std::function<Peers::Values()>& due);

Evaluations::Outcome finish_jointly(Peers& peers, Evaluations& evaluations,
                                    const std::vector<Peers::Values>& choices, bool rehearse);

}  // namespace wholebatch::dist
