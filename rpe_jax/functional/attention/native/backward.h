// The gradients. Each tile's weights are worked out again from the log-sum-exp.
#pragma once

#include "keys.h"
#include "scoring.h"

// The gradients of k and v have `splits` times the examples: each split has its own, and the caller adds them up.
struct BackwardJob : Problem {
  explicit BackwardJob(Buffers& next)
      : Problem(next),
        output(Array<char>(next)),
        lse(Array<char>(next)),
        d_output(Array<char>(next)),
        d_lse(Array<char>(next)),
        dq(Array<char>(next)),
        dk(Array<char>(next)),
        dv(Array<char>(next)),
        d_weights(next),
        d_query_rotation(next),
        d_key_rotation(next) {}

  Heads output, lse, d_output, d_lse, dq, dk, dv;
  Array<float> d_weights;
  RotationGradients d_query_rotation, d_key_rotation;
};

class Backward {
 public:
  explicit Backward(const BackwardJob& job)
      : job_(job),
        width_(job.q.width),
        value_width_(job.v.width),
        schedule_(job),
        queries_(job.q, job.query_rotation, job.d_query_rotation),
        keys_(job.k, job.key_rotation, job.d_key_rotation),
        scoring_(job, job.d_weights),
        multiply_(job.settings.rounds, job.LongestSide()),
        packed_(job, job.k.tokens),
        d_packed_(job, job.k.tokens),
        weights_(kTile, kBlock),
        d_logits_(kTile, kBlock),
        q_rows_(kBlock, width_),
        d_encoded_(width_, kBlock),
        output_rows_(kBlock, value_width_),
        d_output_rows_(kBlock, value_width_),
        output_(value_width_, kBlock),
        d_output_(value_width_, kBlock) {}

  void Run(int index) {
    const Item item = job_.ItemAt(index);
    scoring_.StartItem(index);
    for (int example = item.first_example; example < item.end_example; ++example) {
      schedule_.StartExample(example);
      packed_.Pack(job_, keys_, schedule_, example, item.kv_head, {0, int(schedule_.Keys().size())});
      for (int block = item.split; block < schedule_.Blocks(); block += job_.settings.splits) {
        schedule_.FindRows(block, item.kv_head, rows_);
        PullBackBlock(item.kv_head);
      }
      WriteKeyGradients(example, item);
    }
    queries_.FinishItem(index);
    keys_.FinishItem(index);
  }

 private:
  void PullBackBlock(int kv_head) {
    const Matrix q = queries_.Encode(rows_, kv_head);
    const int rows = rows_.count;
    Transpose(q, q_rows_, width_, rows);
    scoring_.StartBlock(rows_);
    ReadOutputs();
    d_encoded_.Zero(width_);
    for (Range tile : schedule_.Tiles(rows_)) {
      const int count = tile.Size();
      const Matrix k = packed_.k.From(tile.begin);
      multiply_(k, q, weights_, {count, width_, rows}, Into::kOverwrite);
      scoring_.Apply(weights_, &schedule_.Keys()[tile.begin], count);
      multiply_(packed_.v.From(tile.begin), d_output_, d_logits_, {count, value_width_, rows}, Into::kOverwrite);
      PullBackSoftmax(count);
      scoring_.PullBack(d_logits_, count);
      multiply_(weights_, d_output_rows_, d_packed_.v.From(tile.begin), {count, rows, value_width_}, Into::kAdd);
      multiply_(d_logits_, q_rows_, d_packed_.k.From(tile.begin), {count, rows, width_}, Into::kAdd);
      multiply_(k.Transposed(), d_logits_, d_encoded_, {width_, count, rows}, Into::kAdd);
    }
    scoring_.FinishBlock(rows_);
    Scale(d_encoded_, width_, rows, kLn2);
    job_.dq.Write(rows_, queries_.PullBack(d_encoded_));
  }

  // Find each row's log-sum-exp in base 2, and the part of its logits' gradient that all keys share.
  void ReadOutputs() {
    const int rows = rows_.count;
    job_.output.Read(rows_, output_rows_);
    job_.d_output.Read(rows_, d_output_rows_);
    output_rows_.From(rows).Zero(Padded(rows) - rows);
    d_output_rows_.From(rows).Zero(Padded(rows) - rows);
    Transpose(output_rows_, output_, rows, value_width_);
    Transpose(d_output_rows_, d_output_, rows, value_width_);
    for (int row = 0; row < Padded(rows); ++row) {
      const float lse = row < rows ? job_.lse.Scalar(rows_, row) : -kInfinity;
      const bool sees_nothing = lse == -kInfinity;
      lse_[row / kLanes][row % kLanes] = sees_nothing ? kInfinity : kLog2e * lse;  // all its weights are then 0
      shared_[row / kLanes][row % kLanes] = sees_nothing ? 0 : -job_.d_lse.Scalar(rows_, row);
    }
    for (int channel = 0; channel < value_width_; ++channel) {
      for (int v = 0; v < VectorsFor(rows); ++v)
        shared_[v] += output_.Vector(channel, v) * d_output_.Vector(channel, v);
    }
  }

  // Logits become weights, and the weights' gradient becomes that of the natural logits.
  void PullBackSoftmax(int count) {
    for (int v = 0; v < VectorsFor(rows_.count); ++v) {
      const Matrix weights = weights_.From(0, v * kLanes), d_logits = d_logits_.From(0, v * kLanes);
      const Floats lse = lse_[v], shared = shared_[v];
      for (int key = 0; key < count; ++key) {
        const Floats weight = Exp2(AtMost(weights.Vector(key, 0) - lse, Floats{}));
        weights.Vector(key, 0) = weight;
        d_logits.Vector(key, 0) = weight * (d_logits.Vector(key, 0) - shared);
      }
    }
  }

  // Last block first, since the rotation still holds that one. The sums are left at 0 for the next example.
  void WriteKeyGradients(int example, const Item& item) {
    const int count = int(schedule_.Keys().size());
    const int own_example = item.split * job_.k.batch + example;
    for (int token = 0; count < job_.k.tokens && token < job_.k.tokens; ++token) {
      job_.dk.Zero(own_example, token, item.kv_head);
      job_.dv.Zero(own_example, token, item.kv_head);
    }
    for (int begin = (count + kBlock - 1) / kBlock * kBlock - kBlock; begin >= 0; begin -= kBlock) {
      Rows rows = KeyRows(schedule_.Keys(), example, item.kv_head, begin, count);
      Matrix dk = d_packed_.k.From(begin);
      Scale(dk, rows.count, width_, kLn2);
      if (!keys_.IsIdentity()) {
        if (begin + kBlock < count) keys_.Restore(rows, item.kv_head, packed_.k.From(begin));
        Transpose(dk, d_encoded_, rows.count, width_);
        dk = keys_.PullBack(d_encoded_);
      }
      rows.example = own_example;
      job_.dk.Write(rows, dk);
      job_.dv.Write(rows, d_packed_.v.From(begin));
      d_packed_.k.From(begin).Zero(rows.count);
      d_packed_.v.From(begin).Zero(rows.count);
    }
  }

  static void Scale(Matrix x, int rows, int columns, float factor) {
    for (int row = 0; row < rows; ++row) {
      for (int v = 0; v < VectorsFor(columns); ++v) x.Vector(row, v) *= factor;
    }
  }

  const BackwardJob& job_;
  const int width_, value_width_;
  Schedule schedule_;
  RotationWithGradient queries_, keys_;
  ScoringWithGradient scoring_;
  Multiplier multiply_;
  PackedKeys packed_, d_packed_;
  Buffer weights_, d_logits_, q_rows_, d_encoded_, output_rows_, d_output_rows_, output_, d_output_;
  Rows rows_;
  Floats lse_[kBlockVectors], shared_[kBlockVectors];
};
