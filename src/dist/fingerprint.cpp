#include "dist/fingerprint.h"

#include <sstream>

#include "aten/checksum.h"
#include "aten/internals.h"

namespace wholebatch::dist {
namespace {

/// Nothing in it depends on the process: no address, and no index of a device.
struct Hash {
  uint64_t sum = 1;

  void add(int64_t word) { sum = mixed(sum, word) + 1; }
  void add_text(std::string_view text) { add(static_cast<int64_t>(checksum(text))); }

  void add(const TensorType& type) {
    const ir::Geometry& geometry = type.geometry;
    for (int dim = 0; dim < geometry.rank(); ++dim) {
      add(geometry.sizes[dim]);
      add(geometry.sizes[dim] > 1 ? geometry.strides[dim] : 0);
    }
    add(geometry.offset);
    add(static_cast<int64_t>(type.element.dtype));
    add(static_cast<int64_t>(type.element.device.type()));
    add((type.element.conj ? 2 : 0) + (type.element.neg ? 1 : 0));
  }

  void add_value(const c10::IValue& value) {
    if (value.isList()) {
      add(std::ssize(value.toListRef()));
      std::ranges::for_each(value.toListRef(), [&](const auto& item) { add_value(item); });
    } else if (value.isTensor() && value.toTensor().defined()) {
      add(static_cast<int64_t>(
          checksums(value.toTensor())[0]));  // A number that Python has wrapped.
    } else if (value.isInt() || value.isBool()) {
      add(value.toScalar().toLong());
    } else if (value.isDouble() || value.isComplexDouble()) {
      const c10::complex<double> number = value.toScalar().toComplexDouble();
      add(std::bit_cast<int64_t>(number.real()));
      add(std::bit_cast<int64_t>(number.imag()));
    } else if (value.isString()) {
      add_text(value.toStringRef());
    } else {
      add(value.isDevice() ? static_cast<int64_t>(value.toDevice().type()) : -1);
    }
  }
};

}  // namespace

bool is_shared_node(const record::Trace& trace, ir::NodeId id) {
  const ir::Node& node = trace.graph().node(id);
  return node.signature->results.empty()
             ? std::ranges::any_of(trace.graph().operands(id),
                                   [&](ir::ValueId value) { return is_shared(trace, value); })
             : is_shared(trace, node.first_result);
}

std::string to_string(const TensorType& type) {
  return c10::str(type.element.dtype, at::IntArrayRef(type.geometry.sizes));
}

uint64_t Fingerprint::hash_of(const Kernel& kernel) {
  const auto [entry, is_new] = kernels_.try_emplace(kernel.id);
  if (is_new) {
    Hash hash;
    hash.add_text(kernel.name);
    std::ranges::for_each(kernel.call.arguments, [&](const auto& value) { hash.add_value(value); });
    for (size_t result = 0; result < kernel.results.size(); ++result) {
      hash.add(kernel.result_type(result));
    }
    hash.add(kernel.implementation.window);
    entry->second = hash.sum;
  }
  return entry->second;
}

std::vector<c10::IValue*> Fingerprint::catch_up() {
  const ir::Graph& graph = trace_.graph();
  std::vector<c10::IValue*> keys;
  for (; next_ < graph.node_count(); ++next_) {
    const Kernel& kernel = as_kernel(*graph.node(next_).signature);
    const bool shared = is_shared_node(trace_, next_);
    Hash hash{hash_of(kernel)};
    for (const ir::ValueId operand : graph.operands(next_)) {
      hash.add(static_cast<int64_t>(names_[operand]));
    }
    const bool has_key = shared && kernel.slicing.window_argument >= 0;
    if (has_key) {
      keys.push_back(&trace_.key(next_));
    }
    for (const c10::IValue& scalar : trace_.scalars(next_).subspan(has_key ? 1 : 0)) {
      hash.add_value(scalar);
    }
    for (size_t result = 0; result < kernel.results.size(); ++result) {
      const auto value = static_cast<ir::ValueId>(names_.size());
      hash.add(trace_.batch(value).dim);
      names_.push_back(shared ? shared_values_.size() : hash.sum);
      if (shared) {
        shared_values_.push_back(value);
      }
    }
    if (shared) {
      shared_nodes_.push_back(next_);
      hashes_.push_back(hash.sum);
    }
  }
  return keys;
}

std::string Fingerprint::describe(size_t index) const {
  const ir::Graph& graph = trace_.graph();
  const ir::NodeId id = shared_nodes_[index];
  const Kernel& kernel = as_kernel(*graph.node(id).signature);
  const KernelScope scope;
  std::ostringstream text;
  text << kernel.name << "(";
  const char* comma = "";
  for (const ir::ValueId operand : graph.operands(id)) {
    text << std::exchange(comma, ", ") << to_string(trace_.type(operand));
  }
  const auto show = [&](const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      text << std::exchange(comma, ", ") << c10::IValue(value.toTensor().item());
    } else if (value.isScalar() || value.isIntList() || value.isString()) {
      text << std::exchange(comma, ", ") << value;
    }
  };
  std::ranges::for_each(trace_.scalars(id).subspan(kernel.slicing.window_argument >= 0 ? 1 : 0),
                        show);
  std::ranges::for_each(kernel.call.arguments, show);
  text << ")";
  if (!kernel.results.empty()) {
    text << " -> " << to_string(kernel.result_type(0));
  }
  if (const std::string where = trace_.site(id).where; !where.empty()) {
    text << " at " << where;
  }
  return text.str();
}

}  // namespace wholebatch::dist
