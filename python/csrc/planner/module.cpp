// wholebatch._planner: the planner without PyTorch, for a front end that is written in Python.
// Its types are local to the module, since wholebatch._C binds some of the same.

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <variant>

#include "plan/trial.h"
#include "step.h"

namespace wholebatch::python {
namespace {

namespace py = pybind11;

// Small values cross as tuples, and None stands for "whole" or "absent".
using PyLayout = std::optional<std::tuple<int32_t, int32_t, int64_t>>;
using PyPlaces = std::vector<std::optional<std::pair<int32_t, int64_t>>>;
using PyFactor = std::tuple<int64_t, PyPlaces, PyPlaces>;
using Relation = ir::Signature::Relation;
/// Sizes, bytes an element, the same while it is summed, workspace, whether it is a sum, and how it
/// comes from the operands.
using PyResult = std::tuple<ir::Shape, int64_t, int64_t, int64_t, bool, Relation>;
/// Its value, whether result 0 can be written over it, and workspace.
using PyOperand = std::tuple<ir::ValueId, bool, int64_t>;

PyLayout to_python(ir::Layout layout) {
  return layout ? PyLayout({layout.dim, layout.rows, layout.inner}) : std::nullopt;
}

ir::Layout to_layout(const PyLayout& layout) {
  return layout ? std::make_from_tuple<ir::Layout>(*layout) : ir::Layout{};
}

std::vector<ir::Cut> to_cuts(const std::vector<PyLayout>& cuts) {
  std::vector<ir::Cut> converted(cuts.size());
  std::ranges::transform(cuts, converted.begin(), to_layout);
  return converted;
}

std::vector<ir::Place> to_places(const PyPlaces& places, size_t count) {
  if (places.size() != count) {
    throw std::logic_error("wholebatch: a factor needs a place for each operand and result");
  }
  std::vector<ir::Place> converted;
  for (const auto& place : places) {
    converted.push_back(place ? ir::Place{place->first, place->second} : ir::Place{});
  }
  return converted;
}

ir::Rule to_rule(const std::vector<PyFactor>& factors, size_t operands, size_t results) {
  ir::Rule rule;
  for (const auto& [size, in_operands, in_results] : factors) {
    rule.factors.push_back(
        {size, to_places(in_operands, operands), to_places(in_results, results)});
  }
  return rule;
}

ir::ValueId add_input(TrackedGraph& tracked, const ir::Shape& sizes, int64_t itemsize,
                      const PyLayout& batch) {
  ir::Graph& graph = tracked.graph;
  const auto signature = std::make_shared<NodeSignature>();
  signature->kind = ir::Signature::Kind::Input;
  signature->first_result = graph.value_count();
  signature->results.push_back({.geometry = ir::contiguous(sizes, itemsize)});
  signature->rule.combiners.push_back(ir::Combiner::None);
  const ir::ValueId id = graph.add_leaf(*signature);
  if (batch) {
    graph.mark(id, {to_layout(batch), ir::Layout{}});
    graph.value(id).is_data = true;
  }
  tracked.tracker.catch_up();
  return id;
}

void add_node(TrackedGraph& tracked, const std::string& name,
              const std::vector<PyOperand>& operands, const std::vector<PyResult>& results,
              const std::vector<PyFactor>& factors, double flops, bool is_view, bool linear) {
  ir::Graph& graph = tracked.graph;
  const auto signature = std::make_shared<NodeSignature>();
  signature->name = name;
  signature->kind = is_view ? ir::Signature::Kind::View : ir::Signature::Kind::Compute;
  signature->first_result = graph.value_count();
  signature->rule = to_rule(factors, operands.size(), results.size());
  signature->flops = flops;
  signature->linear = linear;
  std::vector<ir::ValueId> values;
  for (const auto& [value, reusable, workspace] : operands) {
    values.push_back(value);
    signature->operands.push_back({.reusable = reusable, .workspace = workspace});
  }
  for (const auto& [sizes, itemsize, sum_itemsize, workspace, is_sum, relation] : results) {
    signature->results.push_back({.geometry = ir::contiguous(sizes, itemsize),
                                  .workspace = workspace,
                                  .sum_itemsize = sum_itemsize,
                                  .relation = relation});
    // The planner merges sums, and leaves every other combiner to the front end.
    signature->rule.combiners.push_back(is_sum ? ir::Combiner::Sum : ir::Combiner::None);
  }
  graph.add(*signature, values);
  tracked.tracker.catch_up();
}

/// The size of each factor of a reshape, and its place in the operand and in the result.
auto reshape_factors(const ir::Shape& from, const ir::Shape& to) {
  std::vector<std::tuple<int64_t, int32_t, int64_t, int32_t, int64_t>> found;
  const ir::Rule rule = ir::view_rule(ir::contiguous(from, 1), ir::contiguous(to, 1));
  found.reserve(rule.factors.size());
  for (const ir::Factor& factor : rule.factors) {
    const ir::Place in = factor.operands[0];
    const ir::Place out = factor.results[0];
    found.emplace_back(factor.size, in.dim, in.inner, out.dim, out.inner);
  }
  return found;
}

/// The layouts that a cut gives a node's operands and its results, inside the `outer` cuts.
auto layouts(TrackedGraph& tracked, ir::NodeId id, const std::vector<PyLayout>& outer,
             const PyLayout& cut) {
  const ir::Rule& rule = tracked.rule_within(id, to_cuts(outer));
  std::vector<PyLayout> operands(tracked.graph.operands(id).size());
  std::vector<PyLayout> results(tracked.graph.results(id).size());
  for (size_t index = 0; index < operands.size(); ++index) {
    operands[index] = to_python(rule.operand_layout(index, to_layout(cut)));
  }
  for (size_t index = 0; index < results.size(); ++index) {
    results[index] = to_python(rule.result_layout(index, to_layout(cut)));
  }
  return std::pair(operands, results);
}

void bind_graph(py::module_& module) {
  py::enum_<Relation>(module, "Relation", py::module_local())
      .value("MIXES", Relation::Mixes)
      .value("FOLLOWS", Relation::Follows)
      .value("SELECTS", Relation::Selects)
      .value("COMPARES", Relation::Compares);
  py::class_<TrackedGraph>(module, "Graph", py::module_local())
      .def(py::init<>())
      .def("add_input", add_input)
      .def("add_node", add_node)
      .def("batch", [](const TrackedGraph& of,
                       ir::ValueId id) { return to_python(of.tracker.track(id).mark[0]); })
      .def("takes_batch",
           [](const TrackedGraph& of, ir::NodeId id) {
             return static_cast<bool>(of.tracker.choice(id).cut);
           })
      .def("layouts", layouts)
      .def("cut_for_result", [](TrackedGraph& of, ir::NodeId id, const std::vector<PyLayout>& outer,
                                const PyLayout& layout) {
        return to_python(of.rule_within(id, to_cuts(outer)).cut_for_result(0, to_layout(layout)));
      });
  module.def("reshape_factors", reshape_factors);
}

py::list list_steps(const plan::Script& script) {
  py::list steps;
  for (const plan::Step& step : script.steps) {
    steps.append(py::make_tuple(step.action, step.id));
  }
  return steps;
}

py::tuple list_body(const plan::Body& body) {
  py::list inputs;
  for (const plan::Body::Input& input : body.inputs) {
    inputs.append(py::make_tuple(input.slot, to_python(input.layout)));
  }
  py::list outputs;
  for (const plan::Body::Output& output : body.outputs) {
    outputs.append(py::make_tuple(output.action, output.slot));
  }
  return py::make_tuple(inputs, outputs, plan::Plan(*body.plan));
}

py::list list_sweeps(const plan::Plan& plan) {
  py::list sweeps;
  plan::ScriptWriter writer = plan.writer();
  for (int32_t index = 0; const plan::Sweep& sweep : plan.sweeps) {
    sweeps.append(py::make_tuple(sweep.rows, sweep.micro_batch, list_steps(writer.write(index++)),
                                 sweep.body ? py::object(list_body(*sweep.body)) : py::none()));
  }
  return sweeps;
}

py::list list_ops(const plan::Plan& plan) {
  py::list ops;
  for (const plan::OpId id : plan.program->op_ids()) {
    const plan::Op& op = plan.program->ops[id];
    const auto operands = plan.program->operands[id];
    ops.append(py::make_tuple(op.kind, to_python(op.cut),
                              std::vector(operands.begin(), operands.end()), op.first_result,
                              op.sources[0]));
  }
  return ops;
}

py::list list_slots(const plan::Plan& plan) {
  py::list slots;
  for (const plan::Slot& slot : plan.program->slots) {
    const auto total = slot.total == ir::kNone ? std::nullopt : std::optional(slot.total);
    slots.append(py::make_tuple(slot.op, value_of(slot), slot.type().geometry.sizes,
                                to_python(slot.split), total));
  }
  return slots;
}

/// The largest micro-batch of the user's batch, or zero if that is not cut.
int64_t micro_batch_of(const plan::Plan& plan) {
  int64_t most = 0;
  for (const plan::Sweep& sweep : plan.sweeps) {
    most = plan.program->axes[sweep.axis].is_batch ? std::max(most, sweep.micro_batch) : most;
  }
  return most;
}

void bind_plan(py::module_& module) {
  using Action = plan::Step::Action;
  py::enum_<Action>(module, "Action", py::module_local())
      .value("RUN", Action::Run)
      .value("REDUCE", Action::Reduce)
      .value("SWEEP", Action::Sweep)
      .value("KEEP", Action::Keep)
      .value("LOAD", Action::Load);
  using Kind = plan::Op::Kind;
  py::enum_<Kind>(module, "Kind", py::module_local())
      .value("LEAF", Kind::Leaf)
      .value("COMPUTE", Kind::Compute)
      .value("VIEW", Kind::View)
      .value("GATHER", Kind::Gather)
      .value("TERM", Kind::Term)
      .value("TOTAL", Kind::Total)
      .value("OUTPUT", Kind::Output);
  py::class_<plan::Plan>(module, "Plan", py::module_local())
      .def_readonly("fits", &plan::Plan::fits)
      .def_readonly("least_bytes", &plan::Plan::least_bytes)
      .def_readonly("peak_bytes", &plan::Plan::peak_bytes)
      .def_property_readonly("micro_batch", micro_batch_of)
      .def("roots", [](const plan::Plan& plan) { return plan.program->roots; })
      .def("steps", [](const plan::Plan& plan) { return list_steps(plan.script); })
      .def("sweeps", list_sweeps)
      .def("ops", list_ops)
      .def("slots", list_slots);
  module.def(
      "set_trial", [](uint64_t seed) { plan::set_trial({.seed = seed}); }, py::arg("seed") = 0);
}

void bind_step(py::module_& module) {
  py::class_<plan::Limits>(module, "Limits", py::module_local())
      .def(py::init([](int64_t bytes, std::optional<int64_t> micro_batch) {
        return plan::Limits{.bytes = bytes, .micro_batch = micro_batch.value_or(INT64_MAX)};
      }));
  py::class_<Report>(module, "Report", py::module_local())
      .def_readwrite("device", &Report::device)
      .def_readwrite("is_estimate", &Report::is_estimate)
      .def_readwrite("budget_bytes", &Report::budget_bytes)
      .def_readwrite("peak_bytes", &Report::peak_bytes)
      .def("add_sweep_if_none",
           [](Report& report, int64_t rows, int64_t micro_batch) {
             if (report.sweeps.empty()) {
               report.sweeps.push_back({rows, micro_batch, "nothing needs splitting"});
             }
           })
      .def("to_json", &Report::to_json)
      .def("to_table", &Report::to_table);
  py::class_<Step>(module, "Step", py::module_local())
      .def(py::init<const TrackedGraph&, std::vector<ir::ValueId>, Step::Sites>(),
           py::keep_alive<1, 2>())
      .def("nodes", &Step::nodes)
      .def("batch_cuts",
           [](const Step& step) {
             py::list cuts;
             for (const ir::Cut cut : step.batch_cuts()) {
               cuts.append(to_python(cut));
             }
             return cuts;
           })
      .def("ties", &Step::ties)
      .def("plan", &Step::plan, py::call_guard<py::gil_scoped_release>())
      .def("start_report", &Step::start_report)
      .def("finish_report", &Step::finish_report)
      .def("refuse", [](const Step& step, const Report& report, const plan::Plan& least,
                        int64_t needed) { throw step.does_not_fit(report, least, needed); })
      .def("cost_warning", &Step::cost_warning);
}

int64_t budget_bytes(const std::optional<std::variant<int64_t, std::string>>& memory,
                     int64_t free_bytes) {
  Amount amount;
  if (memory) {
    const auto* text = std::get_if<std::string>(&*memory);
    amount = text != nullptr ? Amount::parse(*text) : Amount::of_bytes(std::get<int64_t>(*memory));
  }
  return budget_of(amount, free_bytes);
}

void translate(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const BudgetError& budget) {
    const py::object type = py::module_::import("wholebatch._errors").attr("BudgetError");
    py::set_error(type, type(budget.what(), budget.needed_bytes(), budget.budget_bytes()));
  }
}

}  // namespace

PYBIND11_MODULE(_planner, module) {
  py::register_local_exception_translator(translate);
  bind_graph(module);
  bind_plan(module);
  bind_step(module);
  module.def("budget_bytes", budget_bytes);
  module.def("check_micro_batch", check_micro_batch);
  module.def("doubt_about", doubt_about);
  module.def("free_host_bytes", free_host_bytes);
}

}  // namespace wholebatch::python
