#pragma once

// Gives some convolutions of images with their channels last to the engine's own loops. The
// operands must be plain arrays of one real type on the CPU.

#include "rules/builder.h"

namespace wholebatch::rules {

void direct_convolution(Builder& builder);
void direct_convolution_backward(Builder& builder);

}  // namespace wholebatch::rules
