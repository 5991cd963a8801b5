#include "dist/replicas.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <numeric>

#include "aten/checksum.h"
#include "aten/tensor_state.h"
#include "aten/tensor_type.h"

namespace wholebatch::dist {
namespace {

constexpr int64_t kBucketBytes = int64_t{16} << 20;
/// Under a budget a bucket has this share of all, but no less than so many bytes.
constexpr int64_t kBudgetedShare = 8;
constexpr int64_t kLeastBucketBytes = int64_t{1} << 20;

/// A tensor that travels. With no source it travels as zeros.
struct BucketItem {
  at::Tensor source;
  at::Tensor target;
};

/// Items of one dtype and device, which share a collective.
struct Bucket {
  at::ScalarType dtype;
  at::Device device;
  std::vector<BucketItem> items;
  int64_t numel = 0;

  int64_t bytes() const { return numel * static_cast<int64_t>(c10::elementSize(dtype)); }
};

std::vector<Bucket> fill_buckets(const std::vector<BucketItem>& items, bool widens, Buffer buffer) {
  int64_t all = 0;
  std::ranges::for_each(items,
                        [&](const BucketItem& item) { all += geometry_of(item.target).bytes(); });
  const int64_t most = buffer == Buffer::Scratch
                           ? kBucketBytes
                           : std::clamp(all / kBudgetedShare, kLeastBucketBytes, kBucketBytes);
  std::vector<Bucket> buckets;
  for (const BucketItem& item : items) {
    const at::ScalarType own = item.target.scalar_type();
    const at::ScalarType dtype = widens ? at::toOpMathType(own) : own;
    const auto bytes = item.target.numel() * static_cast<int64_t>(c10::elementSize(dtype));
    auto bucket = std::ranges::find_if(buckets, [&](const Bucket& other) {
      return other.dtype == dtype && other.device.type() == item.target.device().type() &&
             other.bytes() + bytes <= most;
    });
    if (bucket == buckets.end()) {
      bucket = buckets.insert(bucket, {dtype, item.target.device()});
    }
    bucket->items.push_back(item);
    bucket->numel += item.target.numel();
  }
  std::erase_if(buckets, [](const Bucket& bucket) { return bucket.numel == 0; });
  return buckets;
}

/// Passes the items through `collective` a bucket at a time. Half precision is summed in float32.
void send(Meetings& meetings, const std::vector<BucketItem>& items, bool sums, Buffer kind,
          const std::function<void(const at::Tensor&)>& collective) {
  const std::vector<Bucket> buckets = fill_buckets(items, sums, kind);
  const auto is_in_place = [&](const Bucket& bucket) {
    const at::Tensor& target = bucket.items[0].target;
    return bucket.items.size() == 1 && target.is_contiguous() &&
           element_of(target) == Element{bucket.dtype, meetings.channel().carrier(bucket.device)};
  };
  std::unordered_map<at::Device, at::Tensor> buffers;
  for (const Bucket& bucket : buckets) {
    at::Tensor& buffer = buffers[bucket.device];
    if (!is_in_place(bucket) && (!buffer.defined() || buffer.numel() < bucket.bytes())) {
      buffer.reset();
      const at::Device carrier = meetings.channel().carrier(bucket.device);
      buffer = kind == Buffer::Scratch
                   ? meetings.channel().scratch(bucket.bytes(), carrier)
                   : at::empty({bucket.bytes()}, at::device(carrier).dtype(at::kByte));
    }
  }
  meetings.meet(Topic::More);  // All have the memory that they need.

  const auto send_one = [&](const Bucket& bucket) {
    const at::Tensor flat =
        is_in_place(bucket)
            ? bucket.items[0].target.view(-1)
            : buffers[bucket.device].narrow(0, 0, bucket.bytes()).view(bucket.dtype);
    std::vector<at::Tensor> places;
    for (int64_t begin = 0; const BucketItem& item : bucket.items) {
      const at::Tensor& place =
          places.emplace_back(flat.narrow(0, begin, item.target.numel()).view(item.target.sizes()));
      item.source.defined() ? place.copy_(item.source) : place.zero_();
      begin += place.numel();
    }
    collective(flat);
    for (size_t i = 0; i < places.size(); ++i) {
      bucket.items[i].target.copy_(places[i]);
    }
  };
  meetings.in_step([&] { std::ranges::for_each(buckets, send_one); });
}

void average(Meetings& meetings, const std::vector<BucketItem>& items, double share,
             Buffer buffer) {
  send(meetings, items, /*sums=*/true, buffer, [&](const at::Tensor& flat) {
    meetings.channel().wait(meetings.channel().start_sum(flat.mul_(share)));
  });
}

std::string describe(const at::Tensor& tensor) {
  return c10::str("a tensor of shape ", tensor.sizes(), " (", tensor.scalar_type(), ", ",
                  tensor.device().type(), ")");
}

/// The first meeting of a call, at which the processes find that they have like tensors.
std::vector<Reader> meet_over(Meetings& meetings, Topic topic,
                              const std::vector<at::Tensor>& tensors, const Writer& message) {
  std::vector<uint64_t> hashes;
  for (const at::Tensor& tensor : tensors) {
    if (!is_strided(tensor) || tensor.is_meta() || is_python_subclass(tensor)) {
      throw std::invalid_argument(
          "wholebatch: only dense, unsharded tensors with data can be replicated, and item " +
          std::to_string(hashes.size()) + " is none.");
    }
    hashes.push_back(checksum(describe(tensor)));
  }
  const uint64_t sum = std::accumulate(hashes.begin(), hashes.end(), uint64_t{0}, mixed);
  std::vector<Reader> all =
      meetings.meet(topic, Writer().number(static_cast<int64_t>(sum)).append(message));
  if (const auto dissent = find_dissent(next_numbers(all))) {
    const auto [dissenting, usual] = meetings.find_difference(*dissent, hashes, [&](size_t index) {
      return c10::str(describe(tensors[index]), " as item ", index);
    });
    meetings.fail_together(rank_name(dissent->rank) + " has " + dissenting + ", where " +
                           rank_name(dissent->reference) + " has " + usual +
                           ". All processes must pass replicas of the same model.");
  }
  return all;
}

void write_tensor(Writer& writer, const at::Tensor& tensor) {
  const at::Tensor host = tensor.cpu().resolve_conj().contiguous();
  writer.numbers(host.sizes());
  writer.text({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
}

at::Tensor read_tensor(Reader& reader, at::ScalarType dtype) {
  const std::vector<int64_t> sizes = reader.numbers();
  return at::from_blob(reader.text().data(), sizes, dtype).clone();
}

/// Each process sends the entries that it has, which every backend can carry.
at::Tensor sparse_mean(Meetings& meetings, const at::Tensor& parameter, at::ScalarType dtype,
                       double share) {
  const bool has_entries = parameter.grad().defined();
  Writer writer;
  writer.number(has_entries ? 1 : 0);
  if (has_entries) {
    const at::Tensor own = parameter.grad().coalesce();
    const int64_t count = share > 0 ? own._nnz() : 0;
    write_tensor(writer, own._indices().narrow(1, 0, count));
    write_tensor(writer, own._values().narrow(0, 0, count).to(dtype).mul(share));
  }
  std::vector<at::Tensor> indices;
  std::vector<at::Tensor> values;
  for (Reader& reader : meetings.meet(Topic::More, writer)) {
    if (reader.number() != 0) {
      indices.push_back(read_tensor(reader, at::kLong));
      values.push_back(read_tensor(reader, dtype));
    }
  }
  return at::sparse_coo_tensor(at::cat(indices, 1), at::cat(values), parameter.sizes(),
                               at::TensorOptions(dtype), /*is_coalesced=*/false)
      .coalesce()
      .to(parameter.device());
}

/// What the processes have of one parameter's gradient.
struct Gradient {
  std::optional<at::ScalarType> dtype;
  bool is_dense = false;

  /// Zero where there is none.
  static int64_t code_of(const at::Tensor& gradient) {
    return gradient.defined() ? 2 * (static_cast<int64_t>(gradient.scalar_type()) + 1) +
                                    (gradient.is_sparse() ? 0 : 1)
                              : 0;
  }

  void add(int64_t code) {
    if (code != 0) {
      dtype = static_cast<at::ScalarType>(code / 2 - 1);
      is_dense |= code % 2 != 0;
    }
  }
};

}  // namespace

void average_gradients(Meetings& meetings, const std::vector<at::Tensor>& parameters, double weight,
                       Buffer buffer) {
  if (!std::isfinite(weight) || weight < 0) {
    throw std::invalid_argument(
        c10::str("wholebatch: weight must be finite and not negative, but is ", weight,
                 ". Give the number of this process's tasks."));
  }
  Writer writer;
  writer.number(std::bit_cast<int64_t>(weight));
  for (const at::Tensor& parameter : parameters) {
    writer.number(Gradient::code_of(parameter.grad()));
  }
  double total = 0;
  std::vector<Gradient> gradients(parameters.size());
  for (Reader& reader : meet_over(meetings, Topic::Gradients, parameters, writer)) {
    total += std::bit_cast<double>(reader.number());
    std::ranges::for_each(gradients, [&](Gradient& gradient) { gradient.add(reader.number()); });
  }
  if (total == 0) {
    meetings.close();
    throw std::invalid_argument(
        "wholebatch: weight is 0 on every rank, so the gradients have no mean. Skip this step.");
  }

  std::vector<at::Tensor> means(parameters.size());
  std::vector<BucketItem> items;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& own = parameters[i].grad();
    const std::optional<at::ScalarType> dtype = gradients[i].dtype;
    if (dtype && !gradients[i].is_dense) {
      means[i] = sparse_mean(meetings, parameters[i], *dtype, weight / total);
    } else if (dtype) {
      const bool is_usable = own.defined() && is_strided(own) && own.scalar_type() == dtype &&
                             own.is_non_overlapping_and_dense() && !own.is_inference();
      means[i] = is_usable ? own : at::empty_like(parameters[i], *dtype);
      items.push_back({own.defined() && weight > 0 ? own.to_dense() : at::Tensor(), means[i]});
    }
  }
  average(meetings, items, weight / total, buffer);
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].mutable_grad() = means[i];
  }
}

std::vector<at::Tensor> find_unequal(Meetings& meetings, Topic topic,
                                     const std::vector<at::Tensor>& tensors) {
  std::vector<at::Tensor> dense = tensors;
  std::ranges::replace_if(dense, std::not_fn(is_strided), at::Tensor());
  Writer sums;
  for (const uint64_t sum : checksums(dense)) {
    sums.number(static_cast<int64_t>(sum));
  }
  std::vector<Reader> all = meet_over(meetings, topic, tensors, sums);
  std::vector<at::Tensor> unequal;
  for (const at::Tensor& tensor : tensors) {
    if (find_dissent(next_numbers(all))) {
      unequal.push_back(tensor);
    }
  }
  return unequal;
}

void average_buffers(Meetings& meetings, const std::vector<at::Tensor>& buffers) {
  std::vector<BucketItem> averaged;
  std::vector<at::Tensor> counters;
  Writer counts;
  for (const at::Tensor& buffer : find_unequal(meetings, Topic::Buffers, buffers)) {
    const at::Tensor elements = unexpanded(buffer);
    if (buffer.is_floating_point() || buffer.is_complex()) {
      averaged.push_back({elements, elements});
    } else {
      write_tensor(counts, counters.emplace_back(elements));
    }
  }
  std::vector<Reader> all = meetings.meet(Topic::More, counts);
  average(meetings, averaged, 1.0 / meetings.channel().size(), Buffer::Scratch);
  for (const at::Tensor& counter : counters) {
    std::vector<at::Tensor> values;
    std::ranges::transform(all, std::back_inserter(values), [&](Reader& reader) {
      return read_tensor(reader, counter.scalar_type());
    });
    counter.copy_(at::stack(values).amax(0));
  }
}

void broadcast(Meetings& meetings, const std::vector<at::Tensor>& tensors, Buffer buffer) {
  meet_over(meetings, Topic::Broadcast, tensors, {});
  std::vector<BucketItem> items;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor elements = unexpanded(tensor);
    items.push_back({elements, elements});
  }
  send(meetings, items, /*sums=*/false, buffer,
       [&](const at::Tensor& flat) { meetings.channel().broadcast(flat); });
}

}  // namespace wholebatch::dist
