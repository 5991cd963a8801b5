#pragma once

// Which values a read leaves for later ones. See Note [Spares].

#include "block/evaluation.h"
#include "record/trace.h"

namespace wholebatch {

// Both give values that `step` computes, in order, and none of `held`, which is sorted.

/// All from which `live` would have to be computed.
Values live_spares(const record::Trace& trace, const passes::Extract& step, const Values& live,
                   const Values& held);

/// Those that were computed before, and that the step's new work reads. For one that is too large
/// for `room`, it takes what that is made from.
Values reused_spares(const record::Trace& trace, const passes::Extract& step, const Values& held,
                     int64_t room);

}  // namespace wholebatch
