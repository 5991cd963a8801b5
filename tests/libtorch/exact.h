#pragma once

// Runs a step as plain LibTorch and inside a scope, from the same state, and compares the two.

#include <torch/autograd.h>
#include <torch/nn.h>
#include <torch/optim.h>
#include <wholebatch/scope.h>

#include "testing.h"

namespace wholebatch::testing {

using torch::Tensor;
using Tensors = std::vector<Tensor>;
namespace nn = torch::nn;
namespace F = torch::nn::functional;

constexpr int64_t kRows = 11;

inline Tensor normal(at::IntArrayRef sizes) { return torch::randn(sizes, torch::kDouble); }
inline Tensor classes(int64_t count, at::IntArrayRef sizes) {
  return torch::randint(count, sizes, torch::kLong);
}

template <class Module>
Module in_double(Module module) {
  module->to(torch::kDouble);
  return module;
}

/// Copies of the parameters, their gradients and the buffers.
inline Tensors snapshot(const nn::Module& module) {
  Tensors tensors = module.buffers();
  for (const Tensor& parameter : module.parameters()) {
    tensors.insert(tensors.end(), {parameter, parameter.grad()});
  }
  for (Tensor& tensor : tensors) {
    tensor = tensor.defined() ? tensor.detach().clone() : tensor;
  }
  return tensors;
}

/// Equal but for the order of sums.
inline void expect_same(const Tensors& actual, const Tensors& expected,
                        std::source_location where = std::source_location::current()) {
  expect(actual.size() == expected.size(), "", where);
  for (size_t i = 0; i < expected.size(); ++i) {
    expect(actual[i].defined() == expected[i].defined(), c10::str("tensor ", i, " is missing"),
           where);
    if (expected[i].defined()) {
      const double tolerance = expected[i].scalar_type() == torch::kFloat ? 2e-5 : 1e-10;
      const double scale = std::max(1e-2, expected[i].abs().max().item<double>());
      expect(actual[i].sizes() == expected[i].sizes() &&
                 actual[i].allclose(expected[i], 0, tolerance * scale),
             c10::str("tensor ", i, " differs"), where);
    }
  }
}

/// Checks `loss(model).backward()`, where `loss` splits its batch. Every operator must be split.
template <class Model, class Loss>
void expect_exact(Model model, const Loss& loss,
                  std::source_location where = std::source_location::current()) {
  const auto run = [&](const Options& options) {
    Model copy(std::dynamic_pointer_cast<typename Model::ContainedType>(model->clone()));
    torch::manual_seed(0);
    Scope scope(options, where);
    const Tensor result = loss(copy);
    result.backward();
    const Report report = scope.finish();
    expect(!options.enabled || report.sweeps.back().micro_batch <= 3, report.to_table(), where);
    Tensors tensors = snapshot(*copy);
    tensors.push_back(result.detach());
    return tensors;
  };
  const Tensors expected = run({.enabled = false});
  expect_same(run({.micro_batch = 3, .strict = true, .random = Random::Torch}), expected, where);
}

/// Checks that `body` throws an `Error` with these words.
template <class Error, class Body>
void expect_error(const char* words, const Body& body,
                  std::source_location where = std::source_location::current()) {
  std::string message = "nothing was thrown";
  try {
    body();
  } catch (const Error& error) {
    message = error.what();
  }
  expect(message.find(words) != std::string::npos, message, where);
}

}  // namespace wholebatch::testing
