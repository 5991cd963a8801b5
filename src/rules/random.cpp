// Random operators. Each is lowered to a counter-based draw, or declines and is then run at once.

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Generator.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/leaky_relu.h>
#include <ATen/ops/native_dropout_backward.h>

#include <cmath>
#include <limits>

#include "aten/internals.h"
#include "kernels/ops.h"
#include "rules/table.h"

namespace wholebatch::rules {
namespace {

using at::Tensor;
using ops::Distribution;
using Limits = std::numeric_limits<double>;

std::optional<at::Generator> generator_of(const Call& call) {
  return call.has("generator") ? std::optional(call["generator"].toGenerator()) : std::nullopt;
}

struct Parameters {
  Distribution distribution;
  double a = 0;
  double b = 0;
};

double largest_finite(at::ScalarType dtype) {
  if (dtype == at::kHalf) {
    return std::numeric_limits<at::Half>::max();
  }
  return dtype == at::kDouble ? Limits::max() : std::numeric_limits<float>::max();
}

/// Arguments that fail this go to PyTorch's own kernel, which says what is wrong with them.
bool is_valid(Parameters draw, const Tensor& self) {
  constexpr double kLargestExactInteger = 0x1p40;
  const bool real = self.is_floating_point();
  switch (draw.distribution) {
    case Distribution::Bernoulli:
      return draw.a >= 0 && draw.a <= 1 && !self.is_complex();
    case Distribution::Uniform:
      return real && draw.a <= draw.b &&
             std::max({-draw.a, draw.b, draw.b - draw.a}) <= largest_finite(self.scalar_type());
    case Distribution::Normal:
      return real && draw.b >= 0;
    case Distribution::Exponential:
      return real && draw.a > 0;
    case Distribution::Integer:
      return draw.a < draw.b && std::max(-draw.a, draw.b) <= kLargestExactInteger &&
             !self.is_complex() &&
             (self.scalar_type() == at::kLong ||
              (draw.a >= 0 && draw.b <= (self.scalar_type() == at::kBool ? 2 : INT8_MAX)));
  }
  return false;
}

Lowering in_place(const std::function<std::optional<Parameters>(const Call&)>& parameters) {
  return [parameters](const Call& call, Tracer& tracer) -> Returns {
    const Tensor self = call.tensor("self");
    const std::optional<Parameters> draw = parameters(call);
    if (!draw || !is_valid(*draw, self) || !tracer.draws_by_counter(self)) {
      return std::nullopt;
    }
    ops::draw(self, take_key(call, self.device()), draw->distribution, draw->a, draw->b);
    return Stack{self};
  };
}

std::optional<Parameters> integers(const Call& call) {
  if (!call.has("to")) {
    return std::nullopt;
  }
  return Parameters{Distribution::Integer, call.has("from") ? call.number("from") : 0,
                    call.number("to")};
}

/// PyTorch defines the functional forms as an empty tensor and a draw into it. Doing the same here
/// takes only the operand's shape, and gives the same numbers when draws are not counter-based.
Lowering like(const std::function<void(const Call&, const Tensor&)>& draw) {
  return [draw](const Call& call, Tracer& /*tracer*/) -> Returns {
    const Tensor self = call.tensor("self");
    if (call.has("high") && !call["high"].isInt()) {
      return std::nullopt;
    }
    at::TensorOptions options = self.options();
    options = call.has("dtype") ? options.dtype(call["dtype"].toScalarType()) : options;
    options = call.has("device") ? options.device(call["device"].toDevice()) : options;
    const auto format = call.has("memory_format")
                            ? std::optional(call["memory_format"].toMemoryFormat())
                            : std::nullopt;
    const Tensor result = at::empty_like(self, options, format);
    draw(call, result);
    return Stack{result};
  };
}

Tensor uniform_like(const Call& call, const Tensor& like) {
  const auto dtype = like.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  return at::empty_like(like, like.options().dtype(dtype)).uniform_(0, 1, generator_of(call));
}

Returns lower_bernoulli(const Call& call, Tracer& tracer) {
  const Tensor self = call.tensor("self");
  const Tensor p = call.has("p") ? call.tensor("p") : self;
  if (!p.is_floating_point() || !(tracer.draws_by_counter(self) || tracer.draws_by_counter(p))) {
    return std::nullopt;
  }
  const Tensor valid = ops::in_range(p, 0, 1, "bernoulli expects all elements of p in [0, 1]");
  const Tensor hits = uniform_like(call, p.expand(self.sizes())).lt(valid);
  const bool in_place = call.op().schema().is_mutable();
  return Stack{(in_place ? self : at::empty_like(self, at::MemoryFormat::Contiguous)).copy_(hits)};
}

Returns lower_normal(const Call& call, Tracer& tracer) {
  const auto term = [&](const char* name) {
    return call[name].isTensor() ? call.tensor(name) : Tensor();
  };
  const Tensor mean = term("mean");
  const Tensor deviation = term("std");
  const auto by_counter = [&](const Tensor& tensor) {
    return tensor.defined() && tracer.draws_by_counter(tensor);
  };
  if ((!by_counter(mean) && !by_counter(deviation)) ||
      (!deviation.defined() && call.number("std") < 0)) {
    return std::nullopt;
  }
  const Tensor shape = mean.defined() && deviation.defined() ? mean + deviation
                                                             : (mean.defined() ? mean : deviation);
  const Tensor noise =
      at::empty_like(shape, at::MemoryFormat::Contiguous).normal_(0, 1, generator_of(call));
  const Tensor scaled = deviation.defined()
                            ? noise * ops::in_range(deviation, 0, Limits::infinity(),
                                                    "normal expects all elements of std >= 0.0")
                            : noise * call.number("std");
  return Stack{mean.defined() ? scaled + mean : scaled + call.number("mean")};
}

Returns lower_dropout(const Call& call, Tracer& tracer) {
  const Tensor input = call.tensor("input");
  const double keep = 1 - call.number("p");
  if ((call.has("train") && !call.flag("train")) || !tracer.draws_by_counter(input)) {
    return std::nullopt;
  }
  const Tensor mask = at::empty_like(input, input.options().dtype(at::kBool)).bernoulli_(keep);
  // Its own backward does to the input just what it does.
  return Stack{at::native_dropout_backward(input, mask, keep == 0 ? 0 : 1 / keep), mask};
}

Returns lower_rrelu(const Call& call, Tracer& tracer) {
  const Tensor self = call.tensor("self");
  const double lower = call.number("lower");
  const double upper = call.number("upper");
  if (lower > upper || (call.flag("training") && !tracer.draws_by_counter(self))) {
    return std::nullopt;
  }
  Tensor result;
  if (call.flag("training")) {
    const Tensor slopes = at::empty_like(self).uniform_(lower, upper, generator_of(call));
    result = self * call.tensor("noise").copy_(slopes.masked_fill(self.gt(0), 1));
  } else {
    result = at::leaky_relu(self, (lower + upper) / 2);
  }
  return Stack{call.op().schema().name().ends_with('_') ? self.copy_(result) : result};
}

/// Without replacement, the samples are the first arrivals of independent exponential clocks.
Returns lower_multinomial(const Call& call, Tracer& tracer) {
  const Tensor self = call.tensor("self");
  const int64_t count = call.integer("num_samples");
  if (self.dim() != 2 || !self.is_floating_point() || count < 1 || count > self.size(1) ||
      (count > 1 && call.flag("replacement")) || !tracer.draws_by_counter(self)) {
    return std::nullopt;
  }
  constexpr std::string_view kMessage =
      "multinomial: each row of probabilities must be finite, with none below 0 and one above";
  const Tensor weights = ops::in_range(self, 0, Limits::max(), kMessage);
  const Tensor largest = ops::in_range(weights.amax(1, /*keepdim=*/true), Limits::denorm_min(),
                                       Limits::max(), kMessage);
  const Tensor waits = uniform_like(call, self).log().neg();
  return Stack{std::get<1>((weights / waits / largest).topk(count))};
}

void draw(Builder& builder) {
  builder.pointwise();
  builder.shape_only("self");
  Kernel& kernel = builder.kernel();
  kernel.slicing.window_argument = builder.index("window");
  const Element& element = kernel.elements[0];
  const auto distribution = static_cast<Distribution>(builder.integer("distribution"));
  const bool is_cpu = element.device.is_cpu();
  const bool is_real = element.dtype == at::kFloat || element.dtype == at::kDouble;
  int64_t workspace = is_cpu && distribution == Distribution::Uniform ? 1 : 0;  // An element.
  if (distribution == Distribution::Bernoulli) {
    workspace += (is_cpu ? is_real : element.dtype == at::kBool) ? 0 : 1;
  } else if (distribution == Distribution::Integer || !is_real) {
    workspace += sizeof(double);
  }
  kernel.results[0].workspace = workspace * builder.result_geometry(0).numel();
}

}  // namespace

int64_t take_key(const Call& call, at::Device device) {
  const KernelScope scope;
  if (device.is_cuda()) {
    // Its state is a seed and a counter on the host. A number from the device would be a wait.
    constexpr uint64_t kLeastStep = 4;
    at::Generator generator = generator_of(call).value_or(at::Generator());
    generator = generator.defined() ? generator : at::globalContext().defaultGenerator(device);
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but ",
                "found '", generator.device().type(), "'");
    const std::scoped_lock lock(generator.mutex());
    const uint64_t offset = generator.get_offset();
    generator.set_offset(offset + kLeastStep);
    return static_cast<int64_t>(
        ops::output_at(ops::output_at(generator.current_seed(), 0), static_cast<int64_t>(offset)));
  }
  return at::empty({}, at::kLong)
      .random_(std::numeric_limits<int64_t>::min(), std::nullopt, generator_of(call))
      .item<int64_t>();
}

void add_random(Table& table) {
  table["draw_"] = {.describe = draw, .scalars_are_data = true};
  table.lower({"bernoulli_.float"}, in_place([](const Call& call) {
                return Parameters{Distribution::Bernoulli, call.number("p")};
              }));
  table.lower({"uniform_"}, in_place([](const Call& call) {
                return Parameters{Distribution::Uniform, call.number("from"), call.number("to")};
              }));
  table.lower({"normal_"}, in_place([](const Call& call) {
                return Parameters{Distribution::Normal, call.number("mean"), call.number("std")};
              }));
  table.lower({"exponential_"}, in_place([](const Call& call) {
                return Parameters{Distribution::Exponential, call.number("lambd")};
              }));
  table.lower({"random_"}, in_place(integers));

  table.lower({"rand_like"}, like([](const Call& call, const Tensor& result) {
                result.uniform_(0, 1, generator_of(call));
              }));
  table.lower({"randn_like"}, like([](const Call& call, const Tensor& result) {
                result.normal_(0, 1, generator_of(call));
              }));
  table.lower({"randint_like"}, like([](const Call& call, const Tensor& result) {
                result.random_(call.has("low") ? call.integer("low") : 0, call.integer("high"),
                               generator_of(call));
              }));
  table.lower({"bernoulli.p"}, [](const Call& call, Tracer& /*tracer*/) {
    const Tensor result = at::empty_like(call.tensor("self"), at::MemoryFormat::Contiguous);
    return Stack{result.bernoulli_(call.number("p"), generator_of(call))};
  });
  table.lower({"bernoulli.", "bernoulli.Tensor"}, lower_bernoulli);
  table.lower({"normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor"}, lower_normal);
  table.lower({"native_dropout"}, lower_dropout);
  table.lower({"multinomial"}, lower_multinomial);
  table.lower({"rrelu_with_noise"}, lower_rrelu);
}

}  // namespace wholebatch::rules
