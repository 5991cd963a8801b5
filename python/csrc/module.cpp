// wholebatch._C: converts arguments and calls the C++ API.

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "aten/shortcut.h"
#include "calls.h"
#include "compiler.h"
#include "distributed.h"
#include "frontend.h"
#include "guarded_method.h"
#include "kernels/products.h"
#include "plan/trial.h"
#include "rules.h"
#include "watch.h"
#include "wholebatch/block.h"

namespace wholebatch::python {
namespace {

namespace py = pybind11;

class Engine {
 public:
  Engine(const Options& options, const py::object& hooks)
      : frontend_(hooks), block_(options, frontend_) {}

  void set_compiler(const py::object& compile) {
    compiler_.emplace(compile);
    block_.set_compiler(&*compiler_);
  }

  /// The block, for this thread alone while the result lives. An evaluation gives up the GIL, and
  /// autograd has a thread for each device.
  class Turn {
   public:
    explicit Turn(Engine& engine) : engine_(engine), lock_(engine.mutex_, std::try_to_lock) {
      if (!lock_) {
        const py::gil_scoped_release release;
        lock_.lock();
      }
      ++engine_.turns_;
    }

    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

    ~Turn() {
      if (engine_.turns_ == 1 && engine_.failure_) {
        const py::error_scope pending;
        engine_.block_.abort(*engine_.failure_);
      }
      --engine_.turns_;
    }

    Block& operator*() const { return engine_.block_; }

   private:
    Engine& engine_;
    std::unique_lock<std::recursive_mutex> lock_;
  };

  /// Python code that the block has called may end it, as when a generator is collected. The block
  /// is then aborted when the outermost call returns.
  void abort(py::handle error) {
    std::exception_ptr failure = failure_of(error);
    const Turn turn(*this);
    failure_ = std::move(failure);
  }

  Report finish(bool is_rehearsal) {
    const Turn turn(*this);
    if (turns_ > 1) {
      throw std::runtime_error("wholebatch: a block cannot end inside one of its own operators.");
    }
    is_rehearsal ? block_.rehearse() : block_.commit();
    return block_.report();
  }

  Lines& lines() { return frontend_.lines(); }

 private:
  PythonFrontend frontend_;
  std::optional<PythonCompiler> compiler_;
  Block block_;
  std::recursive_mutex mutex_;
  int turns_ = 0;
  std::optional<std::exception_ptr> failure_;
};

template <class Result, class... Arguments>
auto in_turn(Result (Block::*method)(Arguments...)) {
  return [method](Engine& engine, Arguments... arguments) {
    return ((*Engine::Turn(engine)).*method)(arguments...);
  };
}

py::object dispatch(Engine& engine, py::handle overload, const py::tuple& args, py::handle kwargs) {
  const c10::OperatorHandle op = operator_of(overload);
  torch::jit::Stack stack = to_stack(op.schema(), args, kwargs);
  engine.lines().note_operator();
  (*Engine::Turn(engine)).dispatch(op, stack);
  return to_python(std::move(stack));
}

std::vector<at::Tensor> split(
    Engine& engine, const std::vector<std::tuple<std::string, at::Tensor, int64_t>>& leaves) {
  std::vector<Batched> members;
  members.reserve(leaves.size());
  for (const auto& [name, tensor, dim] : leaves) {
    members.push_back({tensor, dim, name});
  }
  return (*Engine::Turn(engine)).split(std::move(members));
}

std::vector<at::Tensor> reshard_gradients(
    Engine& engine, const std::vector<std::pair<Shard, std::optional<at::Tensor>>>& weights) {
  std::vector<Shard> shards;
  std::vector<at::Tensor> wholes;
  for (const auto& [shard, whole] : weights) {
    shards.push_back(shard);
    wholes.push_back(whole.value_or(at::Tensor()));
  }
  return (*Engine::Turn(engine)).reshard_gradients(shards, wholes);
}

py::object error_of(const BudgetError& error) {
  const py::object type = py::module_::import("wholebatch._errors").attr("BudgetError");
  return type(error.what(), error.needed_bytes(), error.budget_bytes());
}

void translate(std::exception_ptr error) {
  try {
    std::rethrow_exception(std::move(error));
  } catch (const BudgetError& budget) {
    const py::object raised = error_of(budget);
    py::set_error(py::type::of(raised), raised);
  } catch (const SpillError& spill) {
    py::set_error(PyExc_OSError, py::make_tuple(spill.code().value(), spill.what()));
  } catch (const c10::Error&) {
    torch::translate_exception_to_python(std::current_exception());
  } catch (python_error& raised) {
    raised.restore();
  }
}

/// Set once, and never freed.
struct {
  py::handle mode_class;
  py::handle engine_name;
} shortcut_state;

bool take_shortcut(void* mode, const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const py::gil_scoped_acquire acquire;
  const py::handle object(static_cast<PyObject*>(mode));
  if (!py::type::handle_of(object).is(shortcut_state.mode_class)) {
    return false;
  }
  const py::object held = object.attr(shortcut_state.engine_name);
  if (held.is_none()) {
    return false;
  }
  try {
    auto& engine = held.cast<Engine&>();
    engine.lines().note_operator();
    (*Engine::Turn(engine)).dispatch(op, stack);
    return true;
  } catch (...) {
    // PyTorch would not know the engine's errors. A function of this module translates them.
    const std::exception_ptr error = std::current_exception();
    const auto result = py::reinterpret_steal<py::object>(
        PyObject_CallNoArgs(py::cpp_function([&] { std::rethrow_exception(error); }).ptr()));
    python_error raised;
    raised.persist();
    throw std::move(raised);
  }
}

void bind_options(py::module_& module) {
  py::class_<Amount>(module, "Amount")
      .def(py::init<>())
      .def_static("parse", &Amount::parse)
      .def_static("of_bytes", &Amount::of_bytes);
  py::class_<Options>(module, "Options")
      .def(py::init([](Amount memory, std::optional<int64_t> micro_batch,
                       std::optional<std::string> spill, bool strict, bool torch_random,
                       py::handle group, bool atomic) {
        Options options{memory, micro_batch, std::move(spill), strict,
                        torch_random ? Random::Torch : Random::Counter};
        options.batch_across = group_of(group);
        options.atomic = atomic;
        options.check();
        return options;
      }))
      .def_readwrite("rehearsal", &Options::rehearsal);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_local_exception_translator(translate);
  bind_options(module);
  bind_guarded_method(module);
  bind_rules(module);
  bind_watch(module);
  bind_distributed(module);
  py::class_<Report>(module, "Report", py::module_local())
      .def("to_json", &Report::to_json)
      .def("to_table", &Report::to_table);
  py::class_<Engine>(module, "Engine")
      .def(py::init<const Options&, const py::object&>())
      .def("set_compiler", &Engine::set_compiler)
      .def("dispatch", dispatch)
      .def("split", split)
      .def("keep", in_turn(&Block::keep))
      .def("is_pending",
           [](Engine& engine, const at::Tensor& tensor) {
             return (*Engine::Turn(engine)).is_pending(tensor);
           })
      .def("batch_dim", in_turn(&Block::batch_dim))
      .def("awaits_gradient", in_turn(&Block::awaits_gradient))
      .def("read", in_turn(&Block::read))
      .def("settle", in_turn(&Block::settle))
      .def("expose", in_turn(&Block::expose))
      .def("settle_constants", in_turn(&Block::settle_constants))
      .def("remember_grad", in_turn(&Block::remember_grad))
      .def("remember_data", in_turn(&Block::remember_data))
      .def("prepare_write", in_turn(&Block::prepare_write))
      .def("prepare_resize", in_turn(&Block::prepare_resize))
      .def("set_runs_at_once", in_turn(&Block::set_runs_at_once))
      .def("join", in_turn(&Block::join))
      .def("broadcast", in_turn(&Block::broadcast))
      .def("average_gradients", in_turn(&Block::average_gradients))
      .def("unshard", in_turn(&Block::unshard))
      .def("reshard_gradients", reshard_gradients)
      .def("refusal",
           [](Engine& engine) -> py::object {
             const std::optional<BudgetError> refusal = (*Engine::Turn(engine)).refusal();
             return refusal ? error_of(*refusal) : py::none();
           })
      .def("finish", &Engine::finish)
      .def("is_partly_applied",
           [](Engine& engine) { return (*Engine::Turn(engine)).is_partly_applied(); })
      .def("abort", &Engine::abort)
      .def("is_open", [](Engine& engine) { return (*Engine::Turn(engine)).is_open(); });
  module.def("install_shortcut", [](const py::type& mode_class) {
    shortcut_state = {mode_class.inc_ref(), PyUnicode_InternFromString("engine")};
    install_shortcut(take_shortcut);
  });
  module.def("has_data", has_data);
  module.def("empty_cache", empty_cache);
  module.def(
      "set_trial",
      [](uint64_t seed, bool batch_slides, bool compiles_all) {
        plan::set_trial({seed, batch_slides, compiles_all});
      },
      py::arg("seed") = 0, py::arg("batch_slides") = false, py::arg("compiles_all") = false);
  module.def("try_products", ops::try_products);
  module.def("planning_seconds", plan::planning_seconds);
}

}  // namespace wholebatch::python
