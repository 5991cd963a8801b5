#pragma once

// What `atomic=False` adds to a block's end. See Note [Deliveries].

#include "block/evaluation.h"
#include "block/survivors.h"

namespace wholebatch {

/// For the values of a group of storages, the memory from before the block that they are to
/// replace.
Targets targets_of(const Survivors::Group& group, const record::Trace& trace);

/// Has the evaluation deliver these of its roots.
void deliver_to(Targets targets, Evaluation& evaluation, record::Trace& trace);

/// The same failure, saying that the step was partly applied if its type can say more.
[[noreturn]] void rethrow_as_partly_applied();

}  // namespace wholebatch
