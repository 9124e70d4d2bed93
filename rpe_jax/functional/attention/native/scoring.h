// From a tile's products to its logits: the soft cap, a bias of the distance, and the masks.
//
// A tile is [keys, rows], and its logits are in base 2: the queries have been multiplied by log2(e).
#pragma once

#include "rotation.h"
#include "schedule.h"

// The distances from one key to a vector of rows, whose coordinates are [coords, rows].
inline Floats Distances(const float* key, Matrix rows, int coords, int vector) {
  if (coords == 1) return Abs(rows.Vector(0, vector) - key[0]);
  Floats squares = {};
  for (int axis = 0; axis < coords; ++axis) {
    Floats step = rows.Vector(axis, vector) - key[axis];
    squares += step * step;
  }
  return Sqrt(squares);
}

// Eight Gaussians of deviation 1, at u = 0 to 7, take two exponentials: each is first * ratio^j * exp(-j^2 / 2).
struct EightGaussians {
  static constexpr int kCount = 8;
  static float Factor(int j) { return std::exp(-0.5f * j * j); }

  explicit EightGaussians(Floats u) {
    Floats near = AtMost(AtLeast(u, Broadcast(-7)), Broadcast(13));  // beyond, all are below 2e-8
    first = near == u ? Exp2(-0.5f * kLog2e * near * near) : Floats{};
    ratio = Exp2(kLog2e * near);
  }

  Floats first, ratio;
};

class Scoring {
 public:
  explicit Scoring(const Problem& problem)
      : problem_(problem),
        settings_(problem.settings),
        gaussians_(problem.weights.Size(1)),
        groups_((gaussians_ + EightGaussians::kCount - 1) / EightGaussians::kCount),
        bias_points_(problem.bias_queries.Size(2), kBlock),
        radius_points_(problem.radius_queries.Size(2), kBlock),
        weights_(groups_ * EightGaussians::kCount, kBlock),
        cap_slopes_(problem.factors.softcap ? kTile : 0, kBlock),
        in_spacings_(gaussians_ ? kTile : 0, kBlock) {}

  // Lay out what each row needs across the lanes. Those beyond the last row repeat it.
  void StartBlock(const Rows& rows) {
    example_ = rows.example;
    vectors_ = VectorsFor(rows.count);
    auto [first, last] = std::minmax_element(rows.token, rows.token + rows.count);
    seen_by_all_ = Band::OfAll(settings_, *first, *last);
    ToLanes(rows, tokens_, [&](int row) { return rows.token[row]; });
    if (problem_.query_segments) {
      const int32_t* segments = problem_.query_segments.Of(example_);
      ToLanes(rows, segments_, [&](int row) { return segments[rows.token[row]]; });
    }
    if (problem_.limits) {
      const float* limits = problem_.limits.Of(example_);
      ToLanes(rows, limits_, [&](int row) { return limits[problem_.limits.Size(1) == 1 ? 0 : rows.token[row]]; });
      ReadCoordinates(problem_.radius_queries, rows, radius_points_);
    }
    if (problem_.slopes) {
      ToLanes(rows, slopes_, [&](int row) { return kLog2e * problem_.slopes.Data()[rows.head[row]]; });
      ReadCoordinates(problem_.bias_queries, rows, bias_points_);
    }
    for (int i = 0; i < gaussians_; ++i) {
      float factor = kLog2e * EightGaussians::Factor(i % EightGaussians::kCount);
      const float* weights = problem_.weights.Data() + i;
      ToLanes(rows, &weights_.Vector(i, 0), [&](int row) { return factor * weights[rows.head[row] * gaussians_]; });
    }
  }

  // The schedule lists only the keys in some query's band, which is all that a single query needs of the band.
  bool ChangesListedKeys() const {
    return problem_.q.tokens > 1 || problem_.factors.softcap || problem_.slopes || problem_.key_segments ||
           problem_.limits;
  }

  void Apply(Matrix tile, const int32_t* keys, int count) {
    if (problem_.factors.softcap) Cap(tile, count);
    if (problem_.slopes) AddBias(tile, keys, count);
    if (!seen_by_all_.Holds(0) || !seen_by_all_.Holds(problem_.k.tokens - 1)) HideOutsideBand(tile, keys, count);
    if (problem_.key_segments) HideOtherSegments(tile, keys, count);
    if (problem_.limits) HideBeyondRadius(tile, keys, count);
  }

 protected:
  template <typename Vector, typename OfRow>
  static void ToLanes(const Rows& rows, Vector* to, OfRow of_row) {
    for (int row = 0; row < Padded(rows.count); ++row)
      to[row / kLanes][row % kLanes] = of_row(std::min(row, rows.count - 1));
  }

  static void Hide(Floats& logits, Ints visible) { logits = visible ? logits : Broadcast(-kInfinity); }

  void Cap(Matrix tile, int count) {
    const float cap = kLog2e * problem_.factors.softcap;
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < vectors_; ++v) {
        Floats tanh = Tanh(tile.Vector(key, v) * (1 / cap));
        tile.Vector(key, v) = cap * tanh;
        cap_slopes_.Vector(key, v) = 1 - tanh * tanh;
      }
    }
  }

  void AddBias(Matrix tile, const int32_t* keys, int count) {
    const int coords = problem_.bias_keys.Size(2);
    const float* points = problem_.bias_keys.Of(example_);
    for (int v = 0; v < vectors_; ++v) {
      const Ints is_prefix = tokens_[v] < settings_.bias_query_prefix;
      for (int key = 0; key < count; ++key) {
        Floats distance = Distances(points + int64_t{keys[key]} * coords, bias_points_, coords, v);
        Ints unbiased = is_prefix | -int32_t(keys[key] < settings_.bias_key_prefix);
        Floats zero_or_nan = distance - distance;  // a position that is not finite spoils its logits
        tile.Vector(key, v) -= slopes_[v] * (unbiased ? zero_or_nan : distance + zero_or_nan);
        if (gaussians_) {
          in_spacings_.Vector(key, v) = unbiased ? Broadcast(kInfinity) : distance * problem_.factors.inverse_spacing;
        }
      }
      for (int group = 0; group < groups_; ++group) AddGaussians(tile, count, group * EightGaussians::kCount, v);
    }
  }

  void AddGaussians(Matrix tile, int count, int first, int v) const {
    for (int key = 0; key < count; ++key) {
      EightGaussians gaussians(in_spacings_.Vector(key, v) - float(first));
      Floats sum = {};
#pragma GCC unroll 8
      for (int j = EightGaussians::kCount - 1; j >= 0; --j) sum = sum * gaussians.ratio + weights_.Vector(first + j, v);
      tile.Vector(key, v) += gaussians.first * sum;
    }
  }

  void HideOutsideBand(Matrix tile, const int32_t* keys, int count) const {
    for (int key = 0; key < count; ++key) {
      if (seen_by_all_.Holds(keys[key])) continue;
      // Query t sees the key if that lies from t + low to t + high.
      Band band = Band::OfAny(settings_, 0, 0);
      int32_t first = int32_t(std::clamp<int64_t>(keys[key] - band.high, -1, problem_.q.tokens));
      int32_t last = int32_t(std::clamp<int64_t>(keys[key] - band.low, -1, problem_.q.tokens));
      for (int v = 0; v < vectors_; ++v) Hide(tile.Vector(key, v), (tokens_[v] >= first) & (tokens_[v] <= last));
    }
  }

  void HideOtherSegments(Matrix tile, const int32_t* keys, int count) const {
    const int32_t* segments = problem_.key_segments.Of(example_);
    for (int key = 0; key < count; ++key) {
      for (int v = 0; v < vectors_; ++v) Hide(tile.Vector(key, v), segments_[v] == segments[keys[key]]);
    }
  }

  void HideBeyondRadius(Matrix tile, const int32_t* keys, int count) const {
    const int coords = problem_.radius_keys.Size(2);
    const float* points = problem_.radius_keys.Of(example_);
    for (int key = 0; key < count; ++key) {
      if (keys[key] < settings_.radius_key_prefix) continue;
      for (int v = 0; v < vectors_; ++v) {
        Ints near = Distances(points + int64_t{keys[key]} * coords, radius_points_, coords, v) <= limits_[v];
        Hide(tile.Vector(key, v), near | (tokens_[v] < settings_.radius_query_prefix));
      }
    }
  }

  const Problem& problem_;
  const Settings settings_;
  const int gaussians_, groups_;
  int example_ = 0, vectors_ = 0;
  Band seen_by_all_ = {};
  Ints tokens_[kBlockVectors] = {}, segments_[kBlockVectors] = {};
  Floats slopes_[kBlockVectors] = {}, limits_[kBlockVectors] = {};
  Buffer bias_points_, radius_points_, weights_, cap_slopes_, in_spacings_;
};

class ScoringWithGradient : public Scoring {
 public:
  // `of_weights` is [items, group, gaussians].
  ScoringWithGradient(const Problem& problem, Array<float> of_weights)
      : Scoring(problem), of_weights_(of_weights), sums_(groups_ * EightGaussians::kCount, kBlock) {}

  void StartItem(int item) {
    item_ = item;
    if (of_weights_) std::fill_n(of_weights_.Of(item), of_weights_.EntriesOfOne(), 0.f);
  }

  // From the gradient of the logits that Apply last gave to that of the products.
  void PullBack(Matrix gradient, int count) {
    for (int v = 0; v < vectors_; ++v) {
      for (int group = 0; of_weights_ && group < groups_; ++group) {
        AddWeightGradients(gradient, count, group * EightGaussians::kCount, v);
      }
      for (int key = 0; problem_.factors.softcap && key < count; ++key) {
        gradient.Vector(key, v) *= cap_slopes_.Vector(key, v);
      }
    }
  }

  void FinishBlock(const Rows& rows) {
    if (!of_weights_) return;
    for (int i = 0; i < gaussians_; ++i) {
      float* of_heads = of_weights_.Of(item_) + i;
      for (int row = 0; row < rows.count; ++row)
        of_heads[rows.head[row] % problem_.Group() * gaussians_] += sums_[i][row];
    }
    sums_.Zero(groups_ * EightGaussians::kCount);
  }

 private:
  void AddWeightGradients(Matrix gradient, int count, int first, int v) {
    Floats sums[EightGaussians::kCount] = {};
    for (int key = 0; key < count; ++key) {
      EightGaussians gaussians(in_spacings_.Vector(key, v) - float(first));
      Floats power = gaussians.first;
#pragma GCC unroll 8
      for (int j = 0; j < EightGaussians::kCount; ++j, power *= gaussians.ratio)
        sums[j] += power * gradient.Vector(key, v);
    }
    for (int j = 0; j < EightGaussians::kCount; ++j) sums_.Vector(first + j, v) += EightGaussians::Factor(j) * sums[j];
  }

  const Array<float> of_weights_;
  int item_ = 0;
  Buffer sums_;
};
