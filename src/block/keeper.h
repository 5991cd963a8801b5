#pragma once

// What a block still owes: the pending values that its end has to compute.

#include <vector>

#include "block/account.h"
#include "block/survivors.h"

namespace wholebatch {

class Keeper {
 public:
  Keeper(const Options& options, const record::Trace& trace, record::Storages& storages,
         const record::Journal& journal, const Account& account)
      : options_(options),
        trace_(trace),
        storages_(storages),
        journal_(journal),
        account_(account) {}

  void keep(const at::Tensor& tensor) { kept_.push_back(tensor); }
  void release_kept() { kept_.clear(); }

  /// The groups of storages that the block's end may compute, from the most to the fewest.
  std::vector<Survivors::Group> choices() const;
  /// What the end would compute from the batch, less what autograd is merely saving for later.
  std::vector<ir::ValueId> due() const;

 private:
  Survivors survivors() const;

  const Options& options_;
  const record::Trace& trace_;
  record::Storages& storages_;
  const record::Journal& journal_;
  const Account& account_;
  std::vector<at::Tensor> kept_;
};

}  // namespace wholebatch
