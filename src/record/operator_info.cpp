#include "record/operator_info.h"

#include <mutex>
#include <unordered_set>

#include "aten/internals.h"

namespace wholebatch::record {
namespace {

using Role = OperatorInfo::Role;

Role role_of(const c10::OperatorHandle& op, const rules::Entry& entry) {
  static const std::unordered_set<std::string> kUnannotatedViews{
      "aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes", "aten::lift"};
  static const std::unordered_set<std::string> kQueries{
      "aten::is_same_size",       "aten::is_set_to",
      "aten::is_pinned",          "aten::_has_same_storage_numel",
      "aten::_fused_sdp_choice",  "aten::record_stream",
      "aten::_use_cudnn_ctc_loss"};
  const c10::FunctionSchema& schema = op.schema();
  const auto& returns = schema.returns();
  if (is_composite(op) && !(entry.describe && op.operator_name().name.ends_with("_backward"))) {
    return Role::Composite;
  }
  if (!rules::is_builtin(op)) {
    return entry.describe ? Role::Compute : Role::Foreign;
  }
  if (kQueries.contains(schema.name())) {
    return Role::Query;
  }
  if (op.hasTag(at::Tag::inplace_view) || schema.name() == "aten::_resize_output_") {
    return Role::Metadata;
  }
  if (kUnannotatedViews.contains(schema.name()) ||
      (!schema.is_mutable() && !returns.empty() && returns[0].alias_info() != nullptr)) {
    return Role::View;
  }
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) {
    return Role::Out;
  }
  const bool returns_numbers = !returns.empty() && std::ranges::none_of(returns, [](const auto& r) {
    return rules::holds_tensors(r.type());
  });
  const bool is_read = returns_numbers || entry.runs_at_once || !entry.hidden_writes.empty();
  return is_read ? Role::Read : Role::Compute;
}

std::shared_ptr<const OperatorInfo> describe(const c10::OperatorHandle& op) {
  static const rules::Entry kNothing;
  auto info = std::make_shared<OperatorInfo>();
  info->name = op.operator_name().name;
  if (rules::is_builtin(op)) {
    info->entry = &rules::table().find(op);
  } else {
    info->custom = rules::custom_rule(op);
    info->entry = info->custom ? &info->custom->entry : &kNothing;
  }
  info->role = role_of(op, *info->entry);
  info->is_seeded = op.hasTag(at::Tag::nondeterministic_seeded);
  info->is_dynamic = op.hasTag(at::Tag::dynamic_output_shape);
  info->checks_shapes = rules::is_builtin(op) && !info->is_dynamic && has_kernel(op, at::kMeta);
  info->counts_own_writes = info->name.starts_with("aten::_foreach_") && info->name.ends_with('_');
  if (info->role == Role::Out) {
    info->functional = rules::functional_variant(op);
  }
  const auto& hidden = info->entry->hidden_writes;
  for (const c10::Argument& argument : op.schema().arguments()) {
    // Collectives write to their tensors without saying so.
    info->writes.push_back((argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
                           std::ranges::find(hidden, argument.name()) != hidden.end() ||
                           info->name.starts_with("c10d::"));
  }
  return info;
}

}  // namespace

bool OperatorInfo::draws(const rules::Call& call) const {
  if (!is_seeded) {
    return false;
  }
  return std::ranges::none_of(std::array{"dropout_p", "dropout"}, [&](const char* rate) {
    return call.has(rate) && call[rate].isDouble() && call[rate].toDouble() == 0;
  });
}

std::shared_ptr<const OperatorInfo> operator_info(const c10::OperatorHandle& op) {
  if (!rules::is_builtin(op)) {
    return describe(op);
  }
  static std::mutex mutex;
  static auto& cache =
      *new std::unordered_map<c10::OperatorHandle, std::shared_ptr<const OperatorInfo>>;
  const std::scoped_lock lock(mutex);
  auto& info = cache[op];
  if (!info) {
    info = describe(op);
  }
  return info;
}

}  // namespace wholebatch::record
