#include "dist/global_batch.h"

#include <ATen/core/grad_mode.h>

#include <numeric>

#include "aten/internals.h"
#include "aten/tensor_state.h"

namespace wholebatch::dist {
namespace {

/// What one process says of a tensor that it splits.
struct Offer {
  std::vector<int64_t> sizes;
  /// The dimensions in memory, from the innermost.
  std::vector<int64_t> order;
  int64_t dim = 0;
  at::ScalarType dtype = at::kByte;
  at::DeviceType device = at::kCPU;
  bool requires_grad = false;

  explicit Offer(const Batched& member)
      : sizes(member.tensor.sizes().vec()),
        order(sizes.size()),
        dim(member.dim),
        dtype(member.tensor.scalar_type()),
        device(member.tensor.device().type()),
        requires_grad(member.tensor.requires_grad() && at::GradMode::is_enabled()) {
    std::iota(order.rbegin(), order.rend(), 0);
    if (const ir::Geometry dense = geometry_of(member.tensor).densified(); !dense.is_contiguous()) {
      std::ranges::stable_sort(order, {}, [&](int64_t index) { return dense.strides[index]; });
    }
  }

  explicit Offer(Reader& reader)
      : sizes(reader.numbers()),
        order(reader.numbers()),
        dim(reader.number()),
        dtype(static_cast<at::ScalarType>(reader.number())),
        device(static_cast<at::DeviceType>(reader.number())),
        requires_grad(reader.number() != 0) {}

  void write(Writer& writer) const {
    writer.numbers(sizes).numbers(order).number(dim).number(static_cast<int64_t>(dtype));
    writer.number(static_cast<int64_t>(device)).number(requires_grad ? 1 : 0);
  }

  int64_t rows() const { return sizes[dim]; }

  /// All that must be the same on the processes that have rows.
  std::string describe() const {
    std::string shape;
    for (int64_t i = 0; i < std::ssize(sizes); ++i) {
      shape += c10::str(i == 0 ? "" : ", ", i == dim ? "rows" : std::to_string(sizes[i]));
    }
    return c10::str("the shape [", shape, "] (", dtype, ", ", device,
                    requires_grad ? ", requires grad)" : ")");
  }

  /// The dense type with this many rows.
  TensorType type(int64_t count, at::Device own_device) const {
    ir::Geometry geometry{sizes, sizes, 0, static_cast<int64_t>(c10::elementSize(dtype))};
    geometry.sizes[dim] = count;
    for (int64_t stride = 1; const int64_t index : order) {
      geometry.strides[index] = stride;
      stride *= std::max<int64_t>(geometry.sizes[index], 1);
    }
    return {geometry, {dtype, own_device}};
  }
};

/// The offer of the process with the most rows, once the others are found to agree with it. One
/// with no rows has no length to pad to, so only its device counts.
const Offer& agreed(const std::vector<Offer>& offers, const std::string& name, Meetings& meetings) {
  const auto fullest = std::ranges::max_element(offers, {}, &Offer::rows);
  for (int rank = 0; rank < std::ssize(offers); ++rank) {
    const Offer& offer = offers[rank];
    if (offer.rows() > 0 ? offer.describe() != fullest->describe()
                         : offer.device != fullest->device) {
      meetings.fail_together(
          rank_name(rank) + " splits " + name + " with " + offer.describe() + ", and " +
          rank_name(static_cast<int>(fullest - offers.begin())) + " with " + fullest->describe() +
          ". Only the number of rows may differ between processes: pad to a common length.");
    }
  }
  return *fullest;
}

ir::Rows overlap(ir::Rows a, ir::Rows b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max<int64_t>(0, std::min(a.end(), b.end()) - begin)};
}

}  // namespace

bool GlobalBatches::is_global(const at::Tensor& tensor) {
  return storages_.is_traced(tensor) && is_shared(trace_, storages_.read(tensor));
}

void GlobalBatches::join(const std::vector<Batched*>& members) {
  Meetings& meetings = peers_.meetings();
  Writer message;
  message.number(std::ssize(members));
  for (const Batched* member : members) {
    const Offer offer(*member);
    if (offer.requires_grad && !member->tensor.is_leaf()) {
      throw std::invalid_argument(
          "wholebatch: " + member->name +
          " was computed from tensors that require grad, whose gradients would then come from this "
          "process's rows alone. With batch_across, split the inputs first, or detach() it.");
    }
    recorder_.prepare_split(member->tensor);
    offer.write(message);
  }
  std::vector<Reader> all = meetings.meet(Topic::Split, message);
  const std::vector<int64_t> counts = next_numbers(all);
  if (const auto dissent = find_dissent(counts)) {
    meetings.fail_together(c10::str(
        rank_name(dissent->rank), " splits ", counts[dissent->rank], " tensors, and ",
        rank_name(dissent->reference), " splits ", counts[dissent->reference],
        ". All processes must split the same tree. One with no rows passes tensors of length 0."));
  }

  for (Batched* member : members) {
    std::vector<Offer> offers;
    std::vector<int64_t> bounds{0};
    for (Reader& reader : all) {
      bounds.push_back(bounds.back() + offers.emplace_back(reader).rows());
    }
    const Offer& offer = agreed(offers, member->name, meetings);
    const int64_t rows = bounds.back();
    if (rows > INT32_MAX) {
      meetings.fail_together("a global batch may have at most 2^31 - 1 rows.");
    }
    const Spread held{meetings.rank(), meetings.channel().size(), {{rows, bounds}}};
    const at::Tensor global =
        make_global(*member, offer.type(rows, member->tensor.device()), offer.dim, held);
    if (offer.requires_grad) {
      global.set_requires_grad(true);
      leaves_.push_back({member->tensor, global, offer.dim, held.own(rows)});
    }
    member->tensor = global;
    member->dim = offer.dim;
  }
}

at::Tensor GlobalBatches::make_global(const Batched& member, const TensorType& type, int64_t dim,
                                      const Spread& held) {
  const int64_t rows = type.geometry.sizes[dim];
  if (rows < 2 || type.geometry.numel() == 0) {  // Too short to be split, so all take all of it.
    const at::Tensor all =
        move_rows(member, type, dim, held, [&](int) { return ir::Rows{0, rows}; });
    const KernelScope scope;
    at::Tensor global = allocate(type.geometry, type.element).copy_(all);
    storages_.track(global).birth = record::Tracked::Birth::Inside;
    recorder_.split(global, dim);
    return global;
  }
  // Two batches of one size may meet row by row, so a later one is shared out as the first is.
  Spread& spread = peers_.spread();
  const std::vector<int64_t>& bounds = held.bounds.at(rows);
  const bool is_in_place = spread.bounds.try_emplace(rows, bounds).first->second == bounds;
  const at::Tensor own = is_in_place ? member.tensor
                                     : move_rows(member, type, dim, held,
                                                 [&](int r) { return spread.share(rows, r); });
  const ir::Layout batch{static_cast<int32_t>(dim), static_cast<int32_t>(rows), 1};
  const ir::ValueId input = trace_.add_input(type, batch, record::Descent::Data);
  peers_.own_rows().emplace(input, storages_.read(own));
  // The copy is a split value like any other, which is gathered if something needs it whole.
  return storages_.make_placeholder(trace_.add_copy(input));
}

/// Gives each process the rows that are `wanted_by` it, of those that are `held` so.
at::Tensor GlobalBatches::move_rows(const Batched& member, const TensorType& type, int64_t dim,
                                    const Spread& held,
                                    const std::function<ir::Rows(int)>& wanted_by) {
  const KernelScope scope;
  Meetings& meetings = peers_.meetings();
  const int64_t rows = type.geometry.sizes[dim];
  const Element element{type.element.dtype, meetings.channel().carrier(type.element.device)};
  const auto rows_first = [&](int64_t count) {
    ir::Shape sizes = type.geometry.sizes;
    sizes.erase(sizes.begin() + dim);
    sizes.insert(sizes.begin(), count);
    return allocate(ir::contiguous(sizes, type.geometry.itemsize), element);
  };
  const at::Tensor received = rows_first(wanted_by(held.rank).count);
  if (type.geometry.numel() > 0 && !type.element.device.is_meta()) {
    const int64_t row = type.geometry.bytes() / rows;
    std::vector<int64_t> sent_sizes;
    std::vector<int64_t> received_sizes;
    for (int rank = 0; rank < held.size; ++rank) {
      sent_sizes.push_back(row * overlap(held.own(rows), wanted_by(rank)).count);
      received_sizes.push_back(row * overlap(held.share(rows, rank), wanted_by(held.rank)).count);
    }
    const at::Tensor sent = rows_first(std::reduce(sent_sizes.begin(), sent_sizes.end()) / row);
    for (int64_t rank = 0, next = 0; rank < held.size; ++rank) {
      if (const ir::Rows part = overlap(held.own(rows), wanted_by(static_cast<int>(rank)));
          part.count > 0) {
        sent.narrow(0, std::exchange(next, next + part.count), part.count)
            .copy_(member.tensor.movedim(dim, 0).narrow(0, part.begin - held.own(rows).begin,
                                                        part.count));
      }
    }
    meetings.meet(Topic::More);  // All have the memory that they need.
    meetings.waiting([&] {
      meetings.channel().all_to_all(bytes_of(sent), sent_sizes, bytes_of(received), received_sizes);
    });
  }
  return received.to(type.element.device).movedim(0, dim);
}

void GlobalBatches::note_call(const c10::OperatorHandle& op, const Stack& returns) {
  const std::string& name = op.operator_name().name;
  if ((name.starts_with("aten::empty") || name.starts_with("aten::new_empty")) &&
      !op.schema().is_mutable()) {
    const at::Tensor& result = returns[0].toTensor();
    if (is_strided(result) && !result.is_meta() && !storages_.is_pending(result)) {
      const KernelScope scope;
      bytes_of(result).zero_();
    }
  }
}

std::vector<at::Tensor> GlobalBatches::private_gradients(const record::Journal& journal,
                                                         record::Runner& runner) {
  std::vector<at::Tensor> gradients;
  std::vector<size_t> waiting;
  std::vector<ir::ValueId> values;
  for (const at::Tensor& gradient : journal.gradients()) {
    const record::Tracked* tracked = storages_.find(gradient);
    const auto is_shared_value = [&](ir::ValueId id) { return is_shared(trace_, id); };
    if (!is_strided(gradient) || is_python_subclass(gradient) ||
        (tracked != nullptr &&
         (!tracked->marks.empty() ||
          std::ranges::any_of(tracked->segments, is_shared_value, &record::Segment::value)))) {
      continue;
    }
    if (storages_.is_pending(gradient)) {
      waiting.push_back(gradients.size());
      values.push_back(storages_.read(gradient));
    }
    gradients.push_back(gradient);
  }
  for (size_t i = 0; at::Tensor& data : runner.read(values, "the comparison of gradients")) {
    gradients[waiting[i++]] = std::move(data);
  }
  return gradients;
}

bool GlobalBatches::awaits_gradient(const at::Tensor& tensor) const {
  return std::ranges::any_of(leaves_, [&](const Leaf& leaf) {
    return leaf.own.is_same(tensor) && record::grad_of(leaf.global).defined();
  });
}

void GlobalBatches::return_gradients() {
  const KernelScope scope;
  for (const Leaf& leaf : leaves_) {
    const at::Tensor global = record::grad_of(leaf.global);
    if (global.defined() && leaf.own.requires_grad() && leaf.own.is_leaf()) {
      const at::Tensor rows = global.to_dense()
                                  .narrow(leaf.dim, leaf.share.begin, leaf.share.count)
                                  .reshape(leaf.own.sizes())
                                  .to(leaf.own.scalar_type());
      at::Tensor& gradient = leaf.own.mutable_grad();
      gradient = gradient.defined() ? gradient.add_(rows) : rows.clone();
    }
  }
}

}  // namespace wholebatch::dist
