// Trains a BatchNorm network, and then takes a second-order MAML step with it, under a budget.
// Each is also done in plain LibTorch, and the program fails unless the two agree.
//
//   train [MEMORY]

#include <torch/autograd.h>
#include <torch/nn.h>
#include <torch/optim/sgd.h>
#include <wholebatch/scope.h>

#include <iostream>

namespace {

using torch::Tensor;
using Tensors = std::vector<Tensor>;
namespace nn = torch::nn;

constexpr int64_t kRows = 512;
constexpr int64_t kSide = 12;
constexpr int64_t kChannels = 8;
constexpr int64_t kClasses = 4;
constexpr int kSteps = 5;
constexpr double kInnerRate = 0.1;

struct Batch {
  Tensor images;
  Tensor labels;
};

/// Noise whose brightness tells its class.
Batch sample() {
  const Tensor labels = torch::randint(kClasses, {kRows}, torch::kLong);
  const Tensor noise = torch::randn({kRows, 1, kSide, kSide}, torch::kDouble);
  return {noise + labels.view({-1, 1, 1, 1}), labels};
}

nn::Sequential make_network() {
  nn::Sequential network(nn::Conv2d(nn::Conv2dOptions(1, kChannels, 3).padding(1).bias(false)),
                         nn::BatchNorm2d(kChannels), nn::ReLU(), nn::MaxPool2d(2), nn::Flatten(),
                         nn::Linear(kChannels * kSide * kSide / 4, kClasses));
  network->to(torch::kDouble);
  return network;
}

/// The loss of the same network with other weights, as MAML's inner step leaves them.
Tensor loss_with(const Tensors& weights, const Batch& batch) {
  wholebatch::split({batch.images, batch.labels});
  Tensor x = torch::conv2d(batch.images, weights[0], {}, /*stride=*/1, /*padding=*/1);
  x = torch::batch_norm(x, weights[1], weights[2], {}, {}, /*training=*/true, 0.1, 1e-5, false);
  x = torch::max_pool2d(x.relu(), 2).flatten(1);
  return torch::cross_entropy_loss(torch::linear(x, weights[3], weights[4]), batch.labels);
}

void train(nn::Sequential& network, const wholebatch::Options& options) {
  torch::optim::SGD optimizer(network->parameters(), torch::optim::SGDOptions(0.01).momentum(0.9));
  for (int step = 1; step <= kSteps; ++step) {
    const Batch batch = sample();
    wholebatch::Scope scope(options);
    wholebatch::split({batch.images, batch.labels});
    const Tensor loss = torch::cross_entropy_loss(network->forward(batch.images), batch.labels);
    loss.backward();
    const wholebatch::Report report = scope.finish();

    optimizer.step();
    optimizer.zero_grad();
    if (options.enabled) {
      std::cout << (step == 1 ? report.to_table() + "\n" : "") << "step " << step << ": loss "
                << loss.item<double>() << "\n";
    }
  }
}

/// Leaves the gradient of the query loss after an inner step, through that step.
void meta_step(const Tensors& weights, const wholebatch::Options& options) {
  const Batch support = sample();
  const Batch query = sample();
  wholebatch::Scope scope(options);
  Tensors adapted = torch::autograd::grad({loss_with(weights, support)}, weights, {},
                                          /*retain_graph=*/true, /*create_graph=*/true);
  for (size_t i = 0; i < weights.size(); ++i) {
    adapted[i] = weights[i] - kInnerRate * adapted[i];
  }
  loss_with(adapted, query).backward();
  const wholebatch::Report report = scope.finish();
  if (options.enabled) {
    std::cout << "\nSecond-order MAML: a peak of " << wholebatch::format_bytes(report.peak_bytes)
              << " in place of " << wholebatch::format_bytes(report.unsplit_bytes) << ", in "
              << report.sweeps.size() << " sweeps\n";
  }
}

/// The trained weights, the running statistics and the meta-gradient, as one vector.
Tensor run(const wholebatch::Options& options) {
  torch::manual_seed(0);
  nn::Sequential network = make_network();
  train(network, options);
  meta_step(network->parameters(), options);

  Tensors results = network->buffers();
  for (const Tensor& weight : network->parameters()) {
    results.insert(results.end(), {weight.detach(), weight.grad()});
  }
  for (Tensor& result : results) {
    result = result.flatten();
  }
  return torch::cat(results);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Tensor budgeted = run({.memory = wholebatch::Amount::parse(argc > 1 ? argv[1] : "4MiB")});
    const double difference = (budgeted - run({.enabled = false})).abs().max().item<double>();
    std::cout << "The largest difference from plain LibTorch: " << difference << "\n";
    return difference < 1e-10 ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
