#include "plan/spread.h"

namespace wholebatch::plan {

Share Spread::share(int64_t rows, int of_rank) const {
  const auto known = bounds.find(rows);
  const auto bound = [&](int index) {
    return known != bounds.end() ? known->second[index] : rows * index / size;
  };
  return {bound(of_rank), bound(of_rank + 1) - bound(of_rank)};
}

}  // namespace wholebatch::plan
