// Chooses who multiplies two matrices, from the processor, the shapes and a sample of the values.
// None of those is a timing, so a step repeats bit for bit.

#include <ATen/Dispatch.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/mm.h>

#include <atomic>
#include <cmath>
#include <numeric>

#include "aten/onednn.h"
#include "kernels/direct.h"
#include "kernels/gemm.h"
#include "kernels/products.h"
#include "kernels/support.h"

namespace wholebatch::ops {
namespace {

using at::Tensor;

/// In multiply-adds: what is worth a thread, and what is worth a look at the values.
constexpr int64_t kWorkForThread = 1 << 17;
constexpr int64_t kWorkForSample = 1 << 21;
/// With fewer rows, packing the right factor costs more than the product.
constexpr int64_t kFewestRows = 12;
/// The most rows, or the most depth, of a thin product.
constexpr int64_t kThin = 2;
/// BLAS shares a long depth among threads that would get less of the result than this.
constexpr int64_t kFewestElementsForThread = 512;
/// The time of the sparse loops as a share of the dense ones', with no zeros and with only zeros.
constexpr double kSparseTimeFull = 1.3;
constexpr double kSparseTimeEmpty = 0.15;
/// They load a vector for each multiply-add, which holds Intel's cores to under half their rate.
constexpr double kSparseTimeFullOverTunedBlas = 2.3;

struct alignas(int32_t) Processor {
  std::optional<Instructions> instructions;
  /// PyTorch's BLAS on x86 is MKL, which is tuned for Intel's processors and no others.
  bool has_tuned_blas = true;
  enum class Trial : uint8_t { None, OnlyDense, OneDnn } trial = Trial::None;
};

Processor find_processor() {
#ifdef __x86_64__
  const std::string capability = at::get_cpu_capability();
  if (capability == "AVX2" || capability == "AVX512") {
    return {capability == "AVX2" ? Instructions::Avx2 : Instructions::Avx512,
            __builtin_cpu_is("intel") != 0};
  }
#endif
  return {};
}

std::atomic<Processor>& chosen_processor() {
  static std::atomic<Processor> processor = find_processor();
  return processor;
}

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// The stride of a dimension, counted from the last, once the tensor is broadcast.
int64_t broadcast_stride(const Tensor& tensor, int64_t dim) {
  return -dim <= tensor.dim() && tensor.size(dim) != 1 ? tensor.stride(dim) : 0;
}

/// A matrix, or a batch of them.
template <class T>
struct Matrices {
  explicit Matrices(const Tensor& tensor)
      : data(tensor.const_data_ptr<T>()),
        sizes{tensor.dim() == 3 ? tensor.size(0) : 1, tensor.size(-2), tensor.size(-1)},
        strides{tensor.stride(0), tensor.stride(-2), tensor.stride(-1)} {}

  bool has_contiguous(int dim) const { return strides[dim] == 1 || sizes[dim] == 1; }
  bool has_lines() const { return has_contiguous(1) || has_contiguous(2); }
  int along() const { return has_contiguous(2) && (sizes[2] > 1 || strides[1] != 1) ? 2 : 1; }
  Lines<const T> lines(int64_t matrix) const {
    return {data + matrix * strides[0], strides[3 - along()]};
  }

  /// By a sample that is spread evenly and has no period.
  double share_of_zeros() const {
    constexpr uint32_t kSamples = 128;
    constexpr std::array<uint32_t, 3> kIrrationals{0xd1b54a33, 0xabc98389, 0x8cb92ba7};
    int zeros = 0;
    for (uint32_t sample = 1; sample <= kSamples; ++sample) {
      int64_t offset = 0;
      for (int dim = 0; dim < 3; ++dim) {
        const uint32_t fraction = sample * kIrrationals[dim];
        offset += static_cast<int64_t>(fraction * 0x1p-32 * sizes[dim]) * strides[dim];
      }
      zeros += data[offset] == 0 ? 1 : 0;
    }
    return static_cast<double>(zeros) / kSamples;
  }

  const T* data;
  std::array<int64_t, 3> sizes;
  std::array<int64_t, 3> strides;
};

template <class T>
WHOLEBATCH_VECTORISED bool line_is_finite(const T* line, int64_t count) {
  int others = 0;
  for (int64_t i = 0; i < count; ++i) {
    others |= std::abs(line[i]) <= std::numeric_limits<T>::max() ? 0 : 1;
  }
  return others == 0;
}

template <class T>
bool is_finite(const Matrices<T>& matrices) {
  const int64_t length = matrices.sizes[matrices.along()];
  const int64_t lines = matrices.sizes[3 - matrices.along()];
  std::atomic<bool> finite = true;
  at::parallel_for(0, matrices.sizes[0] * lines, kGrain / length + 1, [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      if (!line_is_finite(matrices.lines(i / lines)[i % lines], length)) {
        finite = false;
      }
    }
  });
  return finite;
}

/// The size of the rectangles of a result that threads take.
struct ProductTile {
  int64_t rows;
  int64_t columns;
};

/// The cut into at most `parts` that leaves each the least to multiply and to pack.
ProductTile cut_evenly(int64_t rows, int64_t columns, int64_t parts, int64_t width,
                       bool packs_left) {
  constexpr int64_t kPackingCost = 8;
  const auto cost = [&](ProductTile tile) {
    return tile.rows * tile.columns + kPackingCost * (tile.columns + (packs_left ? tile.rows : 0));
  };
  std::optional<ProductTile> best;
  for (int64_t down = 1; down <= parts; ++down) {
    const ProductTile tile{ceil_div(rows, down * kGemmRows) * kGemmRows,
                           ceil_div(columns, parts / down * width) * width};
    best = !best || cost(tile) < cost(*best) ? tile : best;
  }
  return best.value();
}

enum class Loops : uint8_t { Dense, Sparse, Dots, Outer, SparseOuter };

template <class T>
class Product {
 public:
  Product(const Tensor& result, const Tensor& left, const Tensor& right, Instructions instructions)
      : result_(result),
        left_(left),
        right_(right),
        instructions_(instructions),
        count_(left_.sizes[0]),
        rows_(left_.sizes[1]),
        columns_(right_.sizes[2]),
        work_(result.numel() * left_.sizes[2]),
        threads_(std::clamp<int64_t>(work_ / kWorkForThread, 1, at::get_num_threads())) {}

  /// Nothing if BLAS is faster.
  std::optional<Loops> choose(Processor processor) const {
    const bool has_tuned_blas = processor.has_tuned_blas;
    if (!left_.has_lines() || !right_.has_lines() || !result_.is_contiguous() || work_ == 0 ||
        (threads_ > 1 && result_.numel() < threads_ * kFewestElementsForThread)) {
      return std::nullopt;
    }
    const int64_t depth = left_.sizes[2];
    if (processor.trial == Processor::Trial::OnlyDense) {
      return std::min(rows_, depth) > kThin ? std::optional(Loops::Dense) : std::nullopt;
    }
    const bool is_wide = columns_ >= dense_width<T>(instructions_);
    if (depth <= kThin && is_wide && right_.along() == 2) {
      return is_finite(right_) ? Loops::SparseOuter : Loops::Outer;
    }
    if (rows_ < kFewestRows && depth >= kFewestRows) {
      const bool are_dots = rows_ <= kThin && left_.along() == 2 && right_.along() == 1;
      return are_dots && !has_tuned_blas ? std::optional(Loops::Dots) : std::nullopt;
    }
    if (is_sparse(has_tuned_blas ? kSparseTimeFullOverTunedBlas : kSparseTimeFull)) {
      return Loops::Sparse;
    }
    return has_tuned_blas ? std::nullopt : std::optional(Loops::Dense);
  }

  void run(Tensor addend, Loops loops) const {
    if (addend.defined() && columns_ > 1 && broadcast_stride(addend, -1) != 1) {
      addend = result_.copy_(addend);
    }
    const ProductTile tile = choose_tile(loops == Loops::Sparse);
    const int64_t across = ceil_div(columns_, tile.columns);
    const int64_t tiles = ceil_div(rows_, tile.rows) * across;
    // Who takes a tile has no effect on its sums.
    std::atomic<int64_t> next = 0;
    at::parallel_for(0, threads_, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
      for (int64_t task = next++; task < count_ * tiles; task = next++) {
        const int64_t row = task % tiles / across * tile.rows;
        const int64_t column = task % across * tile.columns;
        const Gemm<T> part = gemm(task / tiles, addend)
                                 .part(row, column, std::min(tile.rows, rows_ - row),
                                       std::min(tile.columns, columns_ - column));
        run_part(part, loops);
      }
    });
  }

 private:
  /// Zero times infinity is not zero, so the other factor is checked.
  bool is_sparse(double time_full) const {
    const int64_t width = sparse_width<T>(instructions_);
    if (work_ < kWorkForSample || 2 * columns_ < width) {
      return false;
    }
    const double time = std::lerp(time_full, kSparseTimeEmpty, left_.share_of_zeros());
    const auto padded = static_cast<double>(ceil_div(columns_, width) * width);
    return time * padded < 0.9 * static_cast<double>(columns_) && is_finite(right_);
  }

  void run_part(const Gemm<T>& part, Loops loops) const {
    switch (loops) {
      case Loops::Dense:
        run_dense(part, instructions_);
        break;
      case Loops::Sparse:
        run_sparse(part, instructions_);
        break;
      case Loops::Dots:
        run_dots(part);
        break;
      case Loops::Outer:
      case Loops::SparseOuter:
        run_outer(part, loops == Loops::SparseOuter);
    }
  }

  ProductTile choose_tile(bool sparse) const {
    const int64_t parts = count_ >= 4 * threads_ ? 1 : threads_ / std::gcd(threads_, count_);
    const int64_t width = sparse ? sparse_width<T>(instructions_) : dense_width<T>(instructions_);
    ProductTile tile = cut_evenly(rows_, columns_, parts, width, sparse || left_.along() == 1);
    if (sparse) {  // The zeros may be spread unevenly, so there are more tiles than threads.
      tile.rows = ceil_div(tile.rows, ceil_div(tile.rows, kSparseRows));
    }
    return tile;
  }

  Gemm<T> gemm(int64_t matrix, const Tensor& addend) const {
    const auto rows_of = [&](const Tensor& tensor, auto* data) {
      return Lines{data + matrix * broadcast_stride(tensor, -3), broadcast_stride(tensor, -2)};
    };
    return {rows_,
            columns_,
            left_.sizes[2],
            {left_.lines(matrix), left_.along() == 2},
            {right_.lines(matrix), right_.along() == 1},
            addend.defined() ? rows_of(addend, addend.const_data_ptr<T>()) : Lines<const T>{},
            rows_of(result_, result_.mutable_data_ptr<T>())};
  }

  const Tensor& result_;
  Matrices<T> left_;
  Matrices<T> right_;
  Instructions instructions_;
  int64_t count_;
  int64_t rows_;
  int64_t columns_;
  int64_t work_;
  int64_t threads_;
};

bool run_own_loops(const Tensor& result, const Tensor& addend, const Tensor& left,
                   const Tensor& right) {
  const Processor processor = chosen_processor();
  if (processor.trial == Processor::Trial::OneDnn && result.scalar_type() == at::kFloat &&
      result.is_contiguous() && left.numel() * right.numel() > 0) {
    onednn_product(addend.defined() ? result.copy_(addend) : result, left, right, addend.defined());
    return true;
  }
  if (!processor.instructions) {
    return false;
  }
  return AT_DISPATCH_FLOATING_TYPES(result.scalar_type(), "product", [&] {
    const Product<scalar_t> product(result, left, right, processor.instructions.value());
    const std::optional<Loops> loops = product.choose(processor);
    if (loops) {
      product.run(addend, *loops);
    }
    return loops.has_value();
  });
}

}  // namespace

bool try_products(std::string_view name) {
  const Processor real = find_processor();
  const bool has_avx512 = real.instructions == Instructions::Avx512;
  if (name.empty() || name == "blas") {
    chosen_processor() = name.empty() ? real : Processor{};
  } else if ((name == "avx2" && real.instructions) || (name == "avx512" && has_avx512)) {
    chosen_processor() = {name == "avx2" ? Instructions::Avx2 : Instructions::Avx512, false};
  } else if (name == "dense" && real.instructions) {
    chosen_processor() = {real.instructions, false, Processor::Trial::OnlyDense};
  } else if (name == "onednn" && has_onednn_product()) {
    chosen_processor() = {.trial = Processor::Trial::OneDnn};
  } else {
    return false;
  }
  return true;
}

void product(const Tensor& result, const Tensor& addend, const Tensor& left, const Tensor& right) {
  if (run_own_loops(result, addend, left, right)) {
    return;
  }
  Tensor out = result;
  if (result.dim() == 2) {
    addend.defined() ? at::addmm_out(out, addend, left, right) : at::mm_out(out, left, right);
  } else {
    addend.defined() ? at::baddbmm_out(out, addend, left, right) : at::bmm_out(out, left, right);
  }
}

}  // namespace wholebatch::ops
