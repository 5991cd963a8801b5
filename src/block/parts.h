#pragma once

#include <memory>

#include "block/enforcer.h"
#include "block/reads.h"
#include "dist/global_batch.h"

namespace wholebatch {

/// All that an open block consists of. Each part uses only those above it, or calls back.
struct BlockParts {
  BlockParts(Options chosen, Frontend& host);
  BlockParts(const BlockParts&) = delete;
  BlockParts& operator=(const BlockParts&) = delete;
  ~BlockParts() { account.host_memory().set_idle_relief({}); }

  /// Tells the parts that need it of a new `team`.
  void introduce_team() {
    evaluator.set_team(team.get());
    reads.set_team(team.get());
    account.set_owner(dist::rank_name(team->meetings.rank()));
  }

  Options options;
  Frontend& frontend;
  Account account{options.memory};
  record::Trace trace{frontend};
  /// Which leaves are still held depends on a process's own reads, and all must have one graph.
  record::Storages storages{trace, /*shares_leaves=*/options.batch_across == nullptr};
  record::Journal journal;
  /// Null while the block knows of no other process.
  std::unique_ptr<dist::Team> team =
      options.batch_across != nullptr
          ? std::make_unique<dist::Team>(*options.batch_across, trace, frontend)
          : nullptr;
  /// Null without `batch_across`, as `batches` is.
  std::unique_ptr<dist::Peers> peers =
      team ? std::make_unique<dist::Peers>(team->meetings, trace) : nullptr;
  Enforcer enforcer{account, trace, storages, frontend, /*may_overdraw=*/!peers, [this] {
                      return evaluator.drop_spares();
                    }};
  Keeper keeper{options, trace, storages, journal, account};
  Reporter reporter{options, trace, account, frontend};
  Evaluator evaluator{options, trace, storages, account, reporter, frontend};
  Reads reads{account, enforcer, reporter, evaluator, keeper, peers.get()};
  record::Recorder recorder{trace,
                            storages,
                            journal,
                            reads,
                            frontend,
                            options.random,
                            /*is_atomic=*/options.atomic || peers};
  std::unique_ptr<dist::GlobalBatches> batches;
};

inline BlockParts::BlockParts(Options chosen, Frontend& host)
    : options(std::move(chosen)), frontend(host) {
  if (peers) {
    batches = std::make_unique<dist::GlobalBatches>(*peers, trace, storages, recorder);
    evaluator.set_peers(peers.get());
    team->is_assembled = team->has_met = true;
    introduce_team();
  }
  account.host_memory().set_idle_relief([this] { return evaluator.drop_spares(); });
}

}  // namespace wholebatch
