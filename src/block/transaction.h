#pragma once

// The three ways in which a block ends.

#include <exception>

#include "block/parts.h"

namespace wholebatch::transaction {

/// Computes what is still referenced, and then applies all pending writes. If it throws, it has
/// applied none.
Report commit(BlockParts& parts);
/// Plans what `commit` would compute.
Report rehearse(BlockParts& parts);
/// Restores all that existed before the block. Other processes are told the cause.
void roll_back(BlockParts& parts, const std::exception_ptr& cause) noexcept;

}  // namespace wholebatch::transaction
