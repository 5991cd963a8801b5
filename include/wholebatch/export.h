#pragma once

/// Marks what the C++ library exports. All else is hidden.
#define WHOLEBATCH_API __attribute__((visibility("default")))
