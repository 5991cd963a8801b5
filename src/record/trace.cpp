#include "record/trace.h"

#include "record/kernels.h"

namespace wholebatch::record {

ValueId Trace::add(const Kernel& kernel, std::span<const ValueId> operands,
                   std::span<const c10::IValue> scalars) {
  Descent descent = Descent::None;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Descent most = kernel.operands[i].shape_only ? Descent::Shape : Descent::Data;
    descent = std::max(descent, std::min(descents_[operands[i]], most));
  }
  const NodeId id = graph_.add(kernel, operands);
  descents_.resize(graph_.value_count(), descent);
  first_scalars_.push_back(static_cast<int32_t>(scalars_.size()));
  scalars_.insert(scalars_.end(), scalars.begin(), scalars.end());
  if (kernel.results.empty()) {
    effects_.push_back(id);
  }

  const ir::Node& node = graph_.node(id);
  bool is_barrier = false;
  for (size_t result = 0; result < kernel.results.size(); ++result) {
    is_barrier |= node.cut && !kernel.rule.result_layout(result, node.cut);
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    const ir::Layout split = graph_.value(operands[i]).split();
    is_barrier |=
        split && !kernel.operands[i].shape_only && split != kernel.rule.operand_layout(i, node.cut);
  }
  if (is_barrier || node.lacks_rule) {
    set_site(id, {operator_ != nullptr ? *operator_ : kernel.name, frontend_.where()});
  }
  return node.first_result;
}

ValueId Trace::add_input(const TensorType& type, ir::Layout batch, Descent descent) {
  const ValueId id = graph_.add_input(*input_kernel(type), batch);
  descents_.push_back(descent);
  first_scalars_.push_back(static_cast<int32_t>(scalars_.size()));
  return id;
}

ValueId Trace::add_copy(ValueId id, ir::Layout batch) {
  const ValueId copy = add(*copy_kernel(type(id)), {{id}});
  if (batch) {
    graph_.set_batch(copy, batch);
    descents_[copy] = Descent::Data;
  }
  return copy;
}

TensorType Trace::type(ValueId id) const {
  const ir::Node& node = graph_.node(graph_.value(id).node);
  return as_kernel(*node.signature).result_type(id - node.first_result);
}

std::span<const c10::IValue> Trace::scalars(NodeId id) const {
  const size_t count = as_kernel(*graph_.node(id).signature).call.scalar_arguments.size();
  return std::span(scalars_).subspan(first_scalars_[id], count);
}

Site Trace::site(NodeId id) const {
  const auto found = sites_.find(id);
  return found == sites_.end() ? Site{graph_.node(id).signature->name, ""}
                               : Site{*found->second[0], *found->second[1]};
}

void Trace::set_site(NodeId id, const Site& site) {
  sites_[id] = {&*texts_.insert(site.name).first, &*texts_.insert(site.where).first};
}

int64_t Trace::bytes() const {
  constexpr size_t kSiteBytes = 48;
  return graph_.bytes() + inputs_.bytes() +
         static_cast<int64_t>(descents_.size() + scalars_.size() * sizeof(c10::IValue) +
                              first_scalars_.size() * sizeof(int32_t) + sites_.size() * kSiteBytes);
}

}  // namespace wholebatch::record
