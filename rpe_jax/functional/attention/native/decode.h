// The forward pass for a few rows, as in decoding, where reading the keys and values is most of the work.
//
// So few rows would leave most lanes idle, so here the keys lie across them. An item takes a run of key heads, and
// visits all of them for each tile, since a KV cache holds a token's heads side by side.
#pragma once

#include "forward.h"

// A key head has at most this many rows. `splits` counts the runs of key heads.
constexpr int kFewRows = 8;

struct DecodeJob : ForwardJob {
  using ForwardJob::ForwardJob;

  int Items() const { return settings.shares * settings.splits; }
};

class Decode {
 public:
  explicit Decode(const DecodeJob& job)
      : job_(job),
        schedule_(job),
        queries_(job.q, job.query_rotation),
        keys_(job.k, job.key_rotation),
        scoring_(job),
        copied_(kBlock, std::max(job.k.width, job.v.width)),
        transposed_(job.k.width, kBlock),
        logits_(kFewRows, kBlock),
        by_key_(kBlock, kFewRows) {}

  void Run(int index) {
    const int64_t share = index / job_.settings.splits, run = index % job_.settings.splits;
    const int first_head = int(run * job_.k.heads / job_.settings.splits);
    const int heads = int((run + 1) * job_.k.heads / job_.settings.splits) - first_head;
    while (int(heads_.size()) < heads) heads_.emplace_back(job_);
    for (int example = job_.FirstExample(share); example < job_.FirstExample(share + 1); ++example) {
      schedule_.StartExample(example);
      for (int i = 0; i < heads; ++i) Start(heads_[i], first_head + i);
      for (Range tile : schedule_.Tiles(heads_[0].rows, kBlock)) {
        for (int i = 0; i < heads; ++i) {
          AttendTile(heads_[i], KeyRows(schedule_.Keys(), example, first_head + i, tile.begin, tile.end));
        }
      }
      for (int i = 0; i < heads; ++i) Write(heads_[i]);
    }
  }

 private:
  // One key head's rows, and their online softmax. Each lane has its own share of the denominator.
  struct Head {
    explicit Head(const Problem& problem) : q(kFewRows, problem.q.width), numerator(kFewRows, problem.v.width) {}

    Rows rows;
    Buffer q, numerator;
    float row_max[kFewRows];
    Floats denominator[kFewRows];
  };

  void Start(Head& head, int kv_head) {
    schedule_.FindRows(0, kv_head, head.rows);
    Transpose(queries_.Encode(head.rows, kv_head), head.q, job_.q.width, head.rows.count);
    head.numerator.Zero(head.rows.count);
    std::fill_n(head.row_max, head.rows.count, std::numeric_limits<float>::lowest());
    std::fill_n(head.denominator, head.rows.count, Floats{});
  }

  void AttendTile(Head& head, const Rows& keys) {
    const int rows = head.rows.count;
    Multiply(head.q, TransposedKeys(keys), logits_, {rows, job_.q.width, keys.count}, Into::kOverwrite);
    if (scoring_.ChangesListedKeys()) {
      Transpose(logits_, by_key_, rows, keys.count);
      scoring_.StartBlock(head.rows);
      scoring_.Apply(by_key_, keys.token, keys.count);
      Transpose(by_key_, logits_, keys.count, rows);
    }
    for (int row = 0; row < rows; ++row) UpdateSoftmax(head, row, keys.count);
    Multiply(logits_, job_.v.View(keys, copied_), head.numerator, {rows, keys.count, job_.v.width}, Into::kAdd);
  }

  Matrix TransposedKeys(const Rows& keys) {
    if (!keys_.IsIdentity()) return keys_.Encode(keys, keys.head[0]);
    Transpose(job_.k.View(keys, copied_), transposed_, keys.count, job_.k.width);
    return transposed_;
  }

  void UpdateSoftmax(Head& head, int row, int count) {
    std::fill(logits_[row] + count, logits_[row] + Padded(count), -kInfinity);
    Floats largest = Broadcast(head.row_max[row]);
    for (int v = 0; v < VectorsFor(count); ++v) largest = AtLeast(largest, logits_.Vector(row, v));
    const float row_max = Largest(largest);
    const Floats gain = Exp2(Broadcast(head.row_max[row] - row_max));
    head.row_max[row] = row_max;
    head.denominator[row] *= gain;
    for (int v = 0; v < VectorsFor(count); ++v) {
      logits_.Vector(row, v) = Exp2(logits_.Vector(row, v) - row_max);
      head.denominator[row] += logits_.Vector(row, v);
    }
    for (int v = 0; v < VectorsFor(job_.v.width); ++v) head.numerator.Vector(row, v) *= gain;
  }

  void Write(Head& head) {
    for (int row = 0; row < head.rows.count; ++row) {
      const float denominator = Sum(head.denominator[row]);
      const float gain = denominator == 0 ? 0 : 1 / denominator;
      for (int v = 0; v < VectorsFor(job_.v.width); ++v) head.numerator.Vector(row, v) *= gain;
      job_.lse.Scalar(head.rows, row) = kLn2 * head.row_max[row] + std::log(denominator);
    }
    job_.output.Write(head.rows, head.numerator);
  }

  const DecodeJob& job_;
  Schedule schedule_;
  Rotation queries_, keys_;
  Scoring scoring_;
  Buffer copied_, transposed_, logits_, by_key_;
  std::vector<Head> heads_;
};
