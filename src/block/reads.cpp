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
  const std::optional<int64_t> members = dist::members_of(call.op().schema(), call.arguments());
  if (team_ == nullptr || !team_->is_assembled || !members) {
    return;
  }
  if (*members == team_->meetings.channel().size()) {
    team_->has_met = true;
    team_->meetings.meet(dist::Topic::Collective);
  } else if (*members != 1 && team_->shards.is_in_pass()) {
    throw std::runtime_error(
        "wholebatch: " + call.op().operator_name().name +
        " is for only some of the processes, and would keep this one from giving its shards to "
        "the others. Call it on all of them, or before the forward pass or after backward().");
  }
}

}  // namespace wholebatch
