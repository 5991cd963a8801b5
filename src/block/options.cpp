#include "wholebatch/options.h"

#include <unistd.h>

#include <array>
#include <cmath>
#include <filesystem>
#include <iomanip>
#include <locale>
#include <sstream>
#include <stdexcept>

#include "run/spill.h"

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

void Options::check() const {
  if (micro_batch && *micro_batch < 1) {
    throw std::invalid_argument("wholebatch: micro_batch must be at least 1, but is " +
                                std::to_string(*micro_batch) +
                                ". Leave it out to let the budget decide.");
  }
  std::error_code ignored;
  if (spill && *spill != run::kSpillToHost &&
      (!std::filesystem::is_directory(*spill, ignored) ||
       access(spill->c_str(), W_OK | X_OK) != 0)) {
    throw std::invalid_argument(
        "wholebatch: spill='" + *spill +
        "' is not a folder that can be written. Create it, or name another.");
  }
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
