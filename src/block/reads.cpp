#include "block/reads.h"

#include "aten/internals.h"

namespace wholebatch {

std::vector<at::Tensor> Reads::read(std::span<const ir::ValueId> values, const std::string& cause) {
  std::vector<at::Tensor> data =
      evaluator_.read({values.begin(), values.end()}, cause, [&] { return keeper_.due(); });
  const KernelScope scope;
  for (at::Tensor& tensor : data) {
    if (!tensor.storage().resizable()) {
      tensor = tensor.clone();  // An input's memory is only borrowed.
    }
  }
  return data;
}

void Reads::with_heap(int64_t bytes, const std::function<void()>& kernel) {
  const run::HeapCharge charge(bytes);
  kernel();
}

void Reads::drew_at_once(std::span<const at::Tensor> results) {
  if (peers_ != nullptr) {
    peers_->meetings().announcing([&] { peers_->share_draw(results); });
  }
}

// It would wait for a process that has failed, or that needs this one's shards to get there.
void Reads::before_collective(const rules::Call& call) {
  if (team_ != nullptr && team_->is_assembled &&
      dist::members_of(call.op().schema(), call.arguments()) == team_->meetings.channel().size()) {
    team_->meetings.meet(dist::Topic::Collective);
  }
}

}  // namespace wholebatch
