#include "wholebatch/report.h"

#include <iomanip>
#include <sstream>

#include "wholebatch/options.h"

namespace wholebatch {
namespace {

/// A table shows this many sweeps from each end. The rest are in `sweeps`.
constexpr size_t kSweepsShown = 10;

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
          << sweeps[i].micro_batch << "  " << sweeps[i].cause;
    } else if (i == kSweepsShown) {
      out << "\n    ...";
    }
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
  out << R"(], "sweeps": [)";
  for (const char* comma = ""; const SweepReport& sweep : sweeps) {
    out << comma << R"({"rows": )" << sweep.rows << R"(, "micro_batch": )" << sweep.micro_batch
        << R"(, "cause": )" << json_string(sweep.cause) << "}";
    comma = ", ";
  }
  out << R"(], "phases": [)";
  for (const char* comma = ""; const Phase& phase : phases) {
    out << comma << R"({"cost": )" << phase.cost << R"(, "held_bytes": )" << phase.held_bytes
        << R"(, "peak_bytes": )" << phase.peak_bytes << R"(, "is_sweep": )" << phase.is_sweep
        << "}";
    comma = ", ";
  }
  out << "]}";
  return out.str();
}

}  // namespace wholebatch
