#pragma once

// Reads in mid-step: what the recorder asks of the evaluator before the block ends.

#include "block/evaluator.h"
#include "block/keeper.h"
#include "record/recorder.h"

namespace wholebatch {

class Reads final : public record::Runner {
 public:
  /// `peers` is null without `batch_across`.
  Reads(Account& account, Reporter& reporter, Evaluator& evaluator, const Keeper& keeper,
        dist::Peers* peers)
      : account_(account),
        reporter_(reporter),
        evaluator_(evaluator),
        keeper_(keeper),
        peers_(peers) {}

  std::vector<at::Tensor> read(std::span<const ir::ValueId> values,
                               const std::string& cause) override;
  void use_device(at::Device device) override { account_.use_device(device); }
  void ran_whole(const record::Site& site) override { reporter_.note_whole_op(site); }
  void drew_by_counter() override { reporter_.note_counter_draw(); }
  void with_heap(int64_t bytes, const std::function<void()>& kernel) override;
  void drew_at_once(std::span<const at::Tensor> results) override;

 private:
  Account& account_;
  Reporter& reporter_;
  Evaluator& evaluator_;
  const Keeper& keeper_;
  dist::Peers* peers_;
};

}  // namespace wholebatch
