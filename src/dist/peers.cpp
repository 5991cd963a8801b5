#include "dist/peers.h"

#include <numeric>

#include "aten/checksum.h"
#include "aten/internals.h"

namespace wholebatch::dist {
namespace {

/// The collectives, and the order of the whole ops, which decides the bits of a sum of replicas.
uint64_t hash_of(const plan::Plan& plan, const Spread& spread) {
  uint64_t sum = 0;
  const auto add = [&](int64_t word) { sum = mixed(sum, word) + 1; };
  for (const plan::OpId id : plan.program->op_ids()) {
    add(static_cast<int64_t>(plan.program->ops[id].kind));
    std::ranges::for_each(plan.program->operands[id], add);
  }
  for (const plan::Stage stage : plan.schedule->stages) {
    add(stage.op);
  }
  for (const Round& round : make_rounds(*plan.program, plan.schedule->sweeps, spread)) {
    std::ranges::for_each(round.sums, add);
    std::ranges::for_each(round.packets, add, &Packet::bytes);
  }
  return sum;
}

/// " that aten::addmm takes"
std::string first_reader(const ir::Graph& graph, ir::ValueId leaf) {
  for (const ir::NodeId id : graph.nodes()) {
    if (const auto operands = graph.operands(id); std::ranges::count(operands, leaf) > 0) {
      return " that " + graph.node(id).signature->name + " takes";
    }
  }
  return "";
}

}  // namespace

Peers::Peers(Meetings& meetings, record::Trace& trace)
    : trace_(trace),
      meetings_(meetings),
      fingerprint_(trace),
      spread_(meetings_.rank(), meetings_.channel().size()) {}

std::vector<Reader> Peers::meet(Topic topic, const Claims& claims, const Writer& message) {
  const uint64_t sum =
      std::accumulate(claims.hashes.begin(), claims.hashes.end(), claims.hashes.size(), mixed);
  std::vector<Reader> all =
      meetings_.meet(topic, Writer().number(static_cast<int64_t>(sum)).append(message));
  if (const auto dissent = find_dissent(next_numbers(all))) {
    meetings_.fail_together(
        claims.complain(rank_name(dissent->rank), rank_name(dissent->reference),
                        meetings_.find_difference(*dissent, claims.hashes, claims.describe)));
  }
  return all;
}

std::vector<Peers::Values> Peers::unite(Topic topic, const Values& same,
                                        const std::vector<Values>& lists) {
  const std::vector<c10::IValue*> keys = fingerprint_.catch_up();
  Writer message;
  uint64_t named = 0;
  for (const ir::ValueId id : same) {
    named = mixed(named + 1, fingerprint_.number_of(id));
  }
  message.number(static_cast<int64_t>(named));
  for (const Values& list : lists) {
    std::vector<int64_t> numbers;
    for (const ir::ValueId id : list) {
      if (is_shared(trace_, id)) {
        numbers.push_back(fingerprint_.number_of(id));
      }
    }
    std::ranges::sort(numbers);
    std::adjacent_difference(numbers.begin(), numbers.end(), numbers.begin());
    message.numbers(numbers);
  }
  for (size_t i = 0; i < keys.size() && spread_.rank == 0; ++i) {
    message.number(keys[i]->toInt());
  }

  const auto complain = [](const auto& rank, const auto& reference, const auto& difference) {
    const bool looks_same = difference.dissenting == difference.usual;
    return "the processes have recorded different steps. " + rank + " has " +
           difference.dissenting + ", where " + reference + " has " +
           (looks_same ? "the same on other operands" : difference.usual) +
           ". All must run the same operators on the global batch, with the same shapes and "
           "numbers: take the same branches, and pad to a common length.";
  };
  const auto describe = [&](size_t index) { return fingerprint_.describe(index); };
  std::vector<Reader> all = meet(topic, {fingerprint_.hashes(), describe, complain}, message);
  if (const auto dissent = find_dissent(next_numbers(all))) {
    meetings_.fail_together(rank_name(dissent->rank) + " reads another value than " +
                            rank_name(dissent->reference) +
                            ". All processes must read the same values, in the same order.");
  }

  std::vector<Values> unions(lists.size());
  for (Values& values : unions) {
    std::vector<int64_t> united;
    for (Reader& reader : all) {
      std::vector<int64_t> numbers = reader.numbers();
      std::partial_sum(numbers.begin(), numbers.end(), numbers.begin());
      const std::vector<int64_t> before = std::exchange(united, {});
      std::ranges::set_union(before, numbers, std::back_inserter(united));
    }
    std::ranges::transform(united, std::back_inserter(values),
                           [&](int64_t number) { return fingerprint_.value_of(number); });
  }
  for (c10::IValue* key : keys) {
    *key = all[0].number();
  }
  return unions;
}

bool Peers::all_agree(bool yes) {
  std::vector<Reader> all = meetings_.meet(Topic::More, Writer().number(yes ? 1 : 0));
  return std::ranges::count(next_numbers(all), 0) == 0;
}

bool Peers::shares_any(const Values& roots, std::span<const ir::NodeId> effects) const {
  return std::ranges::any_of(roots, [&](ir::ValueId id) { return is_shared(trace_, id); }) ||
         std::ranges::any_of(effects, [&](ir::NodeId id) { return is_shared_node(trace_, id); });
}

void Peers::compare(const passes::Extract& step, const plan::Plan& plan,
                    const run::Bindings& bindings) {
  const auto leaves = std::span(step.old_values).first(step.leaf_count);
  // Each use of a parameter is a leaf of its own. Their kernels tell their types apart.
  std::map<std::pair<const void*, uint64_t>, size_t> known;
  std::vector<at::Tensor> distinct(1);
  std::vector<size_t> places(leaves.size());
  for (size_t i = 0; i < leaves.size(); ++i) {
    const ir::Signature& producer = trace_.graph().producer(leaves[i]);
    if (producer.kind == Kernel::Kind::Input && !own_rows_.contains(leaves[i])) {
      const at::Tensor& data = bindings.leaves[i].tensor;
      places[i] =
          known.try_emplace({data.const_data_ptr(), producer.id}, distinct.size()).first->second;
      distinct.resize(known.size() + 1, data);
    }
  }
  const std::vector<uint64_t> sums = checksums(distinct);
  std::vector<uint64_t> hashes{hash_of(plan, spread_)};
  std::ranges::for_each(places, [&](size_t place) { hashes.push_back(sums[place]); });
  const auto describe = [&](size_t index) {
    return index == 0 ? std::string()
                      : to_string(trace_.type(leaves[index - 1])) +
                            first_reader(step.graph, static_cast<ir::ValueId>(index - 1));
  };
  const auto complain = [](const auto& rank, const auto& reference, const auto& difference) {
    if (difference.dissenting.empty()) {
      return rank + " has planned other collectives than " + reference +
             ". All processes must run the same code, on the same kind of device.";
    }
    return "parameters or other unsplit tensors are unequal: " + rank + " and " + reference +
           " hold different values in the " + difference.dissenting +
           ". Make the models equal with wholebatch.distributed.broadcast(model), use what split "
           "returns for each process's own rows, and seed all alike if unsplit tensors are drawn.";
  };
  meet(Topic::More, {hashes, describe, complain});
}

std::vector<at::Tensor> Peers::run(const plan::Plan& plan, at::Device device,
                                   const Execute& execute) {
  if (std::exchange(has_withdrawn_, false)) {
    all_agree(false);
  }
  while (true) {
    std::optional<std::vector<at::Tensor>> data;
    meetings_.waiting([&] {
      Courier courier(plan, spread_, meetings_, device);
      try {
        data = execute(&courier);
      } catch (const Recalled&) {
        return;
      } catch (...) {
        has_withdrawn_ = true;
        courier.withdraw();
        throw;
      }
    });
    if (all_agree(data.has_value())) {
      return std::move(data).value();
    }
  }
}

void Peers::share_draw(std::span<const at::Tensor> results) {
  const KernelScope scope;
  std::vector<uint64_t> hashes;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;
  for (const at::Tensor& result : results) {
    const auto is_result = [&](const auto& copy) { return copy.first.is_same(result); };
    if (is_strided(result) && !result.is_meta() && std::ranges::none_of(copies, is_result)) {
      const at::Tensor sent = result.to(meetings_.channel().carrier(result.device()));
      copies.emplace_back(result, sent.is_non_overlapping_and_dense() ? sent : sent.contiguous());
      hashes.push_back(checksum(to_string(type_of(result))));
    }
  }
  const auto describe = [&](size_t index) { return to_string(type_of(copies[index].first)); };
  const auto complain = [](const auto& rank, const auto& reference, const auto& difference) {
    return rank + " draws " + difference.dissenting + ", where " + reference + " draws " +
           difference.usual + ". All must run the same operators on the global batch.";
  };
  meet(Topic::Draw, {hashes, describe, complain});
  for (const auto& copy : copies) {
    meetings_.waiting([&] { meetings_.channel().broadcast(copy.second); });
    copy.first.copy_(copy.second);
  }
}

void Peers::note_private_gradients(const std::vector<at::Tensor>& gradients) {
  std::ranges::copy(checksums(gradients), std::back_inserter(gradient_sums_));
  std::ranges::transform(gradients, std::back_inserter(gradient_types_), type_of);
}

void Peers::conclude() {
  const auto describe = [&](size_t index) { return to_string(gradient_types_[index]); };
  const auto complain = [](const auto& rank, const auto& reference, const auto& difference) {
    return "a gradient that does not come from the global batch differs between " + rank + " (" +
           difference.dissenting + ") and " + reference + " (" + difference.usual +
           "). With batch_across, compute from what split returns, as in x = wholebatch.split(x). "
           "For a different task on each process, leave batch_across out, and call "
           "wholebatch.distributed.average_gradients after the block.";
  };
  meet(Topic::More, {gradient_sums_, describe, complain});
  meetings_.close();
}

}  // namespace wholebatch::dist
