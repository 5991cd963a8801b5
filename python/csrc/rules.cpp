#include "rules.h"

#include <pybind11/stl.h>

#include "calls.h"
#include "rules/custom.h"
#include "rules/tally.h"

namespace wholebatch::python {
namespace {

namespace py = pybind11;

const char* name_of(rules::Use use) {
  static constexpr std::array kNames{"rule", "lowering", "expansion", "halo"};
  return kNames.at(static_cast<size_t>(use));
}

/// The name of an operator or an entry, and that of a use.
using Uses = std::set<std::pair<std::string, std::string>>;

Uses uses_during(const py::function& body) {
  rules::Tally before = rules::start_tally();
  try {
    body();
  } catch (...) {
    rules::stop_tally();
    throw;
  }
  Uses uses;
  for (const auto& [key, count] : rules::stop_tally()) {
    if (count > before[key]) {
      uses.emplace(key.first, name_of(key.second));
    }
  }
  return uses;
}

Uses table_entries() {
  Uses uses;
  for (const auto& [name, entry] : rules::table().entries()) {
    if (entry.describe) {
      uses.emplace(name, name_of(rules::Use::Cut));
    }
    if (entry.lower || entry.lower_sparse) {
      uses.emplace(name, name_of(rules::Use::Lowered));
    }
    if (entry.expand) {
      uses.emplace(name, name_of(rules::Use::Expanded));
    }
    if (entry.slides) {
      uses.emplace(name, name_of(rules::Use::Slid));
    }
  }
  return uses;
}

}  // namespace

void bind_rules(py::module_& module) {
  module.def("set_rule", [](py::handle overload, const std::optional<std::string>& pattern) {
    rules::set_custom_rule(operator_of(overload), pattern);
  });
  module.def("uses_during", uses_during);
  module.def("table_entries", table_entries);
  module.def("table_entry_of",
             [](py::handle overload) { return rules::table().find(operator_of(overload)).name; });
}

}  // namespace wholebatch::python
