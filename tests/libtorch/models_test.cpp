// Ordinary LibTorch models, most of whose operators have no meta kernel without Python.

#include "exact.h"

namespace wholebatch::testing {
namespace {

/// The usual step of a classifier with three classes.
void expect_exact_classifier(nn::Sequential model, const Tensor& x,
                             std::source_location where = std::source_location::current()) {
  const Tensor y = classes(3, {kRows});
  model->to(x.is_floating_point() ? x.scalar_type() : torch::kDouble);
  const auto loss = [&](nn::Sequential& copy) {
    split({x, y});
    return F::cross_entropy(copy->forward(x), y);
  };
  expect_exact(model, loss, where);
}

nn::Sequential convolutional() {
  return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(3, 6, 3).padding(1).bias(false)),
                        nn::BatchNorm2d(6), nn::ReLU(nn::ReLUOptions(true)), nn::MaxPool2d(2),
                        nn::Conv2d(nn::Conv2dOptions(6, 6, 3).groups(3)), nn::GroupNorm(2, 6),
                        nn::SiLU(), nn::ConvTranspose2d(6, kRows, 2), nn::PReLU(),
                        nn::ReflectionPad2d(1), nn::AvgPool2d(2), nn::AdaptiveAvgPool2d(2),
                        nn::Flatten(), nn::Dropout(0.3), nn::Linear(4 * kRows, 3));
}

TEST(a_convolutional_network_is_exact) {
  expect_exact_classifier(convolutional(), normal({kRows, 3, 12, kRows}));
}

TEST(a_convolutional_network_is_exact_in_float32_and_channels_last) {
  const Tensor x = torch::randn({kRows, 3, 12, 10});
  expect_exact_classifier(convolutional(), x.contiguous(at::MemoryFormat::ChannelsLast));
}

TEST(sequences_and_volumes_are_convolved_exactly) {
  expect_exact_classifier(
      nn::Sequential(nn::Conv1d(2, 4, 3), nn::InstanceNorm1d(4), nn::ReLU6(), nn::MaxPool1d(2),
                     nn::Flatten(), nn::BatchNorm1d(12), nn::GLU(), nn::Linear(6, 3)),
      normal({kRows, 2, 8}));
  expect_exact_classifier(nn::Sequential(nn::Conv3d(1, 3, 2), nn::LogSigmoid(), nn::MaxPool3d(2),
                                         nn::AdaptiveAvgPool3d(1), nn::Flatten()),
                          normal({kRows, 1, 5, 5, 5}));
}

TEST(embeddings_and_layer_norm_are_exact) {
  expect_exact_classifier(nn::Sequential(nn::Embedding(nn::EmbeddingOptions(20, 6).padding_idx(0)),
                                         nn::LayerNorm(nn::LayerNormOptions({6})), nn::GELU(),
                                         nn::Flatten(), nn::Linear(30, 3)),
                          classes(20, {kRows, 5}));
}

TEST(a_transformer_with_padding_and_dropout_is_exact) {
  const Tensor x = normal({5, kRows, 8});
  const Tensor is_padding = torch::arange(5) > classes(5, {kRows, 1});
  const auto layer = nn::TransformerEncoderLayerOptions(8, 2).dim_feedforward(12);
  nn::TransformerEncoderLayer model(layer);
  expect_exact(in_double(model), [&](auto& copy) {
    return copy->forward(wholebatch::split(x, 1), Tensor(), split(is_padding)).pow(3).mean();
  });
}

TEST(fused_attention_is_exact) {
  const Tensor x = normal({kRows, 2, 5, 4});
  for (const double dropout : {0.0, 0.2}) {
    expect_exact(in_double(nn::Linear(4, 12)), [&](auto& project) {
      const Tensors parts = project->forward(split(x)).chunk(3, -1);
      return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, dropout, true)
          .square()
          .mean();
    });
  }
}

TEST(recurrent_layers_are_exact) {
  const auto last_output = [](const Tensor& x) {
    return [x](auto& model) {
      return std::get<0>(model->forward(wholebatch::split(x, 1)))[-1].abs().mean();
    };
  };
  const auto two_layers = nn::LSTMOptions(4, 6).num_layers(2).bidirectional(true);
  expect_exact(nn::LSTM(two_layers), last_output(torch::randn({5, kRows, 4})));  // oneDNN's.
  expect_exact(in_double(nn::LSTM(two_layers)), last_output(normal({5, kRows, 4})));
  expect_exact(in_double(nn::GRU(4, 6)), last_output(normal({5, kRows, 4})));
}

TEST(losses_are_exact) {
  const Tensor x = normal({kRows, 6});
  const Tensor target = normal({kRows, 12}).sigmoid();
  const Tensor labels = classes(12, {kRows});
  const Tensor pixels = classes(3, {kRows, 2, 2});
  const Tensor weight = normal({12}).exp();
  const auto weighted =
      F::CrossEntropyFuncOptions().weight(weight).ignore_index(labels[0].item<int64_t>());
  const std::vector<std::function<Tensor(const Tensor&)>> losses{
      [&](const Tensor& y) { return F::mse_loss(y, target); },
      [&](const Tensor& y) { return F::l1_loss(y, target); },
      [&](const Tensor& y) { return F::huber_loss(y, target); },
      [&](const Tensor& y) { return F::smooth_l1_loss(y, target); },
      [&](const Tensor& y) { return F::binary_cross_entropy(y.sigmoid(), target); },
      [&](const Tensor& y) { return F::binary_cross_entropy_with_logits(y, target); },
      [&](const Tensor& y) { return F::cross_entropy(y, labels, weighted); },
      [&](const Tensor& y) { return F::cross_entropy(y.view({-1, 3, 2, 2}), pixels); },
      [&](const Tensor& y) { return F::multi_margin_loss(y, labels); },
      [&](const Tensor& y) { return torch::where(y > 0, y, y.flip(1).roll(1, 1)).var(); },
      [&](const Tensor& y) { return y.index({torch::arange(kRows), labels}).max(); },
      [&](const Tensor& y) {
        return F::cross_entropy(F::normalize(y).mm(target.t()), torch::arange(kRows));
      }};
  for (const auto& loss : losses) {
    expect_exact(in_double(nn::Linear(6, 12)), [&](auto& model) {
      split({x, target, labels, pixels});
      return loss(model->forward(x));
    });
  }
}

TEST(a_gradient_penalty_through_batch_norm_is_exact) {
  const Tensor images = normal({kRows, 2, 5, 5});
  const nn::Sequential critic(nn::Conv2d(2, 3, 3), nn::BatchNorm2d(3), nn::Tanh(), nn::Flatten(),
                              nn::Linear(27, 1));
  expect_exact(in_double(critic), [&](auto& model) {
    const Tensor x = split(images.detach().requires_grad_());
    const Tensor slope = torch::autograd::grad({model->forward(x).sum()}, {x}, {}, true, true)[0];
    return (slope.flatten(1).norm(2, 1) - 1).square().mean();
  });
}

TEST(an_operator_with_no_rule_runs_whole_and_is_named) {
  const Tensor x = normal({kRows, 4});
  Scope scope({.micro_batch = 3});
  const Tensor result = at::pdist(split(x).tanh()).sum();
  const Report report = scope.finish();
  expect_same({result}, {at::pdist(x.tanh()).sum()});
  expect(report.whole_ops.size() == 1 && report.whole_ops[0].name == "aten::_pdist_forward");
  expect(report.whole_ops[0].where.find("models_test.cpp:") != std::string::npos);
}

TEST(dropout_does_not_depend_on_the_micro_batch) {
  const auto draw = [](int64_t rows) {
    torch::manual_seed(0);
    const Scope scope({.micro_batch = rows});
    return keep(torch::dropout(split(torch::ones({100, 50})), 0.25, /*train=*/true));
  };
  const Tensor kept = draw(7);
  expect(kept.equal(draw(100)) && std::abs(kept.eq(0).sum().item<int64_t>() - 1250) < 150);
}

}  // namespace
}  // namespace wholebatch::testing
