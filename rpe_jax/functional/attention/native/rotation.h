// A rotary encoding of a block of queries or keys, and its gradient.
//
// The block is transposed, so that its tokens lie across the lanes. Any two channels can then make a pair.
#pragma once

#include "problem.h"

// Each row's coordinates, from an array [#batch, tokens, coords], into a matrix [coords, rows].
inline void ReadCoordinates(Array<float> points, const Rows& rows, Matrix to) {
  const int coords = points.Size(2);
  const float* own = points.Of(rows.example);
  for (int axis = 0; axis < coords; ++axis) {
    for (int row = 0; row < Padded(rows.count); ++row) {
      to[axis][row] = own[int64_t{rows.token[std::min(row, rows.count - 1)]} * coords + axis];
    }
  }
}

// Where one work item's gradients of a rotation's parameters go.
struct RotationGradients {
  explicit RotationGradients(Buffers& next) : frequencies(next), basis(next) {}

  Array<float> frequencies, basis;
};

class Rotation {
 public:
  Rotation(const Heads& x, const RotationArrays& arrays)
      : x_(x),
        arrays_(arrays),
        width_(x.width),
        pairs_(arrays.frequencies.Size(1)),
        coords_(arrays.frequencies.Size(2)),
        rows_(kBlock, width_),
        based_(arrays.basis ? kBlock : 0, width_),
        basis_(arrays.basis ? width_ : 0, width_),
        transposed_basis_(arrays.basis ? width_ : 0, width_),
        encoded_(width_, kBlock),
        positions_(coords_, kBlock),
        cos_(pairs_, kBlock),
        sin_(pairs_, kBlock) {}

  bool IsIdentity() const { return !arrays_.frequencies && !arrays_.gains; }

  // Return these rows encoded and transposed, [width, rows]. The lanes beyond them are zeros.
  Matrix Encode(const Rows& rows, int kv_head) {
    Read(rows, kv_head);
    Matrix based = rows_;
    if (arrays_.basis) {
      Multiply(rows_, transposed_basis_, based_, {count_, width_, width_}, Into::kOverwrite);
      based = based_;
    }
    based.From(count_).Zero(Padded(count_) - count_);
    Transpose(based, encoded_, count_, width_);
    ApplyGains(encoded_);
    if (arrays_.frequencies) Rotate(encoded_, 1);
    return encoded_;
  }

 protected:
  // Fetch these rows, and their head's basis and angles.
  void Read(const Rows& rows, int kv_head) {
    count_ = rows.count;
    kv_head_ = kv_head;
    x_.Read(rows, rows_);
    if (arrays_.frequencies && !HasAngles(rows)) FindAngles(rows);
    if (arrays_.basis && basis_source_ != arrays_.basis.Of(kv_head)) {
      basis_source_ = arrays_.basis.Of(kv_head);
      for (int row = 0; row < width_; ++row) std::copy_n(basis_source_ + row * width_, width_, basis_[row]);
      Transpose(basis_, transposed_basis_, width_, width_);
    }
  }

  void ApplyGains(Matrix x) const {
    if (!arrays_.gains) return;
    for (int channel = 0; channel < width_; ++channel) {
      for (int v = 0; v < VectorsFor(count_); ++v) x.Vector(channel, v) *= arrays_.gains.Data()[channel];
    }
  }

  // Short examples that share their positions, such as images, also share the sines and cosines of their one block.
  bool HasAngles(const Rows& rows) const {
    return angles_frequencies_ == arrays_.frequencies.Of(kv_head_) && angles_rows_.count == rows.count &&
           arrays_.positions.Of(angles_rows_.example) == arrays_.positions.Of(rows.example) &&
           std::equal(rows.token, rows.token + rows.count, angles_rows_.token);
  }

  void FindAngles(const Rows& rows) {
    const float* frequencies = angles_frequencies_ = arrays_.frequencies.Of(kv_head_);
    angles_rows_ = rows;
    ReadCoordinates(arrays_.positions, rows, positions_);
    for (int pair = 0; pair < pairs_; ++pair) {
      for (int v = 0; v < VectorsFor(count_); ++v) {
        Floats angle = {};
        for (int axis = 0; axis < coords_; ++axis)
          angle += positions_.Vector(axis, v) * frequencies[pair * coords_ + axis];
        CosSin found = CosAndSin(angle);
        cos_.Vector(pair, v) = found.cos;
        sin_.Vector(pair, v) = found.sin;
      }
    }
  }

  // Rotate forwards with a direction of 1, and backwards with -1.
  void Rotate(Matrix x, float direction) const {
    for (int pair = 0; pair < pairs_; ++pair) {
      const int32_t* channels = arrays_.channels.Data() + 2 * pair;
      for (int v = 0; v < VectorsFor(count_); ++v) {
        Floats a = x.Vector(channels[0], v), b = x.Vector(channels[1], v);
        Floats cos = cos_.Vector(pair, v), sin = direction * sin_.Vector(pair, v);
        x.Vector(channels[0], v) = a * cos - b * sin;
        x.Vector(channels[1], v) = a * sin + b * cos;
      }
    }
  }

  const Heads& x_;
  const RotationArrays& arrays_;
  const int width_, pairs_, coords_;
  int count_ = 0, kv_head_ = 0;
  const float* basis_source_ = nullptr;
  const float* angles_frequencies_ = nullptr;  // what the sines and cosines were found for
  Rows angles_rows_;
  Buffer rows_, based_, basis_, transposed_basis_, encoded_, positions_, cos_, sin_;
};

class RotationWithGradient : public Rotation {
 public:
  RotationWithGradient(const Heads& x, const RotationArrays& arrays, const RotationGradients& results)
      : Rotation(x, arrays),
        results_(results),
        frequency_sums_(pairs_ * coords_, kLanes),
        basis_sum_(results.basis ? width_ : 0, width_) {}

  // Stand where Encode would leave off, given its result as [rows, width].
  void Restore(const Rows& rows, int kv_head, Matrix encoded) {
    Read(rows, kv_head);
    Transpose(encoded, encoded_, count_, width_);
  }

  // From the gradient of what Encode last returned, which is overwritten, to that of its input, [rows, width].
  Matrix PullBack(Matrix gradient) {
    if (results_.frequencies) AddFrequencyGradient(gradient);
    if (arrays_.frequencies) Rotate(gradient, -1);
    ApplyGains(gradient);
    if (results_.basis) Multiply(gradient, rows_, basis_sum_, {width_, count_, width_}, Into::kAdd);
    if (arrays_.basis) {
      Multiply(gradient.Transposed(), basis_, rows_, {count_, width_, width_}, Into::kOverwrite);
    } else {
      Transpose(gradient, rows_, width_, count_);
    }
    return rows_;
  }

  // Write the parameters' gradients so far as this item's, and start again from 0.
  void FinishItem(int item) {
    if (results_.frequencies) {
      for (int i = 0; i < pairs_ * coords_; ++i) results_.frequencies.Of(item)[i] = Sum(frequency_sums_.Vector(i, 0));
      frequency_sums_.Zero(pairs_ * coords_);
    }
    if (results_.basis) {
      for (int row = 0; row < width_; ++row)
        std::copy_n(basis_sum_[row], width_, results_.basis.Of(item) + row * width_);
      basis_sum_.Zero(width_);
    }
  }

 private:
  void AddFrequencyGradient(Matrix gradient) {
    for (int pair = 0; pair < pairs_; ++pair) {
      const int a = arrays_.channels.Data()[2 * pair], b = arrays_.channels.Data()[2 * pair + 1];
      for (int v = 0; v < VectorsFor(count_); ++v) {
        Floats of_angle = gradient.Vector(b, v) * encoded_.Vector(a, v) - gradient.Vector(a, v) * encoded_.Vector(b, v);
        for (int axis = 0; axis < coords_; ++axis) {
          frequency_sums_.Vector(pair * coords_ + axis, 0) += of_angle * positions_.Vector(axis, v);
        }
      }
    }
  }

  const RotationGradients& results_;
  Buffer frequency_sums_, basis_sum_;
};
