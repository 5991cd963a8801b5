#include "wholebatch/report.h"

#include <iomanip>
#include <ranges>
#include <sstream>

#include "ir/text.h"
#include "wholebatch/options.h"

namespace wholebatch {
namespace {

/// A table shows this many sweeps from each end. The rest are in `sweeps`.
constexpr size_t kSweepsShown = 10;
constexpr size_t kValuesShown = 8;

std::ostringstream plain_stream() {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  return out;
}

std::string json_string(const std::string& text) {
  std::ostringstream out = plain_stream();
  out << '"' << std::hex << std::setfill('0');
  for (const char c : text) {
    if (c == '"' || c == '\\' || (c >= 0 && c < ' ')) {
      out << "\\u" << std::setw(4) << static_cast<int>(c);
    } else {
      out << c;
    }
  }
  out << '"';
  return out.str();
}

}  // namespace

std::string Breakdown::to_table() const {
  std::ostringstream out = plain_stream();
  const auto row = [&](const char* name, int64_t bytes) {
    if (bytes > 0) {
      out << "\n    " << std::left << std::setw(22) << name << std::right << std::setw(11)
          << format_bytes(bytes);
    }
  };
  row("gradients and results", gradient_bytes);
  row("accumulators", accumulator_bytes);
  row("activations", activation_bytes);
  row("copies of weights", weight_copy_bytes);
  row("workspace", workspace_bytes);
  row("graph", graph_bytes);
  row("made earlier", earlier_bytes);
  out << (largest.empty() ? "" : "\n  The largest tensors:");
  for (const LargeTensor& tensor : largest) {
    out << "\n    " << std::setw(11) << format_bytes(tensor.bytes) << "  "
        << ir::to_string(tensor.shape) << " from " << tensor.cause;
  }
  return out.str();
}

std::string Report::to_table() const {
  std::ostringstream out = plain_stream();
  const auto row = [&](const char* name) -> std::ostream& {
    return out << "  " << std::left << std::setw(11) << name << std::right << std::setw(11);
  };
  out << "wholebatch on " << device << (is_estimate ? " (an estimate: nothing was run)" : "")
      << "\n";
  row("budget") << format_bytes(budget_bytes) << "\n";
  row("peak") << format_bytes(peak_bytes) << "\n";
  row("predicted") << format_bytes(predicted_bytes) << "\n";
  row("unsplit") << format_bytes(unsplit_bytes) << "\n";
  row("graph") << format_bytes(graph_bytes) << "\n";
  row("spilled") << format_bytes(spilled_bytes) << "\n";
  row("recompute") << std::fixed << std::setprecision(2) << recompute_ratio << "\n";
  if (collectives > 0) {
    row("collectives") << collectives << "\n";
    row("exchanged") << format_bytes(collective_bytes) << "\n";
  }

  out << "\n  sweep     rows  micro-batch  cause";
  for (size_t i = 0; i < sweeps.size(); ++i) {
    if (i < kSweepsShown || i + kSweepsShown >= sweeps.size()) {
      out << "\n"
          << std::setw(7) << i + 1 << std::setw(9) << sweeps[i].rows << std::setw(13)
          << sweeps[i].micro_batch << "  " << std::string(2 * sweeps[i].depth, ' ')
          << (sweeps[i].axis == "batch" ? "" : "along " + sweeps[i].axis + ": ") << sweeps[i].cause;
    } else if (i == kSweepsShown) {
      out << "\n    ...";
    }
  }
  if (const std::string parts = breakdown.to_table(); !parts.empty()) {
    out << "\n\n  At the predicted peak:" << parts;
  }
  if (!whole_ops.empty()) {
    out << "\n\n  Ran on the whole batch, for want of a rule:";
  }
  for (const WholeOp& op : whole_ops) {
    out << "\n    " << op.name << " at " << op.where;
    if (op.count > 1) {
      out << " (" << op.count << " times)";
    }
  }
  out << (whole_values.empty() ? "" : "\n\n  Large values that stayed whole:");
  for (const WholeValue& value : whole_values | std::views::take(kValuesShown)) {
    out << "\n    " << std::setw(11) << format_bytes(value.bytes) << "  "
        << ir::to_string(value.shape) << " from " << value.cause;
    if (value.count > 1) {
      out << " (" << value.count << " times)";
    }
    out << "\n" << std::string(17, ' ') << "because " << value.reason;
  }
  if (whole_values.size() > kValuesShown) {
    out << "\n    and " << whole_values.size() - kValuesShown << " more in whole_values";
  }
  if (counter_draws > 0) {
    out << "\n\n  Counter-based random draws: " << counter_draws
        << ". They differ from a plain run's with the same seed;\n  random=\"torch\" makes them "
           "equal.";
  }
  return out.str();
}

std::string Report::to_json() const {
  std::ostringstream out = plain_stream();
  out << std::setprecision(17) << R"({"version": )" << kJsonVersion << R"(, "device": )"
      << json_string(device) << R"(, "is_estimate": )" << std::boolalpha << is_estimate
      << R"(, "budget_bytes": )" << budget_bytes << R"(, "peak_bytes": )" << peak_bytes
      << R"(, "predicted_bytes": )" << predicted_bytes << R"(, "unsplit_bytes": )" << unsplit_bytes
      << R"(, "graph_bytes": )" << graph_bytes << R"(, "spilled_bytes": )" << spilled_bytes
      << R"(, "recompute_ratio": )" << recompute_ratio << R"(, "counter_draws": )" << counter_draws
      << R"(, "collectives": )" << collectives << R"(, "collective_bytes": )" << collective_bytes
      << R"(, "whole_ops": [)";
  for (const char* comma = ""; const WholeOp& op : whole_ops) {
    out << comma << R"({"name": )" << json_string(op.name) << R"(, "where": )"
        << json_string(op.where) << R"(, "count": )" << op.count << "}";
    comma = ", ";
  }
  out << R"(], "whole_values": [)";
  for (const char* comma = ""; const WholeValue& value : whole_values) {
    out << comma << R"({"bytes": )" << value.bytes << R"(, "shape": )" << ir::to_string(value.shape)
        << R"(, "cause": )" << json_string(value.cause) << R"(, "reason": )"
        << json_string(value.reason) << R"(, "count": )" << value.count << "}";
    comma = ", ";
  }
  out << R"(], "sweeps": [)";
  for (const char* comma = ""; const SweepReport& sweep : sweeps) {
    out << comma << R"({"rows": )" << sweep.rows << R"(, "micro_batch": )" << sweep.micro_batch
        << R"(, "cause": )" << json_string(sweep.cause) << R"(, "axis": )"
        << json_string(sweep.axis) << R"(, "depth": )" << sweep.depth << "}";
    comma = ", ";
  }
  out << R"(], "phases": [)";
  for (const char* comma = ""; const Phase& phase : phases) {
    out << comma << R"({"cost": )" << phase.cost << R"(, "held_bytes": )" << phase.held_bytes
        << R"(, "peak_bytes": )" << phase.peak_bytes << R"(, "is_sweep": )" << phase.is_sweep
        << "}";
    comma = ", ";
  }
  out << R"(], "breakdown": {"gradient_bytes": )" << breakdown.gradient_bytes
      << R"(, "accumulator_bytes": )" << breakdown.accumulator_bytes << R"(, "activation_bytes": )"
      << breakdown.activation_bytes << R"(, "weight_copy_bytes": )" << breakdown.weight_copy_bytes
      << R"(, "workspace_bytes": )" << breakdown.workspace_bytes << R"(, "graph_bytes": )"
      << breakdown.graph_bytes << R"(, "earlier_bytes": )" << breakdown.earlier_bytes
      << R"(, "largest": [)";
  for (const char* comma = ""; const LargeTensor& tensor : breakdown.largest) {
    out << comma << R"({"bytes": )" << tensor.bytes << R"(, "shape": )"
        << ir::to_string(tensor.shape) << R"(, "cause": )" << json_string(tensor.cause) << "}";
    comma = ", ";
  }
  out << "]}}";
  return out.str();
}

}  // namespace wholebatch
