// Keys and values, as a thread reads them.
#pragma once

#include "rotation.h"
#include "schedule.h"

// Up to kBlock of one head's keys, from a place in the list of an example's keys.
inline Rows KeyRows(const std::vector<int32_t>& keys, int example, int kv_head, int begin, int end) {
  Rows rows;
  rows.example = example;
  rows.count = std::min(end - begin, kBlock);
  std::copy_n(&keys[begin], rows.count, rows.token);
  std::fill_n(rows.head, rows.count, kv_head);
  return rows;
}

// Encoded keys and their values, one after another in float32.
struct PackedKeys {
  // Transposing writes whole squares, so there is room for one more.
  PackedKeys(const Problem& problem, int capacity)
      : k(capacity + kLanes, problem.k.width), v(capacity + kLanes, problem.v.width) {}

  void Pack(const Problem& problem, Rotation& rotation, const Schedule& schedule, int example, int kv_head,
            Range range) {
    for (int begin = range.begin; begin < range.end; begin += kBlock) {
      Rows rows = KeyRows(schedule.Keys(), example, kv_head, begin, range.end);
      problem.v.Read(rows, v.From(begin - range.begin));
      if (rotation.IsIdentity()) {
        problem.k.Read(rows, k.From(begin - range.begin));
      } else {
        Transpose(rotation.Encode(rows, kv_head), k.From(begin - range.begin), problem.k.width, rows.count);
      }
    }
  }

  Buffer k, v;
};
