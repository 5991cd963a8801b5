// What a block does for the wrappers of a parallel model. See Note [Meetings] and Note [Shards].

#include <ATen/ops/zeros.h>

#include "aten/internals.h"
#include "block/parts.h"
#include "dist/replicas.h"

namespace wholebatch {
namespace {

using dist::Buffer;
using dist::Topic;

/// Runs work that needs all processes, under the budget.
void together(BlockParts& parts, const std::string& what,
              c10::function_ref<void(dist::Team&)> work) {
  TORCH_CHECK(parts.team, "wholebatch: this block has joined no process group.");
  dist::Team& team = *parts.team;
  team.is_assembled = team.has_met = true;
  team.meetings.announcing([&] {
    if (const std::optional<BudgetError>& refusal = parts.enforcer.refusal()) {
      throw BudgetError(*refusal);
    }
    parts.enforcer.run(what, [&] { work(team); });
  });
}

dist::Sharding sharding_of(const Shard& shard, Element element, dist::Team& team) {
  const auto itemsize = static_cast<int64_t>(c10::elementSize(element.dtype));
  dist::Sharding sharding({ir::contiguous(shard.sizes, itemsize), element}, shard.dim, shard.count,
                          team.meetings.channel().size());
  const ir::Shape sizes = sharding.sizes_on(team.meetings.rank());
  const bool is_expected = shard.local.numel() == 0 ? c10::multiply_integers(sizes) == 0
                                                    : shard.local.sizes() == at::IntArrayRef(sizes);
  TORCH_CHECK(is_expected && is_strided(shard.local) && shard.local.is_contiguous(),
              "wholebatch: the shard of ", shard.name, " should be contiguous, with the shape ",
              at::IntArrayRef(sizes), ", but has ", shard.local.sizes(), ".");
  return sharding;
}

/// The element of the gradient that any process has of each weight.
std::vector<std::optional<Element>> agree_on_gradients(dist::Meetings& meetings,
                                                       const std::vector<at::Tensor>& wholes,
                                                       at::Device device) {
  std::vector<int64_t> own;
  for (const at::Tensor& whole : wholes) {
    const at::Tensor gradient = record::grad_of(whole);
    TORCH_CHECK(!gradient.defined() || is_strided(gradient),
                "wholebatch: a sharded weight cannot have a sparse gradient. Pass sparse=False.");
    own.push_back(gradient.defined() ? static_cast<int64_t>(gradient.scalar_type()) + 1 : 0);
  }
  std::vector<std::optional<Element>> elements(wholes.size());
  for (dist::Reader& reader : meetings.meet(Topic::Gradients, dist::Writer().numbers(own))) {
    const std::vector<int64_t> codes = reader.numbers();
    if (codes.size() != own.size()) {
      meetings.fail_together(
          "the processes have called different sharded layers. All must call the same ones, in the "
          "same order.");
    }
    for (size_t i = 0; i < codes.size(); ++i) {
      if (codes[i] != 0) {
        elements[i] = Element{static_cast<at::ScalarType>(codes[i] - 1), device};
      }
    }
  }
  return elements;
}

}  // namespace

void Block::join(c10d::ProcessGroup& group, bool is_assembled) {
  BlockParts& parts = open();
  if (!parts.team) {
    parts.team = std::make_unique<dist::Team>(group, parts.trace, parts.frontend);
    parts.introduce_team();
  }
  parts.team->is_assembled |= is_assembled;
}

void Block::broadcast(const std::vector<at::Tensor>& tensors) {
  BlockParts& parts = open();
  const std::string cause = "the broadcast of buffers";
  together(parts, cause, [&](dist::Team& team) {
    parts.recorder.settle_all(tensors, cause);
    std::vector<at::Tensor> unequal;
    {
      const KernelScope scope;
      unequal = dist::find_unequal(team.meetings, Topic::Broadcast, tensors);
    }
    for (const at::Tensor& tensor : unequal) {
      parts.recorder.protect_target(tensor, /*may_resize=*/false);
    }
    if (!unequal.empty()) {
      const KernelScope scope;
      dist::broadcast(team.meetings, unequal, Buffer::Budgeted);
    }
  });
}

void Block::average_gradients(const std::vector<at::Tensor>& parameters) {
  BlockParts& parts = open();
  const std::string cause = "the averaging of gradients";
  together(parts, cause, [&](dist::Team& team) {
    if (parts.options.rehearsal) {
      return;
    }
    std::vector<at::Tensor> gradients;
    for (const at::Tensor& parameter : parameters) {
      parts.journal.remember_grad(parameter);
      if (at::Tensor gradient = record::grad_of(parameter); gradient.defined()) {
        gradients.push_back(std::move(gradient));
      }
    }
    parts.recorder.settle_all(gradients, cause);
    for (const at::Tensor& gradient : gradients) {
      parts.recorder.protect_target(gradient, /*may_resize=*/false);
    }
    const KernelScope scope;
    dist::average_gradients(team.meetings, parameters, /*weight=*/1, Buffer::Budgeted);
  });
}

at::Tensor Block::unshard(const Shard& shard, at::ScalarType dtype, at::Device device) {
  BlockParts& parts = open();
  const std::string cause = "the shard of " + shard.name;
  at::Tensor whole;
  together(parts, cause, [&](dist::Team& team) {
    team.has_shards = true;
    parts.account.use_device(device);
    const dist::Sharding sharding = sharding_of(shard, {dtype, device}, team);
    parts.recorder.settle_all({&shard.local, 1}, cause);  // Others ask for it at any time.
    const ir::ValueId own = shard.local.numel() > 0 ? parts.storages.read(shard.local) : ir::kNone;
    whole = parts.storages.make_placeholder(team.shards.unshard(sharding, own, shard.name));
  });
  return whole;
}

std::vector<at::Tensor> Block::reshard_gradients(const std::vector<Shard>& shards,
                                                 const std::vector<at::Tensor>& wholes) {
  BlockParts& parts = open();
  const std::string cause = "the sharded gradients";
  std::vector<at::Tensor> sums(shards.size());
  together(parts, cause, [&](dist::Team& team) {
    TORCH_INTERNAL_ASSERT(shards.size() == wholes.size());
    const auto elements = agree_on_gradients(team.meetings, wholes, parts.account.device());
    std::vector<ir::ValueId> senders;
    for (size_t i = 0; i < shards.size(); ++i) {
      if (!elements[i]) {
        continue;
      }
      const Shard& shard = shards[i];
      const dist::Sharding sharding = sharding_of(shard, elements[i].value(), team);
      {
        const KernelScope scope;
        const at::ScalarType dtype =
            c10::promoteTypes(shard.local.scalar_type(), sharding.whole().element.dtype);
        sums[i] =
            at::zeros(sharding.sizes_on(team.meetings.rank()), shard.local.options().dtype(dtype));
      }
      parts.storages.track(sums[i]).birth = record::Tracked::Birth::Inside;
      ir::ValueId gradient = ir::kNone;
      if (record::grad_of(wholes[i]).defined()) {
        gradient = parts.storages.read(std::exchange(wholes[i].mutable_grad(), {}));
        if (const TensorType type = parts.trace.type(gradient); type != sharding.whole()) {
          gradient = parts.trace.add(*record::copy_kernel(type, sharding.whole()), {{gradient}});
        }
      }
      senders.push_back(
          team.shards.reshard(sharding, sums[i], gradient, parts.peers != nullptr, shard.name));
    }
    std::erase(senders, ir::kNone);
    if (parts.options.rehearsal) {
      for (const ir::ValueId id : senders) {
        parts.keeper.keep(parts.storages.make_placeholder(id));
      }
      return;
    }
    if (!senders.empty()) {
      parts.reads.read(senders, cause);
    }
    team.shards.finish_sums(parts.evaluator.release_unreachable());
  });
  return sums;
}

}  // namespace wholebatch
