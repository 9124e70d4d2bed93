// Which rows make a block, and which keys a block visits.
#pragma once

#include <cmath>
#include <vector>

#include "problem.h"

// Places in a list of keys, from `begin` up to `end`.
struct Range {
  int begin, end;
  int Size() const { return end - begin; }
};

// Tokens, ordered by median splits along the widest axis, and each node's bounding box.
class KdTree {
 public:
  // Reorder the tokens from the place `first` on, into leaves that begin at multiples of `leaf`.
  void Build(const float* points, int coords, std::vector<int32_t>& tokens, int first, int leaf) {
    points_ = points;
    coords_ = coords;
    nodes_.clear();
    boxes_.clear();
    if (first < int(tokens.size())) Split(tokens.data(), {first, int(tokens.size())}, leaf);
  }

  // Append the leaves that may hold a point within `reach` of a box, and join those that are adjacent.
  void FindNear(const float* box, float reach, std::vector<Range>& found) const {
    for (size_t index = 0; index < nodes_.size();) {
      const Node& node = nodes_[index];
      if (Gap(box, &boxes_[index * 2 * coords_]) > reach) {
        index = node.after;
        continue;
      }
      bool is_leaf = node.after == ++index;
      if (is_leaf && !found.empty() && found.back().end == node.range.begin) {
        found.back().end = node.range.end;
      } else if (is_leaf) {
        found.push_back(node.range);
      }
    }
  }

  // A box is the low and the high end of each coordinate. NaN takes up no room in it.
  static void BoundingBox(const float* points, int coords, const int32_t* tokens, int count, float* box) {
    for (int axis = 0; axis < coords; ++axis) {
      float low = kInfinity, high = -kInfinity;
      for (int i = 0; i < count; ++i) {
        float x = points[int64_t{tokens[i]} * coords + axis];
        low = std::min(low, x);
        high = std::max(high, x);
      }
      box[2 * axis] = low;
      box[2 * axis + 1] = high;
    }
  }

 private:
  // A node's children follow it, and `after` is the first node that is not below it.
  struct Node {
    Range range;
    size_t after;
  };

  void Split(int32_t* tokens, Range range, int leaf) {
    size_t index = nodes_.size();
    nodes_.push_back({range, 0});
    boxes_.resize(boxes_.size() + 2 * coords_);
    float* box = &boxes_[index * 2 * coords_];
    BoundingBox(points_, coords_, tokens + range.begin, range.Size(), box);
    int first_leaf = range.begin / leaf, last_leaf = (range.end - 1) / leaf;
    if (first_leaf < last_leaf) {
      int widest = 0;
      for (int axis = 1; axis < coords_; ++axis) {
        if (box[2 * axis + 1] - box[2 * axis] > box[2 * widest + 1] - box[2 * widest]) widest = axis;
      }
      auto place = [&](int64_t token) { return std::min(kInfinity, points_[token * coords_ + widest]); };  // never NaN
      int middle = (first_leaf + last_leaf + 1) / 2 * leaf;
      std::nth_element(tokens + range.begin, tokens + middle, tokens + range.end,
                       [&](int32_t a, int32_t b) { return place(a) < place(b); });
      Split(tokens, {range.begin, middle}, leaf);
      Split(tokens, {middle, range.end}, leaf);
    }
    nodes_[index].after = nodes_.size();
  }

  float Gap(const float* a, const float* b) const {
    float squares = 0;
    for (int axis = 0; axis < coords_; ++axis) {
      float gap = std::max({0.f, a[2 * axis] - b[2 * axis + 1], b[2 * axis] - a[2 * axis + 1]});
      squares += gap * gap;
    }
    return std::sqrt(squares);
  }

  const float* points_ = nullptr;
  int coords_ = 0;
  std::vector<Node> nodes_;
  std::vector<float> boxes_;
};

// The keys that `causal` and `window` show to the queries from `first` to `last`: to any of them, or to all.
struct Band {
  int64_t low, high;  // both included

  static Band OfAny(const Settings& settings, int64_t first, int64_t last) {
    int64_t ahead = settings.causal ? 0 : settings.window - 1;
    return {first + settings.offset - settings.window + 1, last + settings.offset + ahead};
  }
  static Band OfAll(const Settings& settings, int first, int last) { return OfAny(settings, last, first); }
  bool Holds(int key) const { return low <= key && key <= high; }
};

// One example's blocks and tiles. Padding is left out of the list of keys, so it costs nothing and is never read.
class Schedule {
 public:
  explicit Schedule(const Problem& problem)
      : problem_(problem),
        vectors_((problem.RowCount() + kLanes - 1) / kLanes),
        blocks_(int((vectors_ + kBlockVectors - 1) / kBlockVectors)),
        sorts_(problem.limits && blocks_ > 1),
        box_(2 * problem.radius_queries.Size(2)) {}

  int Blocks() const { return blocks_; }
  const std::vector<int32_t>& Keys() const { return keys_; }

  void StartExample(int example) {
    if (example == example_) return;
    example_ = example;
    Band band = Band::OfAny(problem_.settings, 0, problem_.q.tokens - 1);
    const bool* real = problem_.real_keys ? problem_.real_keys.Of(example) : nullptr;
    keys_.clear();
    for (int64_t key = std::max<int64_t>(band.low, 0); key <= std::min<int64_t>(band.high, problem_.k.tokens - 1);
         ++key) {
      if (!real || real[key]) keys_.push_back(int32_t(key));
    }
    if (sorts_) SortByPlace();
  }

  // The blocks are about equally long. Under a radius they are whole leaves of the queries' tree instead.
  void FindRows(int block, int kv_head, Rows& rows) const {
    auto start = [&](int64_t index) { return sorts_ ? index * kBlock : index * vectors_ / blocks_ * kLanes; };
    const int group = problem_.Group();
    int64_t place = start(block) / group;
    int head = int(start(block) % group);
    rows.example = example_;
    rows.count = int(std::min(start(block + 1), problem_.RowCount()) - start(block));
    for (int row = 0; row < rows.count; ++row) {
      rows.token[row] = sorts_ ? queries_[place] : int32_t(place);
      rows.head[row] = kv_head * group + head;
      if (++head == group) head = 0, ++place;
    }
  }

  // Return the tiles that may hold a key which one of these rows sees.
  const std::vector<Range>& Tiles(const Rows& rows, int longest = kTile) {
    ranges_.clear();
    if (sorts_) {
      FindNeighbours(rows);
    } else {
      Band band = Band::OfAny(problem_.settings, rows.token[0], rows.token[rows.count - 1]);
      ranges_.push_back({KeysBelow(band.low), KeysBelow(band.high + 1)});
    }
    tiles_.clear();
    for (Range range : ranges_) {
      for (int begin = range.begin; begin < range.end; begin += longest) {
        Range tile = {begin, std::min(begin + longest, range.end)};
        if (!problem_.key_segments || MayShareSegment(rows, tile)) tiles_.push_back(tile);
      }
    }
    return tiles_;
  }

 private:
  static constexpr int kKeyLeaf = 6;

  int KeysBelow(int64_t key) const { return int(std::lower_bound(keys_.begin(), keys_.end(), key) - keys_.begin()); }

  // Prefix tokens stay in front, outside the trees.
  void SortByPlace() {
    const int coords = problem_.radius_queries.Size(2);
    queries_.resize(problem_.q.tokens);
    for (int token = 0; token < problem_.q.tokens; ++token) queries_[token] = token;
    int leaf = std::max(kBlock / problem_.Group(), 1);
    tree_.Build(problem_.radius_queries.Of(example_), coords, queries_, problem_.settings.radius_query_prefix, leaf);
    prefix_keys_ = KeysBelow(problem_.settings.radius_key_prefix);
    tree_.Build(problem_.radius_keys.Of(example_), coords, keys_, prefix_keys_, kKeyLeaf);
  }

  void FindNeighbours(const Rows& rows) {
    const float* limits = problem_.limits.Of(example_);
    float reach = 0;
    for (int row = 0; row < rows.count; ++row) {
      if (rows.token[row] < problem_.settings.radius_query_prefix) return ranges_.push_back({0, int(keys_.size())});
      reach = std::max(reach, limits[problem_.limits.Size(1) == 1 ? 0 : rows.token[row]]);
    }
    const int coords = problem_.radius_queries.Size(2);
    KdTree::BoundingBox(problem_.radius_queries.Of(example_), coords, rows.token, rows.count, box_.data());
    ranges_.push_back({0, prefix_keys_});
    tree_.FindNear(box_.data(), reach * 1.00001f, ranges_);  // the two tests of a distance may round differently
  }

  bool MayShareSegment(const Rows& rows, Range tile) const {
    const int32_t* of_queries = problem_.query_segments.Of(example_);
    const int32_t* of_keys = problem_.key_segments.Of(example_);
    int32_t low = of_queries[rows.token[0]], high = low;
    for (int row = 1; row < rows.count; ++row) {
      low = std::min(low, of_queries[rows.token[row]]);
      high = std::max(high, of_queries[rows.token[row]]);
    }
    return std::any_of(&keys_[tile.begin], &keys_[tile.begin] + tile.Size(),
                       [&](int32_t key) { return low <= of_keys[key] && of_keys[key] <= high; });
  }

  const Problem& problem_;
  const int64_t vectors_;
  const int blocks_;
  const bool sorts_;
  int example_ = -1, prefix_keys_ = 0;
  std::vector<int32_t> queries_, keys_;
  std::vector<Range> ranges_, tiles_;
  std::vector<float> box_;
  KdTree tree_;
};
