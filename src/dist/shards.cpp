#include "dist/shards.h"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include "aten/checksum.h"
#include "aten/internals.h"
#include "record/kernels.h"

namespace wholebatch::dist {
namespace {

/// Portions start at multiples of the widest element.
int64_t padded(int64_t bytes) {
  constexpr int64_t kAlignment = 16;
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

void add_to(const at::Tensor& sum, const at::Tensor& term) { sum.add_(term.to(sum.device())); }

}  // namespace

Shards::Shards(Meetings& meetings, record::Trace& trace)
    : meetings_(meetings), trace_(trace), rank_(meetings.rank()), size_(meetings.channel().size()) {
  meetings.set_server([this](std::span<const int64_t> tickets) { serve(tickets); });
}

int64_t Shards::issue(Ticket ticket, const std::string& name) {
  const Sharding& sharding = ticket.sharding;
  const int64_t bytes = (size_ - 1) * padded(sharding.most_portion_bytes());
  if (!incoming_.defined() || incoming_.numel() < bytes) {
    const KernelScope scope;
    const at::Device carrier = meetings_.channel().carrier(sharding.whole().element.device);
    outgoing_ = at::empty({bytes}, at::device(carrier).dtype(at::kByte));
    incoming_ = at::empty({bytes}, outgoing_.options());
  }
  const uint64_t hash = mixed(checksum(name) + (ticket.is_sum ? 1 : 0), sharding.hash());
  tickets_.push_back(std::move(ticket));
  return meetings_.issue_ticket(hash);
}

ir::ValueId Shards::unshard(const Sharding& sharding, ir::ValueId shard, const std::string& name) {
  const c10::IValue ticket = issue({.sharding = sharding, .shard = shard}, name);
  return tickets_.back().whole =
             trace_.add(*record::unshard_kernel(sharding.whole()), {}, {&ticket, 1});
}

ir::ValueId Shards::reshard(const Sharding& sharding, const at::Tensor& sum, ir::ValueId gradient,
                            bool are_replicas, const std::string& name) {
  const c10::IValue ticket =
      issue({.sharding = sharding, .is_sum = true, .sum = sum, .are_replicas = are_replicas}, name);
  return gradient == ir::kNone
             ? ir::kNone
             : trace_.add(*record::reshard_kernel(sharding.whole()), {{gradient}}, {&ticket, 1});
}

void Shards::finish_sums(const std::vector<bool>& reachable) {
  const auto needed = std::ranges::find_if(tickets_, [&](const Ticket& ticket) {
    return ticket.whole != ir::kNone && reachable[ticket.whole];
  });
  std::vector<Reader> all = meetings_.meet(Topic::More, Writer().number(needed - tickets_.begin()));
  const int64_t finished = std::ranges::min(next_numbers(all));
  tickets_.erase(tickets_.begin(), tickets_.begin() + finished);
  first_ += finished;
  std::ranges::for_each(tickets_, [](Ticket& ticket) { ticket.sum.reset(); });
}

Shards::Values Shards::offered() const {
  Values values;
  for (const Ticket& ticket : tickets_) {
    if (ticket.shard != ir::kNone) {
      values.push_back(ticket.shard);
    }
  }
  return values;
}

void Shards::renumber(const Values& renumbered) {
  for (Ticket& ticket : tickets_) {
    for (ir::ValueId* id : {&ticket.shard, &ticket.whole}) {
      *id = *id == ir::kNone ? ir::kNone : renumbered[*id];
    }
  }
}

void Shards::transfer(int64_t ticket, const at::Tensor& whole) {
  Ticket& own = at(ticket);
  if (own.is_sum && std::exchange(own.was_sent, true)) {
    return;
  }
  if (own.are_replicas) {
    for (int64_t portion = 0; portion < own.sharding.portions(); ++portion) {
      own.sharding.portion_of_shard(own.sum, portion)
          .copy_(own.sharding.portion_in_whole(whole, rank_, portion));
    }
    return;
  }
  whole_ = &whole;
  const auto forget = c10::make_scope_exit([&] { whole_ = nullptr; });
  meetings_.request(ticket);
}

void Shards::serve(std::span<const int64_t> tickets) {
  const KernelScope scope;
  std::vector<Ticket*> weights(size_);
  std::vector<Ticket*> sums(size_);
  for (int rank = 0; rank < size_; ++rank) {
    if (tickets[rank] >= 0) {
      Ticket& ticket = at(tickets[rank]);
      (ticket.is_sum ? sums : weights)[rank] = &ticket;
    }
  }
  meetings_.in_step([&] {
    serve_weights(weights);
    serve_sums(sums);
  });
  if (failure_) {
    std::rethrow_exception(failure_);
  }
}

namespace {

int64_t most_portions(const auto& tickets) {
  int64_t most = 0;
  for (const auto* ticket : tickets) {
    most = std::max(most, ticket != nullptr ? ticket->sharding.portions() : 0);
  }
  return most;
}

}  // namespace

void Shards::serve_weights(std::span<Ticket* const> wanted) {
  std::vector<at::Tensor> shards(size_);
  record::Inputs::Checked checked;
  for (int rank = 0; rank < size_; ++rank) {
    const Ticket* ticket = wanted[rank];
    if (ticket == nullptr || ticket->shard == ir::kNone ||
        !ticket->sharding.are_in_one_run(rank, rank_)) {
      continue;
    }
    try {
      shards[rank] = trace_.inputs().fetch(ticket->shard, trace_.type(ticket->shard), checked);
    } catch (const std::runtime_error&) {  // It has been overwritten. The step will fail on all.
      failure_ = std::current_exception();
      const TensorType type = trace_.type(ticket->shard);
      shards[rank] = meetings_.channel()
                         .scratch(type.geometry.bytes(), type.element.device)
                         .view(type.element.dtype)
                         .view(type.geometry.sizes);
    }
  }
  const Ticket* own = wanted[rank_];
  const std::vector<Ticket*> own_as(size_, wanted[rank_]);
  for (int64_t portion = 0; portion < most_portions(wanted); ++portion) {
    Portions sent(size_);
    Portions places(size_);
    for (int rank = 0; rank < size_; ++rank) {
      if (shards[rank].defined()) {
        sent[rank] = wanted[rank]->sharding.portion_of_shard(shards[rank], portion);
      }
      if (own != nullptr && own->sharding.are_in_one_run(rank, rank_)) {
        places[rank] = own->sharding.portion_in_whole(*whole_, rank, portion);
      }
    }
    const Portions arrived = exchange(sent, wanted, places, own_as);
    for (int rank = 0; rank < size_; ++rank) {
      if (arrived[rank].defined()) {
        places[rank].copy_(arrived[rank]);
      }
    }
  }
}

void Shards::serve_sums(std::span<Ticket* const> wanted) {
  const Ticket* own = wanted[rank_];
  const std::vector<Ticket*> own_as(size_, wanted[rank_]);
  for (int64_t portion = 0; portion < most_portions(wanted); ++portion) {
    Portions sent(size_);
    Portions places(size_);
    for (int rank = 0; rank < size_; ++rank) {
      if (own != nullptr) {
        sent[rank] = own->sharding.portion_in_whole(*whole_, rank, portion);
      }
      if (wanted[rank] != nullptr) {
        places[rank] = wanted[rank]->sharding.portion_of_shard(wanted[rank]->sum, portion);
      }
    }
    const Portions arrived = exchange(sent, own_as, places, wanted);
    for (int rank = 0; rank < size_; ++rank) {
      if (arrived[rank].defined()) {
        add_to(places[rank], arrived[rank]);
      }
    }
  }
}

Shards::Portions Shards::exchange(const Portions& sent, std::span<Ticket* const> sent_as,
                                  const Portions& expected, std::span<Ticket* const> expected_as) {
  struct Side {
    Portions places;
    std::vector<int64_t> sizes;
    at::Tensor bytes;
  };
  const auto lay_out = [&](const Portions& portions, std::span<Ticket* const> as,
                           const at::Tensor& buffer) {
    Side side{Portions(size_), std::vector<int64_t>(size_)};
    int64_t offset = 0;
    for (int rank = 0; rank < size_; ++rank) {
      if (rank != rank_ && portions[rank].defined() && portions[rank].numel() > 0) {
        const TensorType& type = as[rank]->sharding.whole();
        const int64_t bytes = portions[rank].numel() * type.geometry.itemsize;
        side.places[rank] =
            buffer.narrow(0, offset, bytes).view(type.element.dtype).view(portions[rank].sizes());
        offset += side.sizes[rank] = padded(bytes);
      }
    }
    side.bytes = buffer.narrow(0, 0, offset);
    return side;
  };
  const Side out = lay_out(sent, sent_as, outgoing_);
  Side in = lay_out(expected, expected_as, incoming_);
  for (int rank = 0; rank < size_; ++rank) {
    if (out.places[rank].defined()) {
      out.places[rank].copy_(sent[rank]);
    }
  }
  if (size_ > 1) {
    meetings_.channel().all_to_all(out.bytes, out.sizes, in.bytes, in.sizes);
  }
  in.places[rank_] = sent[rank_];
  return std::move(in.places);
}

}  // namespace wholebatch::dist
