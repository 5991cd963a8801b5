#include "watch_objects.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/python_variable.h>

#include <string_view>
#include <thread>

namespace wholebatch::python {
namespace {

namespace py = pybind11;
using Id = watch::CensusTaker::Id;

/// A smaller object that refers to no other gets no path of its own.
constexpr int64_t kLeastBytes = 1 << 10;
/// Bounds the memory of a census, which takes some 50 bytes for each object.
constexpr Id kMostObjects = 8'000'000;

class Walk {
 public:
  explicit Walk(watch::CensusTaker& taker) : taker_(taker) {}

  /// Marks namespaces as seen, so that each is reached only as a root.
  void reserve(const py::dict& namespaces) {
    for (const auto& [name, variables] : namespaces) {
      seen_.insert(variables.ptr());
    }
  }

  void run(const py::dict& namespaces) {
    Id next = taker_.size();
    for (const auto& [name, variables] : namespaces) {
      taker_.add(watch::Holder::kRoot, PyObject_Hash(name.ptr()), variables.ptr());
    }
    for (; next < taker_.size(); ++next) {
      if (const void* object = taker_.object(next)) {
        expand(next, static_cast<PyObject*>(const_cast<void*>(object)));
      }
    }
  }

 private:
  struct Type {
    bool is_tensor;
    /// `__sizeof__` and NumPy's `base`. Each is null unless it is written in C and known to be
    /// safe.
    PyObject* size_method;
    PyObject* array_base;
  };

  Type type_of(PyObject* object) {
    PyTypeObject* type = Py_TYPE(object);
    if (const auto known = types_.find(type); known != types_.end()) {
      return known->second;
    }
    // `owner` is the name of the type that defines it.
    const auto member = [&](const py::str& name, PyTypeObject& kind, auto is_trusted) {
      PyObject* found = _PyType_Lookup(type, name.ptr());
      const bool is_usable = found != nullptr && Py_IS_TYPE(found, &kind) &&
                             is_trusted(std::string_view(PyDescr_TYPE(found)->tp_name));
      return is_usable ? found : nullptr;
    };
    const auto is_array = [](std::string_view owner) { return owner == "numpy.ndarray"; };
    const auto is_standard = [&](std::string_view owner) {
      return owner.find('.') == std::string_view::npos || is_array(owner) ||
             owner == "array.array" || owner.starts_with("collections.") ||
             owner.starts_with("_io.");
    };
    return types_[type] = {
               PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0,
               member(size_name_, PyMethodDescr_Type, is_standard),
               member(base_name_, PyGetSetDescr_Type, is_array)};
  }

  static int64_t size_of(PyObject* object, const Type& type) {
    if (type.size_method != nullptr) {
      const auto size =
          py::reinterpret_steal<py::object>(PyObject_CallOneArg(type.size_method, object));
      if (const int64_t bytes = size ? PyLong_AsLongLong(size.ptr()) : -1; bytes >= 0) {
        return bytes;
      }
      PyErr_Clear();
    }
    return Py_TYPE(object)->tp_basicsize;
  }

  void visit(Id parent, uint64_t label, PyObject* object) {
    const bool is_shared = Py_REFCNT(object) > 1;
    if (PyObject_IS_GC(object) == 0) {
      const Type type = type_of(object);
      const bool is_plain = !type.is_tensor && type.array_base == nullptr;
      if (const int64_t bytes = is_plain ? size_of(object, type) : kLeastBytes;
          bytes < kLeastBytes) {
        taker_.add_bytes(parent, is_shared ? 0 : bytes);
        return;
      }
    }
    if (taker_.size() < kMostObjects && seen_.insert(object).second) {
      taker_.add(parent, label, object);
    }
  }

  void visit_member(Id parent, uint64_t label, PyObject* object) {
    taker_.add_member(parent);
    if (object != nullptr) {
      visit(parent, label, object);
    }
  }

  void expand(Id id, PyObject* object) {
    const Type type = type_of(object);
    taker_.add_bytes(id, size_of(object, type));
    if (type.is_tensor) {
      taker_.add_tensor(id, THPVariable_Unpack(object));
    }
    if (type.array_base != nullptr) {
      constexpr uint64_t kBaseLabel = UINT64_MAX;
      const auto base = py::reinterpret_steal<py::object>(
          Py_TYPE(type.array_base)->tp_descr_get(type.array_base, object, nullptr));
      visit(id, kBaseLabel, base.ptr());
    }
    if (PyDict_CheckExact(object)) {
      expand_dict(id, object);
    } else if (PyList_CheckExact(object)) {  // `tp_traverse` goes backwards, so labels would shift.
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(object); ++i) {
        visit_member(id, i, PyList_GET_ITEM(object, i));
      }
    } else if (PyObject_IS_GC(object) != 0 && Py_TYPE(object)->tp_traverse != nullptr) {
      referents_.clear();
      Py_TYPE(object)->tp_traverse(object, note_referent, &referents_);
      for (size_t i = 0; i < referents_.size(); ++i) {
        visit_member(id, i, referents_[i]);
      }
    }
  }

  void expand_dict(Id id, PyObject* dict) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    uint64_t index = 0;
    for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0; index += 2) {
      visit_member(id, PyUnicode_CheckExact(key) ? PyObject_Hash(key) : index, value);
      visit(id, index + 1, key);
    }
  }

  static int note_referent(PyObject* referent, void* referents) noexcept {
    try {
      static_cast<std::vector<PyObject*>*>(referents)->push_back(referent);
      return 0;
    } catch (const std::bad_alloc&) {
      return -1;
    }
  }

  watch::CensusTaker& taker_;
  const py::str size_name_{"__sizeof__"};
  const py::str base_name_{"base"};
  ska::flat_hash_set<PyObject*> seen_;
  ska::flat_hash_map<PyTypeObject*, Type> types_;
  std::vector<PyObject*> referents_;
};

/// In `x.grad = None` and `x.detach_()`, PyTorch gives up the GIL while `x` points at freed memory.
bool may_another_thread_be_cutting_autograd() {
  const py::dict frames = py::module_::import("sys").attr("_current_frames")();
  for (const auto& [thread, frame] : frames) {
    const py::object names = frame.attr("f_code").attr("co_names");
    if (thread.cast<unsigned long>() != PyThread_get_thread_ident() &&
        (names.contains("grad") || names.contains("detach_"))) {
      return true;
    }
  }
  return false;
}

}  // namespace

void PythonObjects::walk(watch::CensusTaker& taker, bool goes_far) {
  resume_collector();
  namespaces_ = py::tuple();
  namespaces_ = roots_();
  has_paused_collector_ = PyGC_Disable() != 0;
  for (int waits = 0; may_another_thread_be_cutting_autograd(); ++waits) {
    if (constexpr int kMostWaits = 20; waits == kMostWaits) {
      taker.avoid_autograd();
      break;
    }
    const py::gil_scoped_release release;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  Walk walk(taker);
  walk.reserve(namespaces_[0]);
  walk.reserve(namespaces_[1]);
  walk.run(namespaces_[0]);
  if (goes_far) {
    taker.leave_users_variables();
    walk.run(namespaces_[1]);
  }
}

void PythonObjects::collect_garbage() {
  resume_collector();
  py::module_::import("gc").attr("collect")();  // Unlike the C function, also when it is off.
}

void PythonObjects::resume_collector() {
  if (std::exchange(has_paused_collector_, false)) {
    PyGC_Enable();
  }
}

}  // namespace wholebatch::python
