#pragma once

#include <string_view>

namespace wholebatch::ops {

/// For tests and benchmarks: has the whole process multiply in one way, whatever suits the
/// processor. False if it cannot. An empty name ends that.
///
///   "avx2", "avx512"   all the engine's loops, with those instructions
///   "dense"            its dense loops, and none of the sparse or thin ones
///   "onednn", "blas"   none of its loops
bool try_products(std::string_view name);

}  // namespace wholebatch::ops
