#include "dist/courier.h"

#include <ranges>

#include "aten/internals.h"
#include "aten/kernel.h"
#include "run/rows.h"

namespace wholebatch::dist {
namespace {

using ir::Combiner;
using ir::Rows;
using plan::SlotId;
using run::Total;

at::Tensor allocate_bytes(int64_t bytes, at::Device device) {
  const TensorType type = bytes_type({0, bytes}, device);
  return allocate(type.geometry, type.element);
}

/// Bytes, from `offset` on, as a tensor of this geometry and dtype.
at::Tensor shown_as(const at::Tensor& bytes, int64_t offset, ir::Geometry geometry,
                    at::ScalarType dtype) {
  geometry.offset = offset / geometry.itemsize;
  return alias(bytes, geometry, {dtype, bytes.device()});
}

at::Tensor as_elements(const at::Tensor& bytes, at::ScalarType dtype) {
  const auto itemsize = static_cast<int64_t>(c10::elementSize(dtype));
  return shown_as(bytes, 0, ir::contiguous({bytes.numel() / itemsize}, itemsize), dtype);
}

/// Allocates nothing on a CPU: a process that failed here would not know that the others have left.
bool any_withdrew(const at::Tensor& packets) {
  const at::Tensor flags = packets.select(1, 0).cpu();
  const auto* data = flags.const_data_ptr<uint8_t>();
  return std::ranges::any_of(std::views::iota(int64_t{0}, flags.size(0)),
                             [&](int64_t rank) { return data[rank * flags.stride(0)] != 0; });
}

}  // namespace

Courier::Courier(const plan::Plan& plan, const Spread& spread, Meetings& meetings,
                 at::Device device)
    : plan_(plan),
      program_(*plan.program),
      spread_(spread),
      meetings_(meetings),
      channel_(meetings.channel()),
      device_(channel_.carrier(device)),
      rounds_(make_rounds(program_, plan.schedule->sweeps, spread)),
      carriers_(program_.slots.size(), ir::kNone) {
  if (std::ranges::any_of(program_.signatures, &ir::Signature::is_remote)) {
    unawaited_ = 0;
  }
  for (size_t round = 0; round < rounds_.size(); ++round) {
    add_buckets(round);
    for (const Packet& packet : rounds_[round].packets) {
      for (const Packet::Part& part : packet.parts) {
        carriers_[part.slot] = static_cast<int32_t>(deliveries_.size());
      }
      deliveries_.push_back({round, &packet});
    }
  }
}

TensorType Courier::type(SlotId id) const {
  return as_kernel(*program_.slots[id].signature).result_type(program_.slots[id].result);
}

TensorType Courier::accumulator_type(SlotId id, Combiner combiner) const {
  return Total::accumulator_type(type(id), combiner);
}

void Courier::add_buckets(size_t round) {
  const int64_t most = rounds_[round].bucket_bytes;
  const auto close = [&](Bucket bucket) {
    for (const SlotId id : bucket.totals) {
      carriers_[id] = static_cast<int32_t>(deliveries_.size());
    }
    deliveries_.push_back({round, std::move(bucket)});
  };
  const auto first = static_cast<int32_t>(deliveries_.size());
  std::vector<Bucket> open;
  for (const SlotId id : rounds_[round].sums) {
    const auto [geometry, element] = accumulator_type(id, Combiner::Sum);
    if (geometry.bytes() >= most) {
      close({element, {id}, geometry.bytes()});
      continue;
    }
    auto bucket = std::ranges::find(open, element, &Bucket::element);
    if (bucket == open.end()) {
      bucket = open.insert(bucket, {element});
    } else if (bucket->bytes + geometry.bytes() > most) {
      close(std::exchange(*bucket, {element}));
    }
    bucket->totals.push_back(id);
    bucket->bytes += geometry.bytes();
  }
  std::ranges::for_each(open, close);

  for (const plan::OpId barrier : plan_.schedule->sweeps[round]) {
    for (const SlotId result : program_.results(barrier)) {
      if (const SlotId total = program_.slots[result].total;
          total != ir::kNone && carriers_[total] >= first) {
        ++std::get<Bucket>(deliveries_[carriers_[total]].load).missing;
      }
    }
  }
}

void Courier::await_others(size_t round) {
  if (round >= unawaited_) {
    unawaited_ = round + 1;
    meetings_.meet(Topic::More);
  }
}

void Courier::begin_round() {
  if (!rounds_[round_].packets.empty()) {
    await_others(round_);
  }
}

bool Courier::adds_terms_to(SlotId total) const {
  return spread_.rank == 0 || carriers_[total] < static_cast<int32_t>(next_);
}

Courier::Bucket* Courier::next_bucket() {
  const bool is_due = next_ < deliveries_.size() && deliveries_[next_].round == round_;
  return is_due ? std::get_if<Bucket>(&deliveries_[next_].load) : nullptr;
}

void Courier::note_reduced(plan::OpId op, Wholes& wholes) {
  for (const SlotId result : program_.results(op)) {
    if (const SlotId total = program_.slots[result].total; total != ir::kNone) {
      Delivery& delivery = deliveries_[carriers_[total]];
      if (Bucket* bucket = std::get_if<Bucket>(&delivery.load);
          bucket && delivery.round == round_) {
        --bucket->missing;
      }
    }
  }
  for (Bucket* bucket = next_bucket(); bucket && bucket->missing == 0; bucket = next_bucket()) {
    send(*bucket, wholes);
  }
}

void Courier::finish_round(Wholes& wholes) {
  while (Bucket* bucket = next_bucket()) {
    send(*bucket, wholes);
  }
  const size_t first_packet = next_;
  while (next_ < deliveries_.size() && deliveries_[next_].round == round_) {
    exchange(*std::get<const Packet*>(deliveries_[next_].load), wholes);
  }
  for (size_t index = first_; index < first_packet; ++index) {
    receive(std::get<Bucket>(deliveries_[index].load), wholes);
  }
  first_ = next_;
  ++round_;
}

bool Courier::travels_in_place(const Bucket& bucket) const {
  return bucket.totals.size() == 1 &&
         channel_.carrier(bucket.element.device) == bucket.element.device;
}

// An accumulator is freed once it is in its bucket, so buckets under way take no memory of their
// own.
void Courier::send(Bucket& bucket, Wholes& wholes) {
  if (const at::Tensor own =
          travels_in_place(bucket) ? wholes.total(bucket.totals[0]).release() : at::Tensor();
      own.defined()) {
    bucket.flat = bytes_of(own);
  } else {
    bucket.flat = allocate_bytes(bucket.bytes, channel_.carrier(bucket.element.device));
    for (int64_t offset = 0; const SlotId id : bucket.totals) {
      const at::Tensor place =
          bucket.flat.narrow(0, offset, accumulator_type(id, Combiner::Sum).geometry.bytes());
      const at::Tensor sum = wholes.total(id).release();
      sum.defined() ? place.copy_(bytes_of(sum)) : place.zero_();
      offset += place.numel();
    }
  }
  const at::Tensor elements = as_elements(bucket.flat, bucket.element.dtype);
  ++next_;
  bucket.pending = channel_.start_sum(elements);
}

void Courier::receive(Bucket& bucket, Wholes& wholes) {
  channel_.wait(std::exchange(bucket.pending, nullptr));
  const at::Tensor flat = std::move(bucket.flat);
  for (int64_t offset = 0; const SlotId id : bucket.totals) {
    const int64_t bytes = accumulator_type(id, Combiner::Sum).geometry.bytes();
    const at::Tensor sum =
        travels_in_place(bucket)
            ? flat
            : allocate_bytes(bytes, bucket.element.device).copy_(flat.narrow(0, offset, bytes));
    wholes.total(id).restore(as_elements(sum, bucket.element.dtype));
    offset += bytes;
  }
}

void Courier::exchange(const Packet& packet, Wholes& wholes) {
  const at::Tensor own = allocate_bytes(packet.bytes, device_).zero_();
  for (const Packet::Part& part : packet.parts) {
    if (part.combiner == Combiner::None) {
      move_rows(part, spread_.rank, own, wholes);
    } else if (const at::Tensor partial = wholes.total(part.slot).release(); partial.defined()) {
      const at::Tensor bytes = bytes_of(partial);
      own.narrow(0, part.offset, bytes.numel()).copy_(bytes);
    }
  }
  const at::Tensor all =
      allocate_bytes(packet.bytes * spread_.size, device_).view({spread_.size, packet.bytes});
  ++next_;
  channel_.gather(own, all);
  if (any_withdrew(all)) {
    throw Recalled();
  }
  for (const Packet::Part& part : packet.parts) {
    if (part.combiner != Combiner::None) {
      merge(part, all, wholes);
      continue;
    }
    for (int rank = 0; rank < spread_.size; ++rank) {
      if (rank != spread_.rank) {
        move_rows(part, rank, all[rank], wholes);
      }
    }
  }
}

/// Copies this process's rows into a packet, or another's out of one.
void Courier::move_rows(const Packet::Part& part, int rank, const at::Tensor& bytes,
                        Wholes& wholes) {
  const SlotId source = program_.operands[program_.slots[part.slot].op][0];
  const ir::Layout layout = program_.slots[source].split;
  const ir::Rows share = spread_.share(layout.rows, rank);
  const Rows rows{share.begin + part.rows.begin,
                  std::min(part.rows.count, share.count - part.rows.begin)};
  const at::Tensor& whole = wholes.gathered(part.slot);
  if (rows.count <= 0) {
    return;
  }
  const at::Tensor piece = shown_as(
      bytes, part.offset, geometry_of(whole).piece(layout, rows.count), whole.scalar_type());
  if (rank == spread_.rank) {
    piece.copy_(run::take_rows(whole, layout, rows));
  } else {
    run::put_rows(whole, layout, rows, piece);
  }
}

// Every process combines the same partial results in the same order, and so gets the same bits.
void Courier::merge(const Packet::Part& part, const at::Tensor& all, Wholes& wholes) {
  const TensorType type = accumulator_type(part.slot, part.combiner);
  const at::Tensor partials = all.narrow(1, part.offset, type.geometry.bytes());
  int64_t count = 0;
  for (int rank = 0; rank < spread_.size; ++rank) {
    // A process without rows has sent zeros, which only a sum can take.
    if (part.combiner == Combiner::Sum ||
        spread_.share(plan_.sweeps[round_].rows, rank).count > 0) {
      if (count < rank) {
        partials[count].copy_(partials[rank]);
      }
      ++count;
    }
  }
  // With the processes along a last dimension, one half is combined into the other.
  const auto some = [&](int64_t first, int64_t number) {
    ir::Geometry stacked = type.geometry;
    stacked.sizes.push_back(number);
    stacked.strides.push_back(all.size(1) / stacked.itemsize);
    return shown_as(partials[first], 0, stacked, type.element.dtype);
  };
  for (; count > 1; count -= count / 2) {
    run::combine(some(0, count / 2), some(count - count / 2, count / 2), part.combiner);
  }
  const at::Tensor merged = allocate(type.geometry, type.element);
  bytes_of(merged).copy_(partials[0]);
  wholes.total(part.slot).restore(merged);
}

void Courier::withdraw() noexcept {
  try {
    const KernelScope scope;
    for (; next_ < deliveries_.size() && !channel_.is_lost(); ++next_) {
      await_others(deliveries_[next_].round);
      if (const auto* bucket = std::get_if<Bucket>(&deliveries_[next_].load)) {
        const at::Tensor zeros = channel_.scratch(bucket->bytes, bucket->element.device);
        channel_.wait(channel_.start_sum(as_elements(zeros, bucket->element.dtype)));
        continue;
      }
      const int64_t bytes = std::get<const Packet*>(deliveries_[next_].load)->bytes;
      channel_.gather(channel_.scratch(bytes, device_).fill_(1),
                      channel_.scratch(bytes * spread_.size, device_));
      return;
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch)
    // The group is lost, and the error that ended the run is the one to report.
  }
}

}  // namespace wholebatch::dist
