#include "record/kernels.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/DefaultDtype.h>

#include <bit>
#include <mutex>

#include "aten/tensor_state.h"
#include "record/crop.h"
#include "record/diagonals.h"
#include "record/infer.h"

namespace wholebatch::record {
namespace {

/// The words that tell one signature from another.
class Key {
 public:
  explicit Key(std::string_view kind) {
    words_.reserve(kUsualWords * sizeof(int64_t));
    words_.append(kind).push_back('\0');
  }

  const std::string& words() const { return words_; }

  void add(int64_t word) {
    const auto bytes = std::bit_cast<std::array<char, sizeof(word)>>(word);
    words_.append(bytes.data(), bytes.size());
  }

  void add(at::IntArrayRef words) {
    add(static_cast<int64_t>(words.size()));
    std::ranges::for_each(words, [&](int64_t word) { add(word); });
  }

  void add(const Element& element) {
    add(static_cast<int64_t>(element.dtype) << 32 | device_code(element.device) << 2 |
        (element.conj ? 2 : 0) | (element.neg ? 1 : 0));
  }

  void add(const TensorType& type) {
    add(type.geometry.sizes);
    add(type.geometry.strides);
    add(type.geometry.offset);
    add(type.element);
  }

  /// What decides the result's dtype, and whether `alpha` leaves an addition plain.
  void add_kind_of_scalar(const c10::IValue& value) {
    if (value.isTensor()) {
      add(element_of(value.toTensor()));
    } else if (value.isList()) {
      add(std::ssize(value.toListRef()));
      std::ranges::for_each(value.toListRef(), [&](const auto& item) { add_kind_of_scalar(item); });
    } else {
      add(static_cast<int64_t>(value.toScalar().type()) << 1 |
          (value.isInt() && value.toInt() == 1 ? 1 : 0));
    }
  }

  /// False for a value that cannot be told from others of its type.
  bool add_value(const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      words_.push_back('t');
      add(tensor.sizes());
      add(tensor.strides());
      add(element_of(tensor));
      return !is_wrapped_number(tensor);
    }
    if (value.isList()) {
      add_tagged('l', std::ssize(value.toListRef()));
      return std::ranges::all_of(value.toListRef(),
                                 [&](const auto& item) { return add_value(item); });
    }
    if (value.isNone() || value.isTensor()) {
      words_.push_back('n');
    } else if (value.isInt()) {
      add_tagged('i', value.toInt());
    } else if (value.isBool()) {
      add_tagged('b', value.toBool() ? 1 : 0);
    } else if (value.isDouble()) {
      add_tagged('d', std::bit_cast<int64_t>(value.toDouble()));
    } else if (value.isComplexDouble()) {
      add_tagged('c', std::bit_cast<int64_t>(value.toComplexDouble().real()));
      add(std::bit_cast<int64_t>(value.toComplexDouble().imag()));
    } else if (value.isDevice()) {
      add_tagged('v', device_code(value.toDevice()));
    } else if (value.isString()) {
      add_tagged('s', std::ssize(value.toStringRef()));
      words_.append(value.toStringRef());
    } else {
      return false;
    }
    return true;
  }

 private:
  static constexpr size_t kUsualWords = 40;

  void add_tagged(char tag, int64_t word) {
    words_.push_back(tag);
    add(word);
  }

  std::string words_;
};

/// Two generations: when the young one is full, what was not used since it began is dropped.
class Cache {
 public:
  /// Never destroyed: kernels hold operator handles, which may not outlive the dispatcher.
  static Cache& get() {
    static Cache& cache = *new Cache;
    return cache;
  }

  template <class Make>
  KernelPtr find_or(const Key& key, Make make) {
    std::unique_lock lock(mutex_);
    if (const auto found = young_.find(key.words()); found != young_.end()) {
      return found->second;
    }
    KernelPtr kernel;
    if (auto old = old_.extract(key.words())) {
      kernel = std::move(old.mapped());
    } else {
      lock.unlock();  // Meta kernels can run Python.
      kernel = make();
      lock.lock();
    }
    if (young_.size() >= kGeneration) {
      old_ = std::exchange(young_, {});
    }
    return young_.emplace(key.words(), std::move(kernel)).first->second;
  }

 private:
  static constexpr size_t kGeneration = 4096;

  std::mutex mutex_;
  std::unordered_map<std::string, KernelPtr> young_;
  std::unordered_map<std::string, KernelPtr> old_;
};

/// A kernel that runs no operator. `finish` completes it.
template <class Finish>
KernelPtr builtin(const char* name, const Key& key, Finish finish) {
  return Cache::get().find_or(key, [&] {
    auto kernel = std::make_shared<Kernel>();
    kernel->name = name;
    finish(*kernel);
    return kernel;
  });
}

template <class Finish>
KernelPtr builtin(const char* name, std::initializer_list<const TensorType*> types, Finish finish) {
  Key key(name);
  std::ranges::for_each(types, [&](const TensorType* type) { key.add(*type); });
  return builtin(name, key, finish);
}

/// A user's fake kernel can be replaced at any time, so it is asked at every call. While its answer
/// stays the same, so does the kernel, and plans are found again.
KernelPtr shared_twin(Key key, const KernelPtr& kernel) {
  if (!kernel) {
    return nullptr;
  }
  for (size_t result = 0; result < kernel->results.size(); ++result) {
    key.add(kernel->call.return_positions[result].index);
    key.add(kernel->result_type(result));
  }
  return Cache::get().find_or(key, [&] { return kernel; });
}

}  // namespace

KernelPtr call_kernel(const rules::Call& call, const OperatorInfo& info,
                      std::vector<int32_t> counters, Expander& expander) {
  Key key(info.custom ? "custom" : "call");
  key.add(info.custom ? info.custom->id : std::bit_cast<intptr_t>(&info));
  key.add(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()) << 1 |
          (at::GradMode::is_enabled() ? 1 : 0));
  key.add(info.entry->heap ? at::get_num_threads() : 0);
  key.add(std::vector<int64_t>(counters.begin(), counters.end()));
  for (size_t i = 0; i < call.arguments().size(); ++i) {
    const bool is_data = is_scalar_data(call, info, i);
    key.add(is_data ? 1 : 0);
    if (is_data) {
      key.add_kind_of_scalar(call.arguments()[i]);
    } else if (!key.add_value(call.arguments()[i])) {
      return nullptr;
    }
  }
  const auto infer = [&]() -> KernelPtr {
    const std::shared_ptr<Kernel> kernel = infer_kernel(call, info, counters);
    if (kernel) {
      expander.expand(*kernel, call, info);
    }
    return kernel;
  };
  return info.custom ? shared_twin(std::move(key), infer()) : Cache::get().find_or(key, infer);
}

KernelPtr input_kernel(TensorType type) {
  type.geometry.offset = 0;
  return builtin("input", {&type}, [&](Kernel& kernel) {
    kernel.kind = Kernel::Kind::Input;
    kernel.add_result(type);
  });
}

KernelPtr view_kernel(const TensorType& base, const TensorType& view) {
  return builtin("view", {&base, &view}, [&](Kernel& kernel) {
    kernel.kind = Kernel::Kind::View;
    kernel.operands.resize(1);
    kernel.add_result(view);
    kernel.rule = ir::view_rule(base.geometry, view.geometry);
    kernel.expansion = crop_expansion(base, view);
    kernel.linear = view.element == base.element && view.geometry.is_dense() &&
                    view.geometry.span() == base.geometry.span();
    expand_diagonal(kernel, base, view);
  });
}

KernelPtr scatter_kernel(const TensorType& base, const TensorType& view) {
  return builtin("write through a view", {&base, &view}, [&](Kernel& kernel) {
    kernel.implementation.method = Implementation::Method::Scatter;
    kernel.operands = {{.reusable = true}, {}};
    kernel.implementation.window = view;
    kernel.add_result(base);
    if (2 * view.geometry.bytes() <= base.geometry.bytes()) {
      kernel.patch_bytes = view.geometry.bytes();
    }
    kernel.rule = ir::scatter_rule(base.geometry, view.geometry);
    kernel.expansion = paste_expansion(base, view);
    expand_diagonal(kernel, base, view);
  });
}

KernelPtr copy_kernel(const TensorType& type) { return copy_kernel(type, type.densified()); }

KernelPtr copy_kernel(const TensorType& type, const TensorType& result) {
  return builtin("copy", {&type, &result}, [&](Kernel& kernel) {
    kernel.implementation.method = Implementation::Method::Copy;
    kernel.operands = {{.reusable = type.geometry.is_dense() && result == type.densified()}};
    kernel.add_result(result);
    for (int32_t dim = 0; dim < type.geometry.rank(); ++dim) {
      kernel.rule.factors.push_back({type.geometry.sizes[dim], {{dim, 1}}, {{dim, 1}}});
    }
  });
}

KernelPtr unshard_kernel(const TensorType& weight) {
  return builtin("the gathering of a sharded weight", {&weight}, [&](Kernel& kernel) {
    kernel.is_remote = true;
    kernel.call.scalar_arguments = {0};
    kernel.add_result(weight);
  });
}

KernelPtr reshard_kernel(const TensorType& gradient) {
  return builtin("the sharding of a gradient", {&gradient}, [&](Kernel& kernel) {
    kernel.is_remote = true;
    kernel.call.scalar_arguments = {0};
    kernel.operands.resize(1);
    kernel.add_result(bytes_type({0, 1}, at::kCPU));
  });
}

KernelPtr fused_kernel(const char* name, const Kernel& reader, const Kernel& maker,
                       c10::function_ref<void(Kernel&)> finish) {
  Key key(name);
  key.add(static_cast<int64_t>(reader.id));
  key.add(static_cast<int64_t>(maker.id));
  return builtin(name, key, finish);
}

}  // namespace wholebatch::record
