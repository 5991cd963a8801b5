#include "rules/table.h"

#include "aten/internals.h"
#include "rules/reach.h"
#include "rules/tally.h"

namespace wholebatch::rules {

void Table::rule(Names names, const Describe& describe) {
  for (const char* name : names) {
    entries_[name].describe = describe;
  }
}

void Table::rule(Names names, const char* pattern) {
  rule(names, [pattern](Builder& builder) {
    builder.pattern(pattern);
    builder.copies_to_contiguous();
  });
}

void Table::lower(Names names, const Lowering& lowering) {
  for (const char* name : names) {
    entries_[name].lower = lowering;
  }
}

void Table::expand(Names names, const Expansion& expansion) {
  for (const char* name : names) {
    entries_[name].expand = expansion;
  }
}

void Table::extend(Names names, const Describe& more) {
  for (const char* name : names) {
    Describe& describe = entries_.at(name).describe;
    describe = [first = std::move(describe), more](Builder& builder) {
      first(builder);
      more(builder);
    };
  }
}

void Table::slide(Names names, const Describe& more) {
  extend(names, more);
  for (const char* name : names) {
    entries_.at(name).slides = true;
  }
}

void Table::finish() {
  for (auto& [name, entry] : entries_) {
    entry.name = name;
    for (Lowering* lowering : {&entry.lower, &entry.lower_sparse}) {
      if (*lowering) {
        *lowering = [lower = std::move(*lowering)](const Call& call, Tracer& tracer) {
          Returns returns = lower(call, tracer);
          if (returns) {
            note_use(call.op(), Use::Lowered);
          }
          return returns;
        };
      }
    }
  }
}

const Entry& Table::find(const c10::OperatorHandle& op) const {
  static const Entry kNothing;
  static const Entry kPointwise{
      .describe = pointwise, .scalars_are_data = true, .name = "pointwise"};
  static const Entry kForeach{.scalars_are_data = true};

  const c10::OperatorName& full = op.operator_name();
  const std::string name = full.name.substr(full.name.find("::") + 2);
  const std::string functional = name.ends_with('_') ? name.substr(0, name.size() - 1) : name;
  const std::string overload = "." + full.overload_name;
  for (const std::string& key : {name + overload, functional + overload, name, functional}) {
    if (const auto found = entries_.find(key); found != entries_.end()) {
      return found->second;
    }
  }
  // PyTorch tags some operators and not their in-place forms.
  const auto twin =
      c10::Dispatcher::singleton().findSchema({"aten::" + functional, full.overload_name});
  if (op.hasTag(at::Tag::pointwise) || (twin && twin->hasTag(at::Tag::pointwise))) {
    return kPointwise;
  }
  return name.starts_with("_foreach_") ? kForeach : kNothing;
}

const Table& table() {
  static const Table& table = *[] {
    auto* filled = new Table;
    for (const auto add :
         {add_pointwise, add_factories, add_movement, add_indexing,  add_reductions,
          add_products,  add_linalg,    add_layers,   add_attention, add_recurrent,
          add_cudnn_rnn, add_softmax,   add_norms,    add_losses,    add_random,
          add_grouped,   add_segments,  add_sliding,  add_lookups,   add_masks,
          add_direct,    add_checks,    add_heap,     add_strides}) {
      add(*filled);
    }
    filled->finish();
    return filled;
  }();
  return table;
}

bool draws_by_counter(const Call& call, Tracer& tracer) {
  return std::ranges::any_of(tensor_positions(call.arguments()), [&](Position position) {
    return tracer.draws_by_counter(tensor_at(call.arguments(), position));
  });
}

Stack like_self(const Call& call) {
  return {call.tensor("self").new_empty(call.tensor("self").sizes())};
}

Returns decompose(const Call& call, Tracer& /*tracer*/) {
  Stack stack = call.arguments();
  return try_explicit_composite(call.op(), stack) ? Returns(std::move(stack)) : std::nullopt;
}

}  // namespace wholebatch::rules
