// The output and the log-sum-exp, by an online softmax.
#pragma once

#include "keys.h"
#include "scoring.h"

struct ForwardJob : Problem {
  explicit ForwardJob(Buffers& next) : Problem(next), output(Array<char>(next)), lse(Array<char>(next)) {}

  Heads output, lse;
};

class Forward {
 public:
  explicit Forward(const ForwardJob& job)
      : job_(job),
        schedule_(job),
        is_one_block_(schedule_.Blocks() == 1),
        queries_(job.q, job.query_rotation),
        keys_(job.k, job.key_rotation),
        scoring_(job),
        multiply_(job.settings.rounds, job.LongestSide()),
        packed_(job, is_one_block_ ? kTile : job.k.tokens),
        tile_(kTile, kBlock),
        numerator_(job.v.width, kBlock),
        output_(kBlock, job.v.width) {}

  void Run(int index) {
    const Item item = job_.ItemAt(index);
    for (int example = item.first_example; example < item.end_example; ++example) {
      schedule_.StartExample(example);
      if (!is_one_block_)
        packed_.Pack(job_, keys_, schedule_, example, item.kv_head, {0, int(schedule_.Keys().size())});
      for (int block = item.split; block < schedule_.Blocks(); block += job_.settings.splits) {
        schedule_.FindRows(block, item.kv_head, rows_);
        AttendBlock(item.kv_head);
      }
    }
  }

 private:
  void AttendBlock(int kv_head) {
    const Matrix q = queries_.Encode(rows_, kv_head);
    scoring_.StartBlock(rows_);
    numerator_.Zero(job_.v.width);
    std::fill_n(denominator_, kBlockVectors, Floats{});
    std::fill_n(row_max_, kBlockVectors, Broadcast(std::numeric_limits<float>::lowest()));
    for (Range tile : schedule_.Tiles(rows_)) {
      // A single block reads each key once, so it packs a tile at a time, and that stays in the cache.
      if (is_one_block_) packed_.Pack(job_, keys_, schedule_, rows_.example, kv_head, tile);
      const int first = is_one_block_ ? 0 : tile.begin;
      const int count = tile.Size();
      multiply_(packed_.k.From(first), q, tile_, {count, job_.q.width, rows_.count}, Into::kOverwrite);
      scoring_.Apply(tile_, &schedule_.Keys()[tile.begin], count);
      for (int v = 0; v < VectorsFor(rows_.count); ++v) UpdateSoftmax(count, v);
      multiply_(packed_.v.From(first).Transposed(), tile_, numerator_, {job_.v.width, count, rows_.count}, Into::kAdd);
    }
    WriteBlock();
  }

  // One step of the online softmax: logits become weights, and the sums so far are rescaled to the new maximum.
  void UpdateSoftmax(int count, int v) {
    const Matrix tile = tile_.From(0, v * kLanes);
    Floats even = row_max_[v], odd = tile.Vector(count - 1, 0);  // two chains, for the instruction's latency
    for (int key = 0; key + 1 < count; key += 2) {
      even = AtLeast(even, tile.Vector(key, 0));
      odd = AtLeast(odd, tile.Vector(key + 1, 0));
    }
    const Floats row_max = AtLeast(even, odd);
    Floats sum = {};
    for (int key = 0; key < count; ++key) sum += tile.Vector(key, 0) = Exp2(tile.Vector(key, 0) - row_max);
    const Floats gain = Exp2(row_max_[v] - row_max);
    row_max_[v] = row_max;
    denominator_[v] = gain * denominator_[v] + sum;
    const Matrix numerator = numerator_.From(0, v * kLanes);
    for (int channel = 0, width = job_.v.width; channel < width; ++channel) numerator.Vector(channel, 0) *= gain;
  }

  void WriteBlock() {
    for (int v = 0; v < VectorsFor(rows_.count); ++v) {
      const Floats gain = denominator_[v] == 0 ? Floats{} : 1 / denominator_[v];
      for (int channel = 0; channel < job_.v.width; ++channel) numerator_.Vector(channel, v) *= gain;
    }
    Transpose(numerator_, output_, job_.v.width, rows_.count);
    job_.output.Write(rows_, output_);
    for (int row = 0; row < rows_.count; ++row) {
      const int v = row / kLanes, lane = row % kLanes;
      job_.lse.Scalar(rows_, row) = kLn2 * row_max_[v][lane] + std::log(denominator_[v][lane]);
    }
  }

  const ForwardJob& job_;
  Schedule schedule_;
  const bool is_one_block_;
  Rotation queries_, keys_;
  Scoring scoring_;
  Multiplier multiply_;
  PackedKeys packed_;
  Buffer tile_, numerator_, output_;
  Rows rows_;
  Floats denominator_[kBlockVectors], row_max_[kBlockVectors];
};
