#pragma once

// Compares three censuses to find the holders that grow.

#include <string>
#include <vector>

#include "watch/census.h"

namespace wholebatch::watch {

struct Growth {
  enum class Kind : uint8_t {
    History,    ///< A tensor's autograd graph.
    Tensors,    ///< Ever more storages.
    Swelling,   ///< Tensors that are made anew and larger.
    Objects,    ///< The front end's own objects.
    Aliases,    ///< Ever more tensors over the same memory.
    Unreached,  ///< Storages that no object leads to.
    Garbage,    ///< What the front end's collector frees.
    Native,
  };

  Kind kind;
  /// The objects from a root to the holder, with null for `.grad`. Empty if there is no holder.
  std::vector<const void*> path;
  double bytes_per_step = 0;
  at::Device device = at::kCPU;
  std::string where;
  /// The holder gains members or history. False if it only fills slots that it already had, as a
  /// preallocated ring buffer does.
  bool is_open_ended = true;
  /// The cause is a `.grad` from `backward(create_graph=True)`.
  bool has_grad_with_graph = false;
  /// Autograd nodes gained.
  double nodes_per_step = 0;
  int64_t steps_left = 0;
  /// At this rate, memory may be gone before the next verdict.
  bool is_urgent = false;
};

/// A census and the step at which it was taken.
struct Dated {
  int64_t step = 0;
  Census census;
};

/// Whether something rose over two intervals, and did not slow down as warm-up does.
bool is_steady(double first_rate, double second_rate);

/// The holders that grew steadily, among those whose `Holder::is_far` equals `is_far`. `origins`
/// must be from the same step as `last`.
std::vector<Growth> compare(const Dated& first, const Dated& middle, const Dated& last, bool is_far,
                            const Origins& origins);

/// The path to the first `.grad` that `backward(create_graph=True)` made at that line, if any.
std::vector<const void*> path_to_grad(const Census& census, const Origins& origins,
                                      const std::string& where);

/// Of several storages, the origin that accounts for the most bytes.
Origin main_origin(const std::vector<const Origin*>& origins);

}  // namespace wholebatch::watch
