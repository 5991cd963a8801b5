#pragma once

// The processes with which a block communicates: for `batch_across`, or for a model's wrapper.

#include "dist/shards.h"

namespace wholebatch::dist {

struct Team {
  Team(c10d::ProcessGroup& group, record::Trace& trace, Frontend& frontend)
      : meetings(group, &frontend), shards(meetings, trace) {}

  Meetings meetings;
  Shards shards;
  /// All have joined it. Until then, the others only hear of a failure.
  bool is_assembled = false;
  /// They have done something together, and so end their blocks together.
  bool has_met = false;
  bool has_shards = false;
};

}  // namespace wholebatch::dist
