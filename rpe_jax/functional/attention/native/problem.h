// One call's arguments. Their order is that of the named tuples in arguments.py, which describes them.
#pragma once

#include <cstring>

#include "matrix.h"
#include "xla.h"

// A block's rows lie across the lanes of this many vectors, and meet the keys a tile at a time.
constexpr int kBlockVectors = 4;
constexpr int kBlock = kBlockVectors * kLanes;
constexpr int kTile = 96;

struct Settings {
  int32_t threads, shares, splits, rounds, causal, offset, window;
  int32_t bias_query_prefix, bias_key_prefix, radius_query_prefix, radius_key_prefix;
};

struct Factors {
  float softcap, inverse_spacing;
};

struct RotationArrays {
  explicit RotationArrays(Buffers& next)
      : positions(next), frequencies(next), channels(next), basis(next), gains(next) {}

  Array<float> positions, frequencies;
  Array<int32_t> channels;
  Array<float> basis, gains;
};

// Up to kBlock vectors of one example, each of some token and head.
struct Rows {
  int example = 0;
  int count = 0;
  int32_t token[kBlock] = {};
  int32_t head[kBlock] = {};
};

// An array [batch, tokens, heads, width], of float32 or bfloat16, which is read and written by Rows.
class Heads {
 public:
  explicit Heads(Array<char> array)
      : batch(array.Size(0)),
        tokens(array.Size(1)),
        heads(array.Size(2)),
        width(array.Size(3)),
        data_(array.Data()),
        is_half_(array.IsHalf()) {}

  void Read(const Rows& rows, Matrix to) const {
    const Heads own = *this;  // a copy, which no store can change, stays in registers
    for (int row = 0, count = rows.count; row < count; ++row) {
      if (own.is_half_) {
        own.Widen(reinterpret_cast<const uint16_t*>(own.data_) + own.Start(rows, row), to[row]);
      } else {
        own.Copy(reinterpret_cast<const float*>(own.data_) + own.Start(rows, row), to[row]);
      }
    }
  }

  // Return one head's rows, whose tokens rise. They are copied to `spare` unless they lie as whole squares of floats.
  Matrix View(const Rows& rows, Matrix spare) const {
    bool is_run = rows.token[rows.count - 1] - rows.token[0] == rows.count - 1;
    if (!is_half_ && is_run && width % kLanes == 0 && rows.count % kLanes == 0) {
      return {reinterpret_cast<float*>(data_) + Start(rows, 0), int64_t{heads} * width};
    }
    Read(rows, spare);
    return spare;
  }

  // Results are always float32.
  void Write(const Rows& rows, Matrix from) const {
    const Heads own = *this;
    for (int row = 0, count = rows.count; row < count; ++row) {
      own.Copy(from[row], reinterpret_cast<float*>(own.data_) + own.Start(rows, row));
    }
  }

  float& Scalar(const Rows& rows, int row) const { return reinterpret_cast<float*>(data_)[Start(rows, row)]; }

  void Zero(int example, int token, int head) const {
    std::fill_n(reinterpret_cast<float*>(data_) + Start(example, token, head), width, 0.f);
  }

  const int batch, tokens, heads, width;

 private:
  int64_t Start(int64_t example, int token, int head) const {
    return ((example * tokens + token) * heads + head) * width;
  }
  int64_t Start(const Rows& rows, int row) const { return Start(rows.example, rows.token[row], rows.head[row]); }

  void Copy(const float* from, float* to) const {
    if (width < kLanes) return (void)std::copy_n(from, width, to);
    for (int i = 0; i < width - kLanes; i += kLanes) Store(to + i, Load(from + i));
    Store(to + width - kLanes, Load(from + width - kLanes));
  }

  void Widen(const uint16_t* from, float* to) const {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    int i = 0;
    for (; i + kLanes <= width; i += kLanes) {
      Halves halves;
      std::memcpy(&halves, from + i, sizeof halves);
      Store(to + i, (Floats)(__builtin_convertvector(halves, Words) << 16));
    }
    for (; i < width; ++i) {
      uint32_t bits = uint32_t{from[i]} << 16;
      std::memcpy(to + i, &bits, sizeof bits);
    }
  }

  char* data_;
  bool is_half_;
};

// What one thread does at a time: for some examples and one key head, every `splits`-th block of rows.
struct Item {
  int first_example, end_example, kv_head, split;
};

// A key head's rows are its query heads' vectors, token by token, so that grouped heads read their keys once.
struct Problem {
  explicit Problem(Buffers& next)
      : q(Array<char>(next)),
        k(Array<char>(next)),
        v(Array<char>(next)),
        settings(*Array<Settings>(next).Data()),
        factors(*Array<Factors>(next).Data()),
        real_keys(next),
        query_segments(next),
        key_segments(next),
        bias_queries(next),
        bias_keys(next),
        slopes(next),
        weights(next),
        radius_queries(next),
        radius_keys(next),
        limits(next),
        query_rotation(next),
        key_rotation(next) {}

  int Group() const { return q.heads / k.heads; }
  int64_t RowCount() const { return int64_t{q.tokens} * Group(); }
  int Items() const { return settings.shares * k.heads * settings.splits; }
  int LongestSide() const { return std::max({kTile, kBlock, q.width, v.width}); }

  int FirstExample(int64_t share) const { return int(share * q.batch / settings.shares); }

  Item ItemAt(int index) const {
    int share = index / settings.splits / k.heads;
    return {FirstExample(share), FirstExample(share + 1), index / settings.splits % k.heads, index % settings.splits};
  }

  Heads q, k, v;
  Settings settings;
  Factors factors;
  Array<bool> real_keys;
  Array<int32_t> query_segments, key_segments;
  Array<float> bias_queries, bias_keys, slopes, weights;
  Array<float> radius_queries, radius_keys, limits;
  RotationArrays query_rotation, key_rotation;
};
