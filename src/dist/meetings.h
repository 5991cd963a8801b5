#pragma once

// Note [Meetings]
// Processes that issue different collectives hang or crash. So before any collective whose size
// depends on what a process is doing, all hold a meeting: an exchange of one fixed size, in which
// each says what it is about to do. Any two meetings pair up. A process that fails attends one last
// meeting to say why, and whatever the others came for, they hear it and raise. After a meeting
// that ends in an error every process knows so, and none holds another.
//
// A process that comes for a transfer needs only the help of the others, whatever they came for.
// They give it, and then meet again. See Note [Shards].

#include <deque>
#include <exception>
#include <functional>
#include <optional>
#include <span>

#include "dist/channel.h"
#include "dist/message.h"
#include "wholebatch/frontend.h"

namespace wholebatch::dist {

enum class Topic : uint8_t {
  Failure,
  Split,
  Read,
  Exit,
  Draw,
  Gradients,
  Buffers,
  Broadcast,
  Collective,
  Transfer,
  More
};

/// A process that differs from most, and one that does not.
struct Dissent {
  int rank = 0;
  int reference = 0;
};

/// Takes a value from each process. Nothing if all are equal.
std::optional<Dissent> find_dissent(std::span<const int64_t> values);

/// "rank 2"
std::string rank_name(int rank);

class Meetings {
 public:
  /// `frontend` names the user's line, and lets other threads run during a wait. It may be null.
  Meetings(c10d::ProcessGroup& group, Frontend* frontend);

  Channel& channel() { return channel_; }
  int rank() const { return channel_.rank(); }

  /// Every process's message, by rank. Throws if one has failed, or has come on another topic.
  /// `More` is for a meeting that an earlier one has made certain.
  std::vector<Reader> meet(Topic topic, const Writer& message = {});

  /// Carries out the transfers that a meeting has settled: a ticket for each rank, or a negative
  /// number.
  using Server = std::function<void(std::span<const int64_t> tickets)>;
  void set_server(Server server) { server_ = std::move(server); }
  /// Issues the next ticket, for what `hash` stands for. All processes must issue the same ones.
  int64_t issue_ticket(uint64_t hash);
  /// Returns when the server has carried out this transfer.
  void request(int64_t ticket);

  /// The first item that the two processes have differently, in the words of each. `describe` takes
  /// an index of `items`, which are hashes.
  struct Difference {
    std::string dissenting;
    std::string usual;
  };
  Difference find_difference(Dissent dissent, std::span<const uint64_t> items,
                             const std::function<std::string(size_t)>& describe);

  /// Throws for a fault that all processes have found together.
  [[noreturn]] void fail_together(const std::string& message);
  /// Tells the others of this process's failure, unless they know.
  void announce(const std::exception_ptr& failure) noexcept;
  /// Says that all processes have done their part, so that there is nothing left to announce.
  void close() { is_over_ = true; }

  /// Runs `body`, and announces what it throws.
  template <class Body>
  auto announcing(const Body& body) {
    try {
      return body();
    } catch (...) {
      announce(std::current_exception());
      throw;
    }
  }

  /// Runs collectives that a meeting has made certain. No meeting can follow a failure among them.
  void in_step(const std::function<void()>& body);

  /// Runs `body`, which waits for other processes.
  void waiting(const std::function<void()>& body);

 private:
  std::vector<Reader> exchange(Topic topic, const std::string& message);

  /// One exchange. Throws if a process has failed.
  std::vector<Reader> attend(Topic topic, const Writer& message, std::vector<int64_t>& topics);
  void compare_tickets();
  /// Returns for each rank the ticket that was served, or nothing if none was.
  std::vector<int64_t> serve(std::vector<Reader>& messages, std::span<const int64_t> topics);
  [[noreturn]] void fail_for_topics(Topic own, Dissent dissent);

  Channel channel_;
  Frontend* frontend_;
  /// A forked child has the group's memory, but is no member.
  int64_t process_;
  bool is_over_ = false;
  /// If it is over since another process was refused.
  std::exception_ptr refusal_;
  Server server_;
  int64_t issued_ = 0;
  /// How many tickets all have issued, the hashes of each rank's further ones, and those of our own
  /// that the others have yet to hear of.
  int64_t agreed_ = 0;
  std::vector<std::deque<int64_t>> ahead_;
  std::vector<uint64_t> untold_;
};

/// The next number of each message.
std::vector<int64_t> next_numbers(std::vector<Reader>& messages);

}  // namespace wholebatch::dist
