#include "common/limits.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iomanip>
#include <locale>
#include <sstream>
#include <stdexcept>

namespace wholebatch {
namespace {

constexpr double kMostBytes = 0x1p62;

[[noreturn]] void refuse(std::string_view text, const std::string& reason) {
  throw std::invalid_argument("wholebatch: cannot use " + std::string(text) +
                              " as a memory budget: " + reason +
                              R"(. Give bytes, or text such as "2GiB", "500 MB" or "80%".)");
}

/// The bytes in a lower-case unit such as "mb", "mib" or "m". A bare prefix is binary.
std::optional<double> unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "bytes") {
    return 1;
  }
  const size_t power = std::string_view("kmgt").find(unit[0]);
  unit.remove_prefix(1);
  if (power == std::string_view::npos ||
      (unit != "b" && unit != "ib" && unit != "i" && !unit.empty())) {
    return std::nullopt;
  }
  return std::pow(unit == "b" ? 1000.0 : 1024.0, static_cast<double>(power + 1));
}

/// Free memory wavers, and the plan cache should not notice.
int64_t leading_bits(int64_t bytes) {
  constexpr int kKept = 4;
  const int dropped =
      std::max(0, static_cast<int>(std::bit_width(static_cast<uint64_t>(bytes))) - kKept);
  return bytes >> dropped << dropped;
}

}  // namespace

Amount Amount::of_bytes(int64_t bytes) {
  if (bytes <= 0) {
    refuse(std::to_string(bytes), "it must be positive");
  }
  return {.bytes = std::min(bytes, static_cast<int64_t>(kMostBytes))};
}

Amount Amount::parse(std::string_view text) {
  const std::string quoted = "\"" + std::string(text) + "\"";
  std::istringstream stream{std::string(text)};
  stream.imbue(std::locale::classic());
  std::string digits;
  for (stream >> std::ws;
       std::string_view("+-.0123456789eE").find(static_cast<char>(stream.peek())) !=
       std::string::npos;) {
    digits.push_back(static_cast<char>(stream.get()));
  }
  std::string unit;
  std::string rest;
  stream >> unit >> rest;
  std::ranges::for_each(unit, [](char& c) { c = std::tolower(c, std::locale::classic()); });

  double number = 0;
  stream.clear();
  stream.str(digits);
  const std::optional<double> scale = unit_bytes(unit);
  if (!(stream >> number) || !stream.eof() || !rest.empty() || (!scale && unit != "%")) {
    refuse(quoted, "it is not a number with a known unit");
  }
  if (!scale) {
    if (number <= 0 || number > 100) {
      refuse(quoted, "a share of the free memory must be above 0% and at most 100%");
    }
    return {.share = number / 100};
  }
  if (number * *scale < 1) {
    refuse(quoted, "it must be at least one byte");
  }
  return of_bytes(static_cast<int64_t>(std::min(number * *scale, kMostBytes)));
}

int64_t budget_of(Amount amount, int64_t free_bytes) {
  const auto share = static_cast<int64_t>(amount.share * static_cast<double>(free_bytes));
  return amount.bytes > 0 ? amount.bytes : leading_bits(share);
}

void check_micro_batch(std::optional<int64_t> micro_batch) {
  if (micro_batch && *micro_batch < 1) {
    throw std::invalid_argument("wholebatch: micro_batch must be at least 1, but is " +
                                std::to_string(*micro_batch) +
                                ". Leave it out to let the budget decide.");
  }
}

BudgetError budget_error(int64_t needed, int64_t budget, const std::string& what,
                         const std::string& advice) {
  return {"wholebatch: this step needs a budget of at least " + format_bytes(needed) + " (" +
              std::to_string(needed) + " bytes), and has " + format_bytes(budget) + " (" +
              std::to_string(budget) + " bytes). It is needed for " + what + ". " + advice,
          needed, budget};
}

std::optional<std::string> doubt_about(int64_t budget, int64_t free_bytes,
                                       const std::string& device) {
  if (budget <= free_bytes) {
    return std::nullopt;
  }
  return "wholebatch: the budget of " + format_bytes(budget) + " is more than the " +
         format_bytes(free_bytes) + " that are free on " + device +
         ", so the step may run out of memory. Lower it, or leave it out.";
}

std::string format_bytes(int64_t bytes) {
  static constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) {
    amount /= 1024;
  }
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::fixed << std::setprecision(unit == 0 ? 0 : 1) << std::ceil(amount * 10) / 10 << ' '
       << kUnits.at(unit);
  return text.str();
}

}  // namespace wholebatch
