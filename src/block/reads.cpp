#include "block/reads.h"

#include "aten/internals.h"
#include "block/peers.h"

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

// See Note [Ties].
void Reads::handing_out(const at::Tensor& tensor, c10::function_ref<void()> settle) {
  // The gradient of a selection that also returns indices follows those, and has no ties.
  const auto is_bare_selection = [&](const record::Segment& segment) {
    const ir::Graph& graph = trace_.graph();
    return graph.has_ties(segment.value) &&
           std::ranges::all_of(graph.producer(graph.buffer(segment.value)).results,
                               &ir::Signature::Result::has_ties);
  };
  const record::Tracked* tracked = storages_.find(tensor);
  const bool has_ties = tracked != nullptr && tracked->differentiates_batch &&
                        std::ranges::any_of(tracked->segments, is_bare_selection);
  settle();
  if (has_ties) {
    evaluator_.fix_tied_cuts();
  }
}

}  // namespace wholebatch
