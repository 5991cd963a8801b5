#pragma once

// The collectives of a process group. All use of c10d is here.

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace c10d {
class ProcessGroup;
}

namespace wholebatch::dist {

struct Traffic {
  int64_t collectives = 0;
  /// Of the collectives' results on one process.
  int64_t bytes = 0;
};

/// Tensors must be contiguous, and on a device that is its own `carrier`. If a collective fails,
/// the call throws and the channel is lost for good.
class Channel {
 public:
  /// A collective that has been started. It holds its tensors until it has ended.
  class Transfer;
  using Pending = std::shared_ptr<Transfer>;

  explicit Channel(c10d::ProcessGroup& group);

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool is_lost() const { return is_lost_; }
  Traffic traffic() const { return traffic_; }

  /// Where data on `device` must be to travel: there, if the group has a backend for it.
  at::Device carrier(at::Device device) const;
  /// Zeroed bytes that no budget refuses, for what must be sent whatever has gone wrong.
  at::Tensor scratch(int64_t bytes, at::Device device) const;

  /// Starts to replace a tensor by its sum over the processes, the same bits on each.
  Pending start_sum(const at::Tensor& tensor);
  void wait(const Pending& pending);
  /// Fills `all`, which has a row for each process, with their `own`.
  void gather(const at::Tensor& own, const at::Tensor& all);
  /// Replaces a tensor by that of rank 0.
  void broadcast(const at::Tensor& tensor);
  /// Sends `sent_sizes[r]` elements to rank `r`, and receives `received_sizes[r]` from it.
  void all_to_all(const at::Tensor& sent, std::vector<int64_t> sent_sizes,
                  const at::Tensor& received, std::vector<int64_t> received_sizes);

  /// Every process's message, by rank. Any two calls pair up, whatever their messages.
  std::vector<std::string> exchange(const std::string& message);

 private:
  template <class Body>
  void attempt(Body body);
  template <class Issue>
  Pending start(std::vector<at::Tensor> tensors, Issue issue);
  std::vector<std::string> gather_padded(std::string_view own, size_t size);

  c10d::ProcessGroup* group_;
  int rank_;
  int size_;
  std::vector<at::Device> devices_;
  bool is_lost_ = false;
  Traffic traffic_;
};

/// The size of the group whose processes all make this call of an operator of c10d. Zero if it is
/// between two of them, and nothing if it sends nothing.
std::optional<int64_t> members_of(const c10::FunctionSchema& schema,
                                  const std::vector<c10::IValue>& arguments);

/// A dense tensor's memory as a row of bytes.
at::Tensor bytes_of(const at::Tensor& dense);

}  // namespace wholebatch::dist
