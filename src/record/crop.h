#pragma once

// Shifted slices, such as `logits[:, :-1]` or a U-Net's centre crop. The rows of such a view are
// not those of its base, so it has no factor there. A kernel that copies it has one that slides,
// and is the view's expansion. See Note [Expansions] and Note [Halos].

#include <memory>

#include "aten/tensor_type.h"
#include "ir/graph.h"

namespace wholebatch::record {

// Both take the types of `view_kernel`, and give nothing unless the view is a shifted slice.

/// Of reading the view.
std::shared_ptr<const ir::Graph> crop_expansion(const TensorType& base, const TensorType& view);
/// Of writing through it.
std::shared_ptr<const ir::Graph> paste_expansion(const TensorType& base, const TensorType& view);

}  // namespace wholebatch::record
