#include "wholebatch/options.h"

#include <unistd.h>

#include <filesystem>
#include <stdexcept>

#include "common/limits.h"
#include "run/spill.h"

namespace wholebatch {

void Options::check() const {
  check_micro_batch(micro_batch);
  std::error_code ignored;
  if (spill && *spill != run::kSpillToHost &&
      (!std::filesystem::is_directory(*spill, ignored) ||
       access(spill->c_str(), W_OK | X_OK) != 0)) {
    throw std::invalid_argument(
        "wholebatch: spill='" + *spill +
        "' is not a folder that can be written. Create it, or name another.");
  }
}

}  // namespace wholebatch
