#pragma once

// What the engine's own kernels share.

#include <ATen/core/dispatch/Dispatcher.h>

// Compiles a loop for several instruction sets and picks one when the library is loaded.
#if defined(__x86_64__) && defined(__linux__) && defined(__GLIBC__) && !defined(__clang__)
#define WHOLEBATCH_VECTORISED \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define WHOLEBATCH_VECTORISED
#endif

namespace wholebatch::ops {

/// Elements that are worth a thread of their own.
inline constexpr int64_t kGrain = 32768;

/// The dispatcher's handle for an operator that `kernel` implements.
template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name, Signature* /*kernel*/) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace wholebatch::ops
