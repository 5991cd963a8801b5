#include "rules/pattern.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

namespace wholebatch::rules {
namespace {

bool take_prefix(std::string& word, char prefix) {
  const bool found = word.starts_with(prefix);
  word.erase(0, found ? 1 : 0);
  return found;
}

std::string checked_dims(const std::string& dims) {
  const auto refuse = [&](const std::string& fault) {
    throw std::invalid_argument("\"" + dims + "\" " + fault);
  };
  if (std::ranges::count(dims, '.') + std::ranges::count(dims, '*') > 1) {
    refuse("has more than one '.' or '*', but one already stands for any number of dimensions");
  }
  for (const char symbol : dims) {
    const bool is_label = symbol >= 'a' && symbol <= 'z';
    if (!is_label && std::string_view("_.*").find(symbol) == std::string_view::npos) {
      refuse("may hold only the letters a to z, '_', '.' and '*', and spaces separate tensors");
    }
    if (is_label && std::ranges::count(dims, symbol) > 1) {
      refuse("has the label '" + std::string(1, symbol) + "' twice");
    }
  }
  return dims;
}

Pattern::Operand parse_operand(std::string word) {
  const bool broadcasts = take_prefix(word, '~');
  const size_t colon = word.find(':');
  if (colon == 0 || colon == std::string::npos) {
    throw std::invalid_argument("the operand \"" + word + "\" is not of the form name:dimensions");
  }
  return {word.substr(0, colon), checked_dims(word.substr(colon + 1)), broadcasts};
}

Pattern::Result parse_result(std::string word) {
  const bool summed = take_prefix(word, '+');
  return {checked_dims(word), summed};
}

}  // namespace

Pattern Pattern::parse(std::string_view text) {
  const size_t arrow = text.find("->");
  if (arrow == std::string_view::npos) {
    throw std::invalid_argument("it has no \"->\" between the operands and the results");
  }
  Pattern pattern;
  std::istringstream operands{std::string(text.substr(0, arrow))};
  for (std::string word; operands >> word;) {
    pattern.operands.push_back(parse_operand(word));
  }
  std::istringstream results{std::string(text.substr(arrow + 2))};
  for (std::string word; results >> word;) {
    pattern.results.push_back(parse_result(word));
  }
  return pattern;
}

}  // namespace wholebatch::rules
