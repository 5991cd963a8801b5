#include "dist/meetings.h"

#include <unistd.h>

#include <array>

#include "wholebatch/errors.h"

namespace wholebatch::dist {
namespace {

const char* activity(Topic topic) {
  static constexpr std::array kActivities{"has failed",
                                          "calls split",
                                          "reads a value of the global batch",
                                          "ends the block",
                                          "draws random numbers for the global batch",
                                          "calls average_gradients",
                                          "calls average_buffers",
                                          "calls broadcast",
                                          "calls a collective",
                                          "needs the shards of a layer",
                                          "is in the middle of a step"};
  return kActivities.at(static_cast<size_t>(topic));
}

/// Its text, then the needed and the given bytes of a BudgetError, or zeros.
Writer account_of(const std::exception_ptr& failure) {
  Writer writer;
  try {
    if (failure) {
      std::rethrow_exception(failure);
    }
    writer.text("it left the block early.");
  } catch (const BudgetError& error) {
    return writer.text(error.what()).number(error.needed_bytes()).number(error.budget_bytes());
  } catch (const c10::Error& error) {
    writer.text(error.what_without_backtrace());
  } catch (const std::exception& error) {
    writer.text(error.what());
  } catch (...) {
    writer.text("an exception of an unknown type.");
  }
  return writer.number(0).number(0);
}

[[noreturn]] void throw_failure_of(int rank, Reader& account) {
  std::string cause = account.text();
  if (const std::string_view prefix = "wholebatch: "; cause.starts_with(prefix)) {
    cause.erase(0, prefix.size());
  }
  const std::string message =
      "wholebatch: " + rank_name(rank) + " has failed, so all processes stop. The cause: " + cause;
  if (const int64_t needed = account.number(); needed > 0) {
    throw BudgetError(message, needed, account.number());
  }
  throw std::runtime_error(message);
}

}  // namespace

std::optional<Dissent> find_dissent(std::span<const int64_t> values) {
  if (std::ranges::adjacent_find(values, std::not_equal_to()) == values.end()) {
    return std::nullopt;
  }
  const auto usual = std::ranges::max_element(
      values, {}, [&](int64_t value) { return std::ranges::count(values, value); });
  const auto other = std::ranges::find_if(values, [&](int64_t value) { return value != *usual; });
  return Dissent{static_cast<int>(other - values.begin()),
                 static_cast<int>(usual - values.begin())};
}

std::string rank_name(int rank) { return "rank " + std::to_string(rank); }

std::vector<int64_t> next_numbers(std::vector<Reader>& messages) {
  std::vector<int64_t> numbers;
  std::ranges::transform(messages, std::back_inserter(numbers), &Reader::number);
  return numbers;
}

Meetings::Meetings(c10d::ProcessGroup& group, Frontend* frontend)
    : channel_(group), frontend_(frontend), process_(getpid()), ahead_(channel_.size()) {}

void Meetings::waiting(const std::function<void()>& body) {
  if (frontend_ != nullptr) {
    frontend_->run_unlocked(body);
  } else {
    body();
  }
}

std::vector<Reader> Meetings::exchange(Topic topic, const std::string& message) {
  std::vector<std::string> messages;
  waiting([&] { messages = channel_.exchange(static_cast<char>(topic) + message); });
  return {std::make_move_iterator(messages.begin()), std::make_move_iterator(messages.end())};
}

std::vector<Reader> Meetings::attend(Topic topic, const Writer& message,
                                     std::vector<int64_t>& topics) {
  if (refusal_) {
    std::rethrow_exception(refusal_);
  }
  if (is_over_) {
    throw std::runtime_error(
        "wholebatch: this block has already failed on all processes, and cannot go on. Let the "
        "first error leave the block, and catch it outside.");
  }
  std::vector<Reader> messages =
      exchange(topic, Writer().numbers(std::exchange(untold_, {})).append(message).bytes());
  topics = next_numbers(messages);
  if (const auto failed = std::ranges::find(topics, static_cast<int64_t>(Topic::Failure));
      failed != topics.end()) {
    is_over_ = true;
    const auto rank = static_cast<int>(failed - topics.begin());
    try {
      throw_failure_of(rank, messages[rank]);
    } catch (const BudgetError&) {
      refusal_ = std::current_exception();
      throw;
    }
  }
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    std::ranges::copy(messages[rank].numbers(), std::back_inserter(ahead_[rank]));
  }
  compare_tickets();
  return messages;
}

void Meetings::compare_tickets() {
  for (; std::ranges::none_of(ahead_, &std::deque<int64_t>::empty); ++agreed_) {
    std::vector<int64_t> hashes;
    for (std::deque<int64_t>& own : ahead_) {
      hashes.push_back(own.front());
      own.pop_front();
    }
    if (const auto dissent = find_dissent(hashes)) {
      fail_together(rank_name(dissent->rank) + " has called other sharded layers than " +
                    rank_name(dissent->reference) +
                    ". All processes must call the same ones, in the same order.");
    }
  }
}

std::vector<int64_t> Meetings::serve(std::vector<Reader>& messages,
                                     std::span<const int64_t> topics) {
  std::vector<int64_t> tickets(topics.size(), -1);
  for (size_t rank = 0; rank < topics.size(); ++rank) {
    if (topics[rank] == static_cast<int64_t>(Topic::Transfer)) {
      const int64_t ticket = messages[rank].number();
      tickets[rank] = ticket < agreed_ ? ticket : -1;
    }
  }
  if (std::ranges::max(tickets) < 0) {
    return {};
  }
  waiting([&] { server_(tickets); });
  return tickets;
}

void Meetings::fail_for_topics(Topic own, Dissent dissent) {
  // These two can come from a run, which has no line.
  const bool is_running = own == Topic::Transfer || own == Topic::More;
  const std::string where = frontend_ != nullptr && !is_running ? " at " + frontend_->where() : "";
  std::vector<Reader> messages =
      exchange(Topic::More, Writer().text(activity(own) + where).bytes());
  next_numbers(messages);
  fail_together(rank_name(dissent.rank) + " " + messages[dissent.rank].text() + ", while " +
                rank_name(dissent.reference) + " " + messages[dissent.reference].text() +
                ". All processes must make the same calls in the same order. To print a value "
                "on one of them, do so after the block.");
}

std::vector<Reader> Meetings::meet(Topic topic, const Writer& message) {
  while (true) {
    std::vector<int64_t> topics;
    std::vector<Reader> messages = attend(topic, message, topics);
    if (const std::vector<int64_t> served = serve(messages, topics); !served.empty()) {
      if (served[rank()] >= 0) {
        return {};
      }
    } else if (const auto dissent = find_dissent(topics)) {
      fail_for_topics(topic, *dissent);
    } else {
      return messages;
    }
  }
}

int64_t Meetings::issue_ticket(uint64_t hash) {
  untold_.push_back(hash);
  return issued_++;
}

void Meetings::request(int64_t ticket) { meet(Topic::Transfer, Writer().number(ticket)); }

void Meetings::in_step(const std::function<void()>& body) {
  try {
    waiting(body);
  } catch (...) {
    is_over_ = true;
    throw;
  }
}

Meetings::Difference Meetings::find_difference(Dissent dissent, std::span<const uint64_t> items,
                                               const std::function<std::string(size_t)>& describe) {
  std::vector<Reader> lists = meet(Topic::More, Writer().numbers(items));
  const std::vector<int64_t> dissenting = lists[dissent.rank].numbers();
  const std::vector<int64_t> usual = lists[dissent.reference].numbers();
  const size_t index = std::ranges::mismatch(dissenting, usual).in1 - dissenting.begin();
  std::vector<Reader> texts =
      meet(Topic::More, Writer().text(index < items.size() ? describe(index) : "nothing more"));
  return {texts[dissent.rank].text(), texts[dissent.reference].text()};
}

void Meetings::fail_together(const std::string& message) {
  is_over_ = true;
  throw std::runtime_error("wholebatch: " + message);
}

void Meetings::announce(const std::exception_ptr& failure) noexcept {
  if (std::exchange(is_over_, true) || channel_.is_lost() || process_ != getpid()) {
    return;
  }
  try {
    exchange(Topic::Failure, account_of(failure).bytes());
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // The failure that was to be announced is the one to report.
  }
}

}  // namespace wholebatch::dist
