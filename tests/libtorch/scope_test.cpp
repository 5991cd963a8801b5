// The scope itself: its budget, its ends, and how it shares the dispatcher.

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <fstream>
#include <thread>

#include "exact.h"

namespace wholebatch::testing {
namespace {

constexpr int64_t kMiB = 1 << 20;

nn::Sequential small_network() {
  torch::manual_seed(0);
  return in_double(
      nn::Sequential(nn::Linear(4, 6), nn::BatchNorm1d(6), nn::Tanh(), nn::Linear(6, 1)));
}

void backward(nn::Sequential& model, const Tensor& x) {
  model->forward(split(x)).square().mean().backward();
}

/// The most that the process has had resident, or 0 where the system does not say.
int64_t resident_peak() {
  std::ifstream status("/proc/self/status");
  int64_t kibibytes = 0;
  for (std::string word; status >> word && !(word == "VmHWM:" && status >> kibibytes);) {
  }
  return kibibytes << 10;
}

TEST(a_step_stays_inside_its_budget_seen_from_outside) {
  nn::Sequential model(nn::Conv2d(1, 16, 3), nn::BatchNorm2d(16), nn::ReLU(), nn::MaxPool2d(2));
  const Tensor x = torch::randn({2048, 1, 34, 34});
  const auto step = [&](const Tensor& images) {
    Scope scope("16MiB");
    backward(model, images);
    return scope.finish();
  };
  step(x.narrow(0, 0, 8));  // Loads the kernels.
  const int64_t before = resident_peak();
  const Report report = step(x);
  expect(report.budget_bytes == 16 * kMiB && report.peak_bytes <= 16 * kMiB, report.to_table());
  expect(report.unsplit_bytes > 400 * kMiB, report.to_table());
  expect(resident_peak() - before < 32 * kMiB, format_bytes(resident_peak() - before));
}

TEST(a_scope_finishes_at_its_closing_brace) {
  const Tensor x = normal({kRows, 4});
  nn::Sequential plain = small_network();
  nn::Sequential model = small_network();
  for (int step = 0; step < 2; ++step) {
    backward(plain, x);
    const Scope scope(kMiB, {.micro_batch = 2});
    backward(model, x);
  }
  expect_same(snapshot(*model), snapshot(*plain));
}

TEST(optimizers_step_inside_a_scope) {
  namespace optim = torch::optim;
  const Tensor x = normal({kRows, 4});
  const auto check = [&]<class Optimizer>(std::type_identity<Optimizer>, const auto& settings) {
    const auto train = [&](bool enabled) {
      nn::Sequential model = small_network();
      model[0]->named_parameters()["bias"].requires_grad_(false);  // Its gradient is only noise.
      Optimizer optimizer(model->parameters(), settings);
      for (int step = 0; step < 3; ++step) {
        const Scope scope({.micro_batch = 3, .strict = true, .enabled = enabled});
        optimizer.zero_grad();
        backward(model, x);
        nn::utils::clip_grad_norm_(model->parameters(), 0.1);
        optimizer.step();
      }
      return snapshot(*model);
    };
    expect_same(train(true), train(false));
  };
  check(std::type_identity<optim::SGD>(), optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.1));
  check(std::type_identity<optim::AdamW>(), optim::AdamWOptions(0.01).amsgrad(true));
  check(std::type_identity<optim::RMSprop>(), optim::RMSpropOptions(0.01).centered(true));
  check(std::type_identity<optim::Adagrad>(), optim::AdagradOptions(0.01));
}

TEST(an_exception_undoes_gradients_and_buffers) {
  const Tensor x = normal({kRows, 4});
  nn::Sequential model = small_network();
  for (int gradients = 0; gradients < 2; ++gradients) {
    const Tensors before = snapshot(*model);
    Tensor loss;
    expect_error<std::domain_error>("stop", [&] {
      const Scope scope({.micro_batch = 3});
      backward(model, x);
      model->parameters()[0].grad().sum().item<double>();  // Some of the work is done by now.
      loss = model->forward(x).sum();
      throw std::domain_error("stop");
    });
    expect_same(snapshot(*model), before);
    expect_error<std::exception>("has no data", [&] { loss.item<double>(); });
    backward(model, x);
  }
}

TEST(an_exception_undoes_the_steps_of_a_protected_optimizer) {
  const Tensor x = normal({kRows, 4});
  const auto train = [&](bool fails_in_between) {
    nn::Sequential model = small_network();
    torch::optim::Adam optimizer(model->parameters(), 0.1);
    const auto step = [&] {
      optimizer.zero_grad();
      backward(model, x);
      optimizer.step();
    };
    const auto fail = [&] {
      const Scope scope({.micro_batch = 3});
      protect(optimizer);
      step();
      throw std::domain_error("stop");
    };
    for (int round = 0; round < 3; ++round) {
      if (fails_in_between) {
        const Tensors before = snapshot(*model);
        expect_error<std::domain_error>("stop", fail);
        expect_same(snapshot(*model), before);
      }
      step();
    }
    return snapshot(*model);
  };
  expect_same(train(true), train(false));
}

TEST(a_budget_that_is_too_small_names_one_that_is_enough) {
  nn::Sequential model(nn::Linear(256, 1024));
  const Tensor x = torch::randn({64, 256});
  const Tensors before = snapshot(*model);
  int64_t budget = kMiB / 2;
  const auto step = [&] {
    const Scope scope(budget);
    backward(model, x);
  };
  try {
    step();
  } catch (const BudgetError& error) {
    expect(error.budget_bytes() == budget);
    budget = error.needed_bytes();
  }
  expect(budget > kMiB);
  expect_same(snapshot(*model), before);
  step();
  expect(model->parameters()[0].grad().abs().sum().item<double>() > 0);
}

TEST(a_refusal_that_is_caught_still_ends_the_scope) {
  const Tensor total = torch::zeros({});
  expect_error<BudgetError>("budget", [&] {
    const Scope scope(kMiB);
    const Tensor x = split(torch::ones({4000, 1}));
    total.add_(x.sum());
    expect_error<BudgetError>("budget", [&] { read(x.expand({-1, 500}) * 2); });
  });
  expect(total.item<double>() == 0);
}

TEST(a_scope_can_end_on_another_thread) {
  const Tensor total = torch::zeros({});
  for (int step = 0; step < 2; ++step) {
    Scope scope;
    total.add_(split(torch::ones({4})).sum());
    std::thread([&] { scope.finish(); }).join();
  }
  expect(total.item<double>() == 8);
}

TEST(a_scope_in_a_destructor_finishes_while_an_exception_passes) {
  Tensor total;
  expect_error<std::domain_error>("stop", [&] {
    const auto on_the_way = c10::make_scope_exit([&] {
      const Scope scope;
      total = split(torch::ones({5})).sum();
    });
    throw std::domain_error("stop");
  });
  expect(total.item<double>() == 5);
}

TEST(a_rehearsal_reports_and_changes_nothing) {
  nn::Sequential model = small_network();
  const Tensors before = snapshot(*model);
  Scope scope({.micro_batch = 3, .rehearsal = true});
  backward(model, normal({kRows, 4}));
  const Report report = scope.finish();
  expect(report.is_estimate && report.predicted_bytes > 0 && report.sweeps[0].rows == kRows);
  expect_same(snapshot(*model), before);
}

TEST(only_kept_values_outlive_the_scope_if_they_are_large) {
  const Tensor x = normal({4096, 32});
  Scope scope("4MiB");
  const Tensor kept = keep(split(x).exp());
  const Tensor dropped = x.sin();
  scope.finish();
  expect_same({kept}, {x.exp()});
  expect_error<std::exception>("keep", [&] { dropped.sum(); });
}

TEST(values_are_read_printed_and_written_by_pointer) {
  const Tensor x = torch::arange(6, torch::kFloat);
  const std::string printed = c10::str(x, x * 2);
  const Scope scope({.micro_batch = 2});
  const Tensor doubled = split(x) * 2;
  expect(doubled.sum().item<float>() == 30);
  expect_error<std::exception>("pending", [&] { doubled.data_ptr<float>(); });
  expect(c10::str(read(x), read(doubled)) == printed);
  expose(doubled).data_ptr<float>()[0] = 100;
  expect(doubled.sum().item<float>() == 130);
  expect(torch::tensor(std::vector<float>(1 << 18, 1)).sum().item<float>() == 1 << 18);
}

TEST(an_input_that_is_overwritten_by_pointer_is_an_error) {
  const Tensor x = torch::ones({6});
  Scope scope;
  const Tensor total = split(x).sum();
  x.data_ptr<float>()[3] = 5;
  expect_error<std::runtime_error>("overwritten", [&] { scope.finish(); });
}

TEST(misuse_is_explained) {
  expect_error<std::invalid_argument>("known unit", [] { Scope("2 parsecs").finish(); });
  expect_error<std::invalid_argument>("at least 1", [] { Scope({.micro_batch = 0}).finish(); });
  Scope scope;
  const Tensor x = split(torch::ones({4, 2}));
  expect_error<std::runtime_error>("nested", [] { Scope().finish(); });
  expect_error<std::invalid_argument>("4 and 3", [&] { split({x, torch::ones({3})}); });
  expect_error<std::invalid_argument>("dimension 2", [&] { wholebatch::split(x, 2); });
  expect_error<c10::Error>("1D tensors", [&] { x.sum().dot(x[0]); });
  expect_error<c10::Error>("channels",
                           [&] { torch::conv1d(x.unsqueeze(1), torch::ones({3, 5, 1})); });
  const Tensor total = x.sum();
  scope.finish();
  expect(total.item<float>() == 8);
  expect_error<std::runtime_error>("already ended", [&] { scope.finish(); });
}

TEST(inference_mode_works_inside_a_scope_and_past_its_end) {
  nn::Sequential model = small_network();
  model->eval();
  const Tensor x = normal({kRows, 4});
  Tensor output;
  Scope scope({.micro_batch = 3, .strict = true});
  {
    const c10::InferenceMode inference;
    output = keep(model->forward(split(x)));
    scope.finish();
  }
  expect_same({output}, {model->forward(x)});
}

TEST(each_thread_has_a_scope_of_its_own_or_none) {
  Scope scope({.micro_batch = 2});
  const Tensor mine = split(torch::ones({5})).sum();
  float plain = 0;
  Tensor theirs;
  std::thread([&] {
    plain = *split(torch::ones({3})).sum().data_ptr<float>();
    const Scope other;
    theirs = split(torch::ones({7})).sum();
  }).join();
  scope.finish();
  expect(mine.item<float>() == 5 && plain == 3 && theirs.item<float>() == 7);
}

struct Cube : torch::autograd::Function<Cube> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return x * x * x;
  }
  static Tensors backward(torch::autograd::AutogradContext* context, Tensors grads) {
    return {grads[0] * 3 * context->get_saved_variables()[0].square()};
  }
};

TEST(a_custom_autograd_function_is_split) {
  const Tensor x = normal({kRows, 4});
  expect_exact(small_network(),
               [&](auto& model) { return Cube::apply(model->forward(split(x))).mean(); });
}

TEST(an_operator_defined_later_is_recorded_and_fake_tensors_keep_their_kernel) {
  Scope({.enabled = true}).finish();
  torch::Library library(torch::Library::DEF, "later", std::nullopt, __FILE__, __LINE__);
  library.def("first(Tensor x) -> float");
  library.impl("first", c10::kCPU, [](const Tensor& x) { return *x.const_data_ptr<double>(); });
  library.impl("first", c10::DispatchKey::Fake, [](const Tensor& /*x*/) { return -1.0; });
  const auto first = c10::Dispatcher::singleton()
                         .findSchemaOrThrow("later::first", "")
                         .typed<double(const Tensor&)>();

  Scope scope;
  expect(first.call(split(torch::ones({4}, torch::kDouble)) * 3) == 3);
  scope.finish();
  const auto fake = at::detail::make_tensor<c10::TensorImpl>(
      c10::DispatchKeySet({c10::DispatchKey::Fake, c10::DispatchKey::Meta}),
      caffe2::TypeMeta::Make<double>(), at::Device(at::kMeta));
  expect(first.call(fake) == -1);
}

}  // namespace
}  // namespace wholebatch::testing
