#include "rules/custom.h"

#include <mutex>
#include <set>

#include "aten/internals.h"

namespace wholebatch::rules {
namespace {

class Registry {
 public:
  /// Never destroyed: libraries unregister their operators while the process exits.
  static Registry& get() {
    static Registry& registry = *new Registry;
    return registry;
  }

  void set(const c10::OperatorName& name, std::optional<Entry> entry) {
    const std::scoped_lock lock(mutex_);
    set_locked(name, std::move(entry));
  }

  std::shared_ptr<const CustomRule> find(const c10::OperatorName& name) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = slots_.find(name); found != slots_.end()) {
      return found->second.rule;
    }
    auto entry = name.overload_name.empty() ? rule_of_bitsandbytes(name.name) : std::nullopt;
    return entry ? set_locked(name, std::move(entry)) : nullptr;
  }

 private:
  struct Slot {
    std::shared_ptr<const CustomRule> rule;
    std::shared_ptr<const void> definition = std::make_shared<char>();
  };

  struct Listener final : c10::OpRegistrationListener {
    void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override {}
    void onOperatorDeregistered(const c10::OperatorHandle& op) override {
      Registry& registry = get();
      const std::scoped_lock lock(registry.mutex_);
      registry.slots_.erase(op.operator_name());
    }
  };

  std::shared_ptr<const CustomRule> set_locked(const c10::OperatorName& name,
                                               std::optional<Entry> entry) {
    Slot& slot = slots_[name];
    return slot.rule = entry ? std::make_shared<CustomRule>(
                                   CustomRule{++last_id_, std::move(*entry), slot.definition})
                             : nullptr;
  }

  std::mutex mutex_;
  std::unordered_map<c10::OperatorName, Slot> slots_;
  int64_t last_id_ = 0;
  c10::RegistrationHandleRAII listener_ =
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>());
};

template <class... Words>
void require(bool holds, const Words&... fault) {
  if (!holds) {
    throw std::invalid_argument(c10::str(fault...));
  }
}

void check_operator(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  require(!is_builtin(op), "it is built in, and only users' own operators take rules");
  require(!is_composite(op), "it is a composite, so the operators that it calls are split instead");
  require(!schema.hasAnyAliasInfo(),
          "it writes to an argument or returns a view of one. Make it return new tensors");
  require(!op.hasTag(at::Tag::nondeterministic_seeded),
          "it draws random numbers, and a micro-batch may be computed more than once. Draw them "
          "outside, and pass them in");
  const auto is_tensors = [](const c10::Argument& result) { return holds_tensors(result.type()); };
  require(!schema.returns().empty() && std::ranges::all_of(schema.returns(), is_tensors),
          "it must return tensors and nothing else");
}

void check_pattern(const Pattern& pattern, const c10::FunctionSchema& schema) {
  std::set<int32_t> named;
  std::string symbols = "_*";
  for (const Pattern::Operand& operand : pattern.operands) {
    const int32_t index = argument_index(schema, operand.name);
    require(index >= 0 && holds_tensors(schema.arguments()[index].type()),
            "it has no tensor argument \"", operand.name, "\"");
    require(named.insert(index).second, "\"", operand.name, "\" is named twice");
    symbols += operand.dims;
  }
  require(pattern.results.size() == schema.returns().size(), "it has ", schema.returns().size(),
          " result(s), and the pattern has ", pattern.results.size());
  for (const Pattern::Result& result : pattern.results) {
    for (const char symbol : result.dims) {
      require(symbols.find(symbol) != std::string::npos, "'", symbol,
              "' is in a result but in no operand. Write '_' for a dimension of its own");
    }
  }
  const auto can_split = [&](char symbol) {
    return std::ranges::all_of(pattern.results, [&](const Pattern::Result& result) {
      return result.summed || result.dims.find(symbol) != std::string::npos;
    });
  };
  std::erase_if(symbols, [](char symbol) { return symbol == '_' || symbol == '*'; });
  require(std::ranges::any_of(symbols, can_split),
          "no label could be split. One must be in every result that has no '+'");
}

void describe(const Pattern& pattern, Builder& builder) {
  builder.pattern(pattern);
  // What the kernel allocates is unknown. Allow for one temporary like each of its tensors.
  Kernel& kernel = builder.kernel();
  kernel.slicing.can_widen = false;  // It may take no other dtype.
  for (size_t i = 0; i < kernel.operands.size(); ++i) {
    kernel.operands[i].workspace = kernel.call.operand_types[i].geometry.bytes();
  }
  for (Kernel::Result& result : kernel.results) {
    result.workspace = result.geometry.bytes();
  }
}

Entry make_entry(const c10::OperatorHandle& op, std::string_view text) {
  try {
    check_operator(op);
    Pattern pattern = Pattern::parse(text);
    check_pattern(pattern, op.schema());
    return {.describe = [pattern](Builder& builder) { describe(pattern, builder); }};
  } catch (const std::invalid_argument& fault) {
    throw std::invalid_argument(
        c10::str("wholebatch.register_rule: \"", text, "\" cannot be the rule of ", op.schema(),
                 ": ", fault.what(), ". A rule reads like \"x:bk w:kn -> +bn\"."));
  }
}

}  // namespace

void set_custom_rule(const c10::OperatorHandle& op, std::optional<std::string_view> pattern) {
  Registry::get().set(op.operator_name(),
                      pattern ? std::optional(make_entry(op, *pattern)) : std::nullopt);
}

std::shared_ptr<const CustomRule> custom_rule(const c10::OperatorHandle& op) {
  return Registry::get().find(op.operator_name());
}

}  // namespace wholebatch::rules
