#pragma once

// What is known about each operator. A file for each family fills the table.

#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "rules/builder.h"

namespace wholebatch::rules {

/// What a lowering may ask about the tensors that are being recorded.
class Tracer {
 public:
  Tracer() = default;
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;
  virtual ~Tracer() = default;

  /// Whether a draw into this tensor is counter-based.
  virtual bool draws_by_counter(const at::Tensor& tensor) = 0;
  /// The rows of the batch that the tensor has, or zero.
  virtual int64_t batch_rows(const at::Tensor& tensor) = 0;
  /// Gives the tensor its data, for good, so that all who read it see the same. Calls in a
  /// KernelScope can then take it. For masks and lengths, on which shapes depend.
  virtual void give_data(const at::Tensor& tensor, const Call& call) = 0;
};

using Describe = std::function<void(Builder&)>;
using Returns = std::optional<Stack>;
/// Expresses a call by other calls, which are recorded in its place. Returns nothing to decline.
using Lowering = std::function<Returns(const Call&, Tracer&)>;
/// The same, but only the planner decides whether they take its place. See Note [Expansions]. It
/// runs once for each kernel, on tensors without data. A return needs only the sizes of the real
/// one, and is copied if it differs in dtype or strides. So is an operand of which it takes a view.
using Expansion = std::function<Returns(const Call&)>;
/// Corrects what a meta kernel returned to what the kernel for `device` returns.
using FixReturns = std::function<void(const Call&, at::Device device, Stack& returns)>;
/// Takes a call on meta tensors, and returns meta tensors.
using MetaKernel = std::function<Stack(const Call&)>;
/// Takes a call on the CPU, whose tensors may have no data.
using Heap = std::function<HeapUse(const Call&)>;

struct Entry {
  Describe describe;
  Lowering lower;
  /// For calls with a sparse operand.
  Lowering lower_sparse;
  Expansion expand;
  /// Stands in where PyTorch has none.
  MetaKernel meta;
  FixReturns fix_returns;
  Heap heap;
  /// Arguments that the operator writes although its schema does not say so.
  std::vector<std::string> hidden_writes;
  /// No Scalar argument has a say in the shapes or the rule.
  bool scalars_are_data = false;
  /// The rule depends on which index tensors count 0, 1, 2, ...
  bool looks_for_counters = false;
  /// Its results cannot be foreseen, so a call that is not lowered is not recorded either.
  bool runs_at_once = false;
  /// It runs at once, but on no more than a mask, so it is not among the whole operators.
  bool reads_mask = false;
  /// Its rule may have factors that slide. See Note [Halos].
  bool slides = false;
  /// Its key in the table.
  std::string name;
};

/// Names are without their namespace. A plain name stands for all overloads and their in-place
/// forms. "name.overload" takes precedence over it.
class Table {
 public:
  using Names = std::initializer_list<const char*>;

  void rule(Names names, const Describe& describe);
  /// A pattern, for a kernel that wants contiguous operands.
  void rule(Names names, const char* pattern);
  void lower(Names names, const Lowering& lowering);
  void expand(Names names, const Expansion& expansion);
  /// Has `more` run after the rules that these operators have.
  void extend(Names names, const Describe& more);
  /// The same, where `more` adds factors that slide.
  void slide(Names names, const Describe& more);
  Entry& operator[](const std::string& name) { return entries_[name]; }

  /// Names the entries, and has their lowerings counted.
  void finish();

  /// The entry of a built-in operator. It is empty if nothing is known.
  const Entry& find(const c10::OperatorHandle& op) const;
  const std::unordered_map<std::string, Entry>& entries() const { return entries_; }

 private:
  std::unordered_map<std::string, Entry> entries_;
};

const Table& table();

/// The rule of all operators that PyTorch tags as pointwise.
void pointwise(Builder& builder);

/// Whether a draw like any of the call's operands is counter-based.
bool draws_by_counter(const Call& call, Tracer& tracer);

/// The key of a counter-based draw. It moves the call's generator on, so that seeding and
/// checkpointing work as they always do.
int64_t take_key(const Call& call, at::Device device);

/// Whether the engine's own loops take such elements.
bool has_loops(const Element& element);

/// `tensor.to(dtype)`, which in a lowering goes through the front end even if it does nothing.
inline at::Tensor cast(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

/// Sets the `relation` of the kernel's results.
void mark_ties(const Call& call, Kernel& kernel);

/// The meta kernel of a backward operator that returns the contiguous gradient of "self".
Stack like_self(const Call& call);

/// The lowering of an operator whose own kernel, for all devices, only calls other operators.
Returns decompose(const Call& call, Tracer& tracer);

void add_pointwise(Table& table);
void add_factories(Table& table);
void add_movement(Table& table);
void add_indexing(Table& table);
void add_grouped(Table& table);
void add_segments(Table& table);
void add_reductions(Table& table);
void add_products(Table& table);
void add_linalg(Table& table);
void add_layers(Table& table);
void add_attention(Table& table);
void add_recurrent(Table& table);
void add_cudnn_rnn(Table& table);
void add_softmax(Table& table);
void add_norms(Table& table);
void add_losses(Table& table);
void add_random(Table& table);
// These add to the entries of the others.
void add_lookups(Table& table);
void add_masks(Table& table);
void add_direct(Table& table);
void add_checks(Table& table);
void add_heap(Table& table);
void add_strides(Table& table);

}  // namespace wholebatch::rules
