#include "passes/pieces.h"

#include <algorithm>
#include <utility>

#include "passes/cuts.h"

namespace wholebatch::passes {
namespace {

/// What lies outside the cut rows, in their dimension, now has one row inside it in place of all.
void shrink(std::vector<Place>& places, size_t tensor, Layout layout) {
  Place& place = places[tensor];
  if (layout && place.dim == layout.dim && place.inner >= layout.inner * layout.rows) {
    place.inner /= layout.rows;
  }
}

/// Whether the factor has positions in common with the cut rows, as the two of a diagonal have.
bool overlaps(const Factor& factor, Place place, Layout layout) {
  return layout && place.dim == layout.dim && place.inner < layout.inner * layout.rows &&
         layout.inner < place.inner * factor.size;
}

Rule piece_rule(const Rule& whole, Cut cut) {
  Rule rule = whole;
  for (int32_t index = 0; cut && index < std::ssize(rule.factors); ++index) {
    Factor& factor = rule.factors[index];
    factor.size /= index == cut.dim ? cut.rows : 1;
    factor.workspace = index == cut.dim ? 0 : factor.workspace;
    for (size_t i = 0; i < factor.operands.size(); ++i) {
      const Layout layout = whole.operand_layout(i, cut);
      if (index != cut.dim && overlaps(factor, factor.operands[i], layout)) {
        factor.size = 1;
      }
      shrink(factor.operands, i, layout);
    }
    for (size_t r = 0; r < factor.results.size(); ++r) {
      shrink(factor.results, r, whole.result_layout(r, cut));
    }
  }
  return rule;
}

Signature::Result piece_type(Signature::Result type, Layout layout) {
  if (layout) {
    type.geometry = type.geometry.piece(layout, 1);
    type.workspace /= layout.rows;
  }
  return type;
}

/// Whether one row of the expansion, under these cuts, is one row of the signature.
bool stays_within_rows(const Signature& signature, Cut cut, const Cuts& cuts) {
  const Graph& parts = cuts.graph();
  const auto is_leaf = [&](ValueId id) { return id < std::ssize(signature.operands); };
  const auto is_partial = [&](ValueId id) {
    return cuts.cut(parts.value(id).node) && !cuts.split(id);
  };
  bool stays = true;
  for (const NodeId id : parts.nodes()) {
    parts.for_inputs(id, [&](size_t index, ValueId value) {
      const Layout has =
          is_leaf(value) ? signature.rule.operand_layout(value, cut) : cuts.split(value);
      stays &= !is_partial(value) &&
               has == parts.node(id).signature->rule.operand_layout(index, cuts.cut(id));
    });
  }
  for (size_t r = 0; r < parts.roots.size(); ++r) {
    const ValueId root = parts.roots[r];
    const Layout layout = signature.rule.result_layout(r, cut);
    stays &= cuts.split(root) == layout && is_partial(root) == (cut && !layout);
  }
  return stays;
}

}  // namespace

// NOLINTBEGIN(misc-no-recursion): as deep as expansions have expansions

const Signature& Pieces::of_call(const Signature& signature, Cut cut) {
  const Key key{signature.id, kNone, cut.dim, cut.rows, cut.inner};
  if (const auto found = made_.find(key); found != made_.end()) {
    return *found->second;
  }
  const auto piece = std::make_shared<Signature>();
  piece->name = signature.name;
  piece->kind = signature.kind;
  piece->rule = piece_rule(signature.rule, cut);
  piece->flops = signature.flops / (cut ? cut.rows : 1);
  piece->fixed_workspace =
      signature.fixed_workspace + (cut ? signature.rule.factors[cut.dim].workspace / cut.rows : 0);
  piece->linear = signature.linear;
  piece->accumulates = signature.accumulates;
  piece->uploads = signature.uploads;
  piece->expansion = expansion_of(signature, cut);
  piece->whole = signature.shared_from_this();
  piece->whole_cut = cut;
  bool is_partial = false;
  for (size_t r = 0; r < signature.results.size(); ++r) {
    const Layout layout = signature.rule.result_layout(r, cut);
    Signature::Result& type = piece->results.emplace_back(piece_type(signature.results[r], layout));
    if (cut && !layout) {
      is_partial = true;
      type.workspace += type.geometry.numel() * type.sum_itemsize;
    }
  }
  piece->operands = signature.operands;
  for (size_t i = 0; i < signature.operands.size(); ++i) {
    Signature::Operand& operand = piece->operands[i];
    const int64_t rows = signature.rule.operand_layout(i, cut) ? cut.rows : 1;
    operand.workspace += is_partial ? std::exchange(operand.partial_workspace, 0) : 0;
    operand.workspace /= rows;
    operand.partial_workspace /= rows;
  }
  return *(made_[key] = piece);
}

std::shared_ptr<const Graph> Pieces::expansion_of(const Signature& signature, Cut cut) {
  if (!signature.expansion) {
    return nullptr;
  }
  Graph parts = *signature.expansion;
  const auto leaves = static_cast<int32_t>(signature.operands.size());
  for (ValueId leaf = 0; leaf < leaves; ++leaf) {
    parts.mark(leaf, {signature.rule.operand_layout(leaf, cut), Layout{}});
  }
  Cuts cuts(parts);
  cuts.follow_marks(/*slides=*/false, /*is_batch=*/false);
  if (!stays_within_rows(signature, cut, cuts)) {
    return nullptr;
  }
  const auto row = std::make_shared<Graph>();
  for (const NodeId id : parts.nodes()) {
    const Signature& part = *parts.node(id).signature;
    if (id < leaves) {
      row->add_leaf(of_leaf(part, parts.value(id).result, signature.rule.operand_layout(id, cut)));
    } else {
      row->add(of_call(part, cuts.cut(id)), parts.operands(id));
    }
  }
  row->roots = parts.roots;
  return row;
}

// NOLINTEND(misc-no-recursion)

const Signature& Pieces::of_leaf(const Signature& signature, int32_t result, Layout layout) {
  auto& made = made_[{signature.id, result, layout.dim, layout.rows, layout.inner}];
  if (!made) {
    const auto leaf = std::make_shared<Signature>();
    leaf->name = "input";
    leaf->kind = Signature::Kind::Input;
    leaf->results = {piece_type(signature.results[result], layout)};
    leaf->rule.combiners = {Combiner::None};
    made = leaf;
  }
  return *made;
}

const Signature& Pieces::output() {
  static const auto kOutput = [] {
    auto signature = std::make_shared<Signature>();
    signature->name = "output";
    signature->kind = Signature::Kind::Output;
    signature->operands.resize(1);
    return signature;
  }();
  return *kOutput;
}

}  // namespace wholebatch::passes
