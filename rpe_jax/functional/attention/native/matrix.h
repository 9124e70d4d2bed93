// Small matrices in a thread's own memory, and the one product that serves all of attention.
#pragma once

#include <algorithm>
#include <memory>

#include "simd.h"

// A view of floats at any strides. `Vector` needs adjacent columns.
struct Matrix {
  float* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  float* operator[](int64_t row) const { return data + row * row_stride; }
  Floats& Vector(int64_t row, int vector) const { return reinterpret_cast<Floats*>((*this)[row])[vector]; }
  Matrix From(int64_t row, int64_t column = 0) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  Matrix Transposed() const { return {data, column_stride, row_stride}; }
  void Zero(int64_t rows) const { std::fill_n(data, rows * row_stride, 0.f); }
};

// A matrix that owns its memory. Its rows and its columns are padded to whole vectors, and start as zeros.
class Buffer : public Matrix {
 public:
  Buffer(int rows, int columns) : Matrix{nullptr, Padded(columns)} {
    // One vector more, since the conversion to bfloat16 reads two at a time.
    memory_.reset(new Floats[int64_t{Padded(rows)} * VectorsFor(columns) + 1]());
    data = reinterpret_cast<float*>(memory_.get());
  }

 private:
  std::unique_ptr<Floats[]> memory_;
};

// Copy so many rows and columns, rounded up to whole vectors, to their transposed places.
inline void Transpose(Matrix from, Matrix to, int rows, int columns) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      TransposeSquare(from[row] + column, from.row_stride, to[column] + row, to.row_stride);
    }
  }
}

// The sizes of a product: [rows, depth] times [depth, columns]. The columns are rounded up to whole vectors.
struct Shape {
  int rows, depth, columns;
};

enum class Into { kOverwrite, kAdd };

struct Float32 {
  static Floats MultiplyAdd(Floats a, Floats b, Floats sum) { return a * b + sum; }
};

// Sum kRows by kVectors vectors of the result in registers. The left operand is read by broadcasts, at any strides.
template <typename Numbers, int kRows, int kVectors>
__attribute__((noinline)) void MultiplyStrip(const Matrix& a, const Matrix& b, const Matrix& c, int rows, int depth,
                                             Into into) {
  for (int first = 0; first < rows; first += kRows) {
    Floats sums[kRows][kVectors];
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[row][v] = into == Into::kAdd ? c.Vector(first + row, v) : Floats{};
    }
    const float* left = a[first];
    const float* right = b.data;
    for (int i = 0; i < depth; ++i, left += a.column_stride, right += b.row_stride) {
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        Floats factor = Broadcast(left[row * a.row_stride]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = Numbers::MultiplyAdd(factor, Load(right + v * kLanes), sums[row][v]);
        }
      }
    }
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) c.Vector(first + row, v) = sums[row][v];
    }
  }
}

// Six rows at a time fill the registers. The rest go by four or two, and then alone.
template <typename Numbers, int kVectors, int kRows = 6>
void MultiplyColumns(Matrix a, Matrix b, Matrix c, int rows, int depth, Into into) {
  int done = rows / kRows * kRows;
  if (done) MultiplyStrip<Numbers, kRows, kVectors>(a, b, c, done, depth, into);
  if constexpr (kRows > 1) {
    MultiplyColumns<Numbers, kVectors, std::max(kRows - 2, 1)>(a.From(done), b, c.From(done), rows - done, depth, into);
  }
}

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kWidestStrip = 4;  // of 32 registers
#else
constexpr int kWidestStrip = 2;  // of 16
#endif

// c = a b, or c += a b.
template <typename Numbers = Float32>
void Multiply(Matrix a, Matrix b, Matrix c, Shape shape, Into into) {
  constexpr decltype(&MultiplyColumns<Numbers, 1>) kByWidth[] = {
      MultiplyColumns<Numbers, 1>, MultiplyColumns<Numbers, 2>, MultiplyColumns<Numbers, std::min(3, kWidestStrip)>,
      MultiplyColumns<Numbers, kWidestStrip>};
  int vectors = VectorsFor(shape.columns);
  for (int done = 0; done < vectors;) {
    int strips = (vectors - done + kWidestStrip - 1) / kWidestStrip;
    int width = (vectors - done) / strips;
    kByWidth[width - 1](a, b.From(0, done * kLanes), c.From(0, done * kLanes), shape.rows, shape.depth, into);
    done += width;
  }
}

#if defined(__AVX512BF16__)
#include <immintrin.h>

// Each lane holds two bfloat16 numbers that are adjacent in the sum, so one instruction does the work of two.
struct BFloat16Pairs {
  static Floats MultiplyAdd(Floats a, Floats b, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

  static Floats OfAdjacentLanes(const float* from) {
    return (Floats)_mm512_cvtne2ps_pbh(Load(from + kLanes), Load(from));
  }

  static Floats OfTwoRows(const float* even, const float* odd) {
    constexpr Ints kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i in_a_row = (__m512i)_mm512_cvtne2ps_pbh(Load(odd), Load(even));
    return (Floats)_mm512_maskz_permutexvar_epi16(~0u, (__m512i)(kLane | (kLane + kLanes) << 16), in_a_row);
  }

  static void PairRows(Matrix from, Matrix to, int pairs, int columns) {
    for (int pair = 0; pair < pairs; ++pair) {
      for (int v = 0; v < VectorsFor(columns); ++v) {
        to.Vector(pair, v) = OfTwoRows(from[2 * pair] + v * kLanes, from[2 * pair + 1] + v * kLanes);
      }
    }
  }

  static void PairColumns(Matrix from, Matrix to, int rows, int pairs) {
    for (int row = 0; row < rows; ++row) {
      for (int v = 0; v < VectorsFor(pairs); ++v) to.Vector(row, v) = OfAdjacentLanes(from[row] + 2 * v * kLanes);
    }
  }
};

// Multiplies matrices whose sides are at most `longest`. If `rounds`, it rounds them to bfloat16 first.
class Multiplier {
 public:
  Multiplier(bool rounds, int longest)
      : rounds_(rounds), left_(rounds * longest, longest), right_(rounds * longest, longest) {}

  void operator()(Matrix a, Matrix b, Matrix c, Shape shape, Into into) const {
    if (!rounds_) return Multiply(a, b, c, shape, into);
    int pairs = shape.depth / 2;
    Matrix left = {left_.data, Padded(pairs)};
    if (a.column_stride == 1) {
      BFloat16Pairs::PairColumns(a, left, shape.rows, pairs);
    } else {
      left.row_stride = Padded(shape.rows);
      BFloat16Pairs::PairRows(a.Transposed(), left, pairs, shape.rows);
      left = left.Transposed();
    }
    Matrix right = {right_.data, Padded(shape.columns)};
    BFloat16Pairs::PairRows(b, right, pairs, shape.columns);
    Multiply<BFloat16Pairs>(left, right, c, {shape.rows, pairs, shape.columns}, into);
    if (shape.depth % 2)
      Multiply(a.From(0, 2 * pairs), b.From(2 * pairs), c, {shape.rows, 1, shape.columns}, Into::kAdd);
  }

 private:
  bool rounds_;
  Buffer left_, right_;
};
#else
// Without bfloat16 instructions, rounding would gain nothing.
struct Multiplier {
  Multiplier(bool, int) {}
  void operator()(Matrix a, Matrix b, Matrix c, Shape shape, Into into) const { Multiply(a, b, c, shape, into); }
};
#endif
