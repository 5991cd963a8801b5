#pragma once

// Reads in mid-step: what the recorder asks of the evaluator before the block ends.

#include "block/enforcer.h"
#include "block/evaluator.h"
#include "block/keeper.h"
#include "record/recorder.h"

namespace wholebatch {

class Reads final : public record::Runner {
 public:
  /// `peers` is null without `batch_across`.
  Reads(Account& account, Enforcer& enforcer, Reporter& reporter, Evaluator& evaluator,
        const Keeper& keeper, dist::Peers* peers)
      : account_(account),
        enforcer_(enforcer),
        reporter_(reporter),
        evaluator_(evaluator),
        keeper_(keeper),
        peers_(peers) {}

  void set_team(dist::Team* team) { team_ = team; }

  std::vector<at::Tensor> read(std::span<const ir::ValueId> values,
                               const std::string& cause) override;
  void use_device(at::Device device) override { account_.use_device(device); }
  void ran_whole(const record::Site& site) override { reporter_.note_whole_op(site); }
  void made_at_once(const std::string& name, const at::Tensor& result) override {
    reporter_.note_made_at_once(name, result);
  }
  void drew_by_counter() override { reporter_.note_counter_draw(); }
  void with_heap(int64_t bytes, const std::function<void()>& kernel) override;
  void drew_at_once(std::span<const at::Tensor> results) override;
  void before_collective(const rules::Call& call) override;
  void release_unreachable() override { evaluator_.release_unreachable(); }
  bool try_at_once(const std::string& name, c10::function_ref<void()> call) override {
    return enforcer_.try_at_once(name, call);
  }
  bool is_overdrawn() const override { return account_.is_overdrawn(); }
  void count_deferred(int64_t bytes) override { account_.set_deferred_bytes(bytes); }

 private:
  Account& account_;
  Enforcer& enforcer_;
  Reporter& reporter_;
  Evaluator& evaluator_;
  const Keeper& keeper_;
  dist::Peers* peers_;
  dist::Team* team_ = nullptr;
};

}  // namespace wholebatch
