#include "watch/tracer.h"

#include <ATen/core/grad_mode.h>
#include <ATen/record_function.h>
#include <c10/util/hash.h>
#include <pthread.h>

#include <atomic>
#include <mutex>
#include <string_view>
#include <vector>

#include "aten/history.h"
#include "aten/internals.h"
#include "aten/storage.h"
#include "aten/tensor_state.h"

namespace wholebatch::watch {
namespace {

constexpr size_t kMostShapes = size_t{1} << 18;

template <class Values, class Visit>
void for_each_tensor(const Values& values, Visit visit) {
  const auto visit_value = [&](const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      visit(value.toTensor());
    }
  };
  for (const c10::IValue& value : values) {
    visit_value(value);
    if (value.isTensorList()) {
      std::ranges::for_each(value.toListRef(), visit_value);
    }
  }
}

/// Empty for tensors whose `sizes()` would throw or call into Python.
at::IntArrayRef plain_sizes(const at::Tensor& tensor) {
  const bool is_plain =
      !tensor.is_nested() && !is_python_subclass(tensor) && !has_symbolic_sizes(tensor);
  return is_plain ? tensor.sizes() : at::IntArrayRef();
}

/// An operator that no other operator called.
struct Call : at::ObserverContext {
  size_t shapes = 0;
  std::vector<StorageId> operands;
};

thread_local bool is_in_call = false;

}  // namespace

/// The one callback that feeds all tracers.
class Observer {
 public:
  /// Never destroyed, since operators run until the process ends.
  static Observer& get() {
    static Observer& observer = *new Observer;
    return observer;
  }

  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  void add(Tracer& tracer) {
    const std::scoped_lock lock(mutex_);
    tracers_.push_back(&tracer);
    locate_ = tracer.locate_;
    if (handle_ == at::INVALID_CALLBACK_HANDLE) {
      handle_ = at::addGlobalCallback(at::RecordFunctionCallback(start, end)
                                          .needsInputs(true)
                                          .needsOutputs(true)
                                          .scopes({at::RecordScope::FUNCTION}));
    }
  }

  void remove(Tracer& tracer) {
    const std::scoped_lock lock(mutex_);
    if (std::erase(tracers_, &tracer) > 0 && tracers_.empty()) {
      at::removeCallback(std::exchange(handle_, at::INVALID_CALLBACK_HANDLE));
      locate_ = nullptr;
    }
  }

 private:
  Observer() {
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] {
                     get().mutex_.unlock();
                     get().tracers_.clear();
                     get().locate_ = nullptr;
                   });
  }

  static std::unique_ptr<at::ObserverContext> start(const at::RecordFunction& function) {
    const std::string_view name = function.name();
    if (is_in_call || get().locate_ == nullptr || !name.starts_with("aten::")) {
      return nullptr;
    }
    auto call = std::make_unique<Call>();
    call->shapes = std::hash<std::string_view>()(name);
    for_each_tensor(function.inputs(), [&](const at::Tensor& tensor) {
      call->operands.push_back(id_of(storage_of(tensor)));
      for (const int64_t size : plain_sizes(tensor)) {
        call->shapes = c10::hash_combine(call->shapes, c10::twang_mix64(size));
      }
    });
    is_in_call = true;
    return call;
  }

  static void end(const at::RecordFunction& function, at::ObserverContext* context) {
    if (context != nullptr) {
      const std::string where = get().locate();
      is_in_call = false;
      get().record(*static_cast<Call*>(context), function.outputs(), where);
    }
  }

  /// Locating may wait for Python's lock. So it is skipped for the engine's own calls, and done
  /// once for a whole backward pass, all of which has the same line.
  std::string locate() const {
    const Locate locate = locate_;
    const bool is_kernel = are_modes_bypassed();
    if (locate == nullptr || is_kernel) {
      return {};
    }
    thread_local std::optional<int> pass;
    thread_local std::string where;
    if (const auto now = backward_pass(); std::exchange(pass, now) != now || !now) {
      where = locate();
    }
    return where;
  }

  void record(const Call& call, const std::vector<c10::IValue>& outputs, const std::string& where) {
    const bool is_grad_with_graph = at::GradMode::is_enabled() && leaf_being_accumulated();
    const std::scoped_lock lock(mutex_);
    for (Tracer* tracer : tracers_) {
      if (!tracer->shapes_.contains(call.shapes)) {
        tracer->saw_new_shape_ = true;
        if (tracer->shapes_.size() < kMostShapes) {
          tracer->shapes_.insert(call.shapes);
        }
      }
      for_each_tensor(outputs, [&](const at::Tensor& tensor) {
        if (const at::IntArrayRef sizes = plain_sizes(tensor);
            tracer->sizes_.size() < kMostShapes) {
          tracer->sizes_.insert(sizes.begin(), sizes.end());
        }
        const StorageId storage = id_of(storage_of(tensor));
        const bool is_made = std::ranges::count(call.operands, storage) == 0;
        const bool is_extended = !is_made && !tensor.is_view() && history_edge(tensor);
        if (storage != nullptr && (is_made || is_extended)) {
          const auto [entry, is_new] = tracer->entries_.try_emplace(
              storage, WeakStorage(storage_of(tensor)),
              Origin{.is_grad_with_graph = is_grad_with_graph}, is_made ? tracer->step_ : 0);
          if (is_new || is_extended) {
            entry->second.origin.where = where;
          }
        }
      });
      if (tracer->entries_.size() > tracer->next_sweep_) {
        tracer->drop_expired();
      }
    }
  }

  std::mutex mutex_;
  std::vector<Tracer*> tracers_;
  std::atomic<Locate> locate_ = nullptr;
  at::CallbackHandle handle_ = at::INVALID_CALLBACK_HANDLE;
};

void Tracer::begin_step(bool is_traced) {
  {
    const auto lock = Observer::get().lock();
    ++step_;
    saw_new_shape_ = false;
  }
  if (!is_traced) {
    stop();
  } else if (!std::exchange(is_on_, true)) {
    Observer::get().add(*this);
  }
}

bool Tracer::end_step() {
  const auto lock = Observer::get().lock();
  if (is_on_) {
    drop_expired();
  }
  novel_steps_ += saw_new_shape_ ? 1 : 0;
  return is_on_ && !saw_new_shape_;
}

std::set<int64_t> Tracer::sizes() const {
  const auto lock = Observer::get().lock();
  return sizes_;
}

Origins Tracer::origins() {
  // Released after the lock: the last owner of a storage may run any code.
  std::vector<c10::Storage> held;
  const auto lock = Observer::get().lock();
  Origins origins;
  for (const auto& [address, entry] : entries_) {
    if (auto storage = entry.storage.lock()) {
      Origin& origin = origins[address] = entry.origin;
      origin.bytes = bytes_with_data(address);
      origin.device = storage.device();
      origin.is_fresh = entry.step == step_;
      held.push_back(std::move(storage));
    }
  }
  return origins;
}

void Tracer::stop() {
  if (std::exchange(is_on_, false)) {
    Observer::get().remove(*this);
  }
}

void Tracer::drop_expired() {
  constexpr size_t kLeastBetweenSweeps = 1024;
  std::erase_if(entries_, [](const auto& entry) { return entry.second.storage.expired(); });
  next_sweep_ = 2 * entries_.size() + kLeastBetweenSweeps;
}

}  // namespace wholebatch::watch
