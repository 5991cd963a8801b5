#include "dist/channel.h"

#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "aten/internals.h"
#include "aten/storage.h"
#include "aten/tensor_type.h"
#include "run/uncounted.h"

namespace wholebatch::dist {
namespace {

/// Every exchange starts with one frame of this size from each process: the length of its message,
/// and as much of it as fits.
constexpr size_t kFrameBytes = 1024;

/// A backend's threads let go of a tensor some time after the collective has ended. They get one
/// that owns nothing, so that when memory is freed or reused never depends on that.
at::Tensor lent(const at::Tensor& tensor) {
  return tensor_over(borrow_data(tensor.storage()), geometry_of(tensor), element_of(tensor));
}

template <class Group, class... Arguments>
auto all_to_all_single(Group& group, Arguments&... arguments) {
  if constexpr (requires { group.all_to_all_single(arguments...); }) {
    return group.all_to_all_single(arguments...);
  } else {
    return group.alltoall_base(arguments...);  // Its name in older versions.
  }
}

}  // namespace

class Channel::Transfer {
 public:
  explicit Transfer(std::vector<at::Tensor> held) : tensors(std::move(held)) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  ~Transfer() {
    try {
      wait();
    } catch (...) {  // NOLINT(bugprone-empty-catch)
      // Only an error that is already on its way abandons a transfer.
    }
  }

  void wait() {
    if (const auto started = std::exchange(work, nullptr)) {
      started->wait();
    }
  }

  std::vector<at::Tensor> tensors;
  c10::intrusive_ptr<c10d::Work> work;
};

Channel::Channel(c10d::ProcessGroup& group)
    : group_(&group),
      rank_(group.getRank()),
      size_(group.getSize()),
      devices_(group.getDeviceTypes()) {
  if (devices_.empty()) {
    throw std::invalid_argument(
        "wholebatch: this process group has no backend. Make it with "
        "torch.distributed.init_process_group or new_group.");
  }
}

at::Device Channel::carrier(at::Device device) const {
  for (const at::Device candidate : {device, at::Device(at::kCPU)}) {
    if (std::ranges::find(devices_, candidate.type(), &at::Device::type) != devices_.end()) {
      return candidate;
    }
  }
  const auto bound = group_->getBoundDeviceId();
  return bound ? *bound : current_device(devices_[0].type());
}

at::Tensor Channel::scratch(int64_t bytes, at::Device device) const {
  const KernelScope scope;
  const TensorType type = bytes_type({0, bytes}, carrier(device));
  if (!type.element.device.is_cpu()) {
    return allocate(type.geometry, type.element).zero_();
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, c10::GetDefaultCPUAllocator());
  return tensor_over(std::move(storage), type.geometry, type.element).zero_();
}

template <class Body>
void Channel::attempt(Body body) {
  std::string reason;
  try {
    TORCH_CHECK(!is_lost_, "An earlier collective has failed.");
    const KernelScope scope;
    // Some releases of Gloo stage a collective on this thread, and others on their own. A refusal
    // here would leave the other processes waiting.
    const run::Uncounted backend;
    body();
    return;
  } catch (const c10::Error& error) {
    reason = error.what_without_backtrace();
  } catch (const std::exception& error) {
    reason = error.what();
  }
  is_lost_ = true;
  throw std::runtime_error(c10::str("wholebatch: rank ", rank_,
                                    " has lost its process group. Another process has died, or did "
                                    "not come within the group's timeout. The backend says: ",
                                    reason));
}

/// The last of `tensors` takes the result.
template <class Issue>
Channel::Pending Channel::start(std::vector<at::Tensor> tensors, Issue issue) {
  ++traffic_.collectives;
  traffic_.bytes += static_cast<int64_t>(tensors.back().nbytes());
  auto pending = std::make_shared<Transfer>(tensors);
  std::ranges::transform(tensors, tensors.begin(), lent);
  attempt([&] { pending->work = issue(tensors); });
  return pending;
}

void Channel::wait(const Pending& pending) {
  attempt([&] { pending->wait(); });
}

Channel::Pending Channel::start_sum(const at::Tensor& tensor) {
  return start({tensor}, [&](std::vector<at::Tensor>& tensors) {
    tensors[0] = tensors[0].is_complex() ? at::view_as_real(tensors[0]) : tensors[0];
    return group_->allreduce(tensors);
  });
}

void Channel::gather(const at::Tensor& own, const at::Tensor& all) {
  wait(start({own, all}, [&](std::vector<at::Tensor>& tensors) {
    std::vector<std::vector<at::Tensor>> rows{tensors[1].view({size_, own.numel()}).unbind()};
    tensors.pop_back();
    return group_->allgather(rows, tensors);
  }));
}

void Channel::broadcast(const at::Tensor& tensor) {
  wait(start({bytes_of(tensor)},
             [&](std::vector<at::Tensor>& tensors) { return group_->broadcast(tensors); }));
}

void Channel::all_to_all(const at::Tensor& sent, std::vector<int64_t> sent_sizes,
                         const at::Tensor& received, std::vector<int64_t> received_sizes) {
  wait(start({sent, received}, [&](std::vector<at::Tensor>& tensors) {
    return all_to_all_single(*group_, tensors[1], tensors[0], received_sizes, sent_sizes);
  }));
}

std::vector<std::string> Channel::gather_padded(std::string_view own, size_t size) {
  const KernelScope scope;
  const auto bytes = static_cast<int64_t>(size);
  std::string padded(own);
  padded.resize(size);
  const at::Tensor sent = scratch(bytes, at::kCPU);
  const at::Tensor all = scratch(bytes * size_, at::kCPU);
  sent.copy_(at::from_blob(padded.data(), {bytes}, at::kByte));
  gather(sent, all);
  padded.resize(size * size_);
  at::from_blob(padded.data(), {bytes * size_}, at::kByte).copy_(all);
  std::vector<std::string> parts;
  for (size_t begin = 0; begin < padded.size(); begin += size) {
    parts.push_back(padded.substr(begin, size));
  }
  return parts;
}

std::vector<std::string> Channel::exchange(const std::string& message) {
  const auto length_of = [](const std::string& framed) {
    uint64_t length = 0;
    std::memcpy(&length, framed.data(), sizeof(length));
    return length;
  };
  std::string own(sizeof(uint64_t), '\0');
  const uint64_t length = own.size() + message.size();
  std::memcpy(own.data(), &length, sizeof(length));
  own += message;

  std::vector<std::string> all = gather_padded(own, kFrameBytes);
  if (const uint64_t longest = length_of(std::ranges::max(all, {}, length_of));
      longest > kFrameBytes) {
    all = gather_padded(own, longest);
  }
  for (std::string& framed : all) {
    framed = framed.substr(sizeof(length), length_of(framed) - sizeof(length));
  }
  return all;
}

std::optional<int64_t> members_of(const c10::FunctionSchema& schema,
                                  const std::vector<c10::IValue>& arguments) {
  if (schema.name().find("send") != std::string::npos ||
      schema.name().find("recv") != std::string::npos ||
      schema.name().find("p2p") != std::string::npos) {
    return 0;
  }
  const auto index = schema.argumentIndexWithName(
      schema.name().starts_with("c10d::") ? "process_group" : "group_name");
  if (!index) {
    return std::nullopt;
  }
  const c10::IValue& group = arguments[*index];
  if (group.isString()) {
    return c10d::resolve_process_group(group.toStringRef())->getSize();
  }
  return group.isCustomClass() ? group.toCustomClass<c10d::ProcessGroup>()->getSize() : 0;
}

at::Tensor bytes_of(const at::Tensor& dense) {
  const TensorType type = bytes_type(geometry_of(dense).span(), dense.device());
  return tensor_over(dense.storage(), type.geometry, type.element);
}

}  // namespace wholebatch::dist
