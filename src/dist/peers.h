#pragma once

// The other processes of a block with `batch_across`, and the agreements that it reaches with them.
// See Note [Meetings], Note [Spread] and Note [Shared and private values].

#include "dist/courier.h"
#include "dist/fingerprint.h"
#include "dist/meetings.h"
#include "passes/extract.h"
#include "run/executor.h"

namespace wholebatch::dist {

class Peers {
 public:
  using Values = std::vector<ir::ValueId>;

  Peers(Meetings& meetings, record::Trace& trace);

  Meetings& meetings() { return meetings_; }
  Spread& spread() { return spread_; }
  /// For each input that stands for a global batch, the private one that holds this process's rows.
  std::unordered_map<ir::ValueId, ir::ValueId>& own_rows() { return own_rows_; }

  record::Trace& trace() { return trace_; }
  /// What the processes together were found to refer to, at their last evaluation.
  Values& wanted() { return wanted_; }
  /// Whether computing these takes all processes.
  bool shares_any(const Values& roots, std::span<const ir::NodeId> effects) const;

  /// Checks that all have recorded the same step and name the `same` values, and takes rank 0's
  /// random keys. Returns for each list the shared values that any process has in it, in order, and
  /// each as often as any has it.
  std::vector<Values> unite(Topic topic, const Values& same, const std::vector<Values>& lists);

  bool all_agree(bool yes);
  /// Checks that all are about to run the same rounds on the same unsplit operands.
  void compare(const passes::Extract& step, const plan::Plan& plan, const run::Bindings& bindings);

  /// Calls `execute` until it has ended well on all processes at once. If it throws, the caller
  /// either calls this again with another plan, or announces its failure.
  using Execute = std::function<std::vector<at::Tensor>(run::Exchange*)>;
  std::vector<at::Tensor> run(const plan::Plan& plan, at::Device device, const Execute& execute);

  /// Replaces the results of a draw that ran at once by rank 0's.
  void share_draw(std::span<const at::Tensor> results);

  /// Notes gradients that were computed without the other processes, which have to be equal too.
  void note_private_gradients(const std::vector<at::Tensor>& gradients);
  /// The last meeting of a block that has gone well. If it returns, it does so on all processes.
  void conclude();

 private:
  /// Hashes that must be equal on all processes, and how to explain it if they are not.
  struct Claims {
    const std::vector<uint64_t>& hashes;
    std::function<std::string(size_t)> describe;
    std::function<std::string(const std::string& rank, const std::string& reference,
                              const Meetings::Difference& difference)>
        complain;
  };

  /// Meets with the claims' sum before the message, and throws if the sums differ.
  std::vector<Reader> meet(Topic topic, const Claims& claims, const Writer& message = {});

  record::Trace& trace_;
  Meetings& meetings_;
  Fingerprint fingerprint_;
  Spread spread_;
  std::unordered_map<ir::ValueId, ir::ValueId> own_rows_;
  Values wanted_;
  std::vector<uint64_t> gradient_sums_;
  std::vector<TensorType> gradient_types_;
  /// This process has withdrawn from a run, and the others are waiting to hear what comes next.
  bool has_withdrawn_ = false;
};

}  // namespace wholebatch::dist
