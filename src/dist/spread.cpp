#include "dist/spread.h"

#include "dist/rounds.h"

namespace wholebatch::dist {

ir::Rows Spread::share(int64_t rows, int of_rank) const {
  const auto known = bounds.find(rows);
  const auto bound = [&](int index) {
    return known != bounds.end() ? known->second[index] : rows * index / size;
  };
  return {bound(of_rank), bound(of_rank + 1) - bound(of_rank)};
}

std::vector<Spread::Workspace> Spread::workspace(const plan::Program& program,
                                                 const std::vector<plan::Group>& sweeps) const {
  std::vector<Workspace> workspace;
  for (const Round& round : make_rounds(program, sweeps, *this)) {
    workspace.push_back({round.bucket_workspace, round.packet_workspace});
  }
  return workspace;
}

std::vector<int64_t> Spread::key() const {
  std::vector<int64_t> words{rank, size};
  for (const auto& [rows, starts] : bounds) {
    words.insert(words.end(), starts.begin(), starts.end());
  }
  return words;
}

}  // namespace wholebatch::dist
