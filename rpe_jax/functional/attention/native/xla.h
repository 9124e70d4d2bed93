// XLA's foreign function interface: buffers, threads and errors.
#pragma once

#include <atomic>
#include <memory>
#include <new>
#include <thread>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

// A row-major array of up to four axes. One that has no entries stands for an argument or a result that is left out.
template <typename T>
class Array {
 public:
  explicit Array(const ffi::AnyBuffer& buffer)
      : data_(static_cast<T*>(buffer.untyped_data())), is_half_(buffer.element_type() == ffi::BF16) {
    auto sizes = buffer.dimensions();
    for (size_t axis = 0; axis < sizes.size(); ++axis) sizes_[axis] = int(sizes[axis]);
  }

  int Size(int axis) const { return sizes_[axis]; }
  int64_t EntriesOfOne() const { return int64_t{sizes_[1]} * sizes_[2] * sizes_[3]; }
  explicit operator bool() const { return Size(0) * EntriesOfOne() > 0; }
  bool IsHalf() const { return is_half_; }
  T* Data() const { return data_; }

  // The entries under an index of the first axis, which all examples share if its size is 1.
  T* Of(int64_t example) const { return data_ + (Size(0) == 1 ? 0 : example) * EntriesOfOne(); }

 private:
  T* data_;
  bool is_half_;
  int sizes_[4] = {1, 1, 1, 1};
};

// Hands out a call's arguments, and then its results, in order.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs arguments, ffi::RemainingRets results) : arguments_(arguments), results_(results) {}

  template <typename T>
  operator Array<T>() {
    return Array<T>(Next());
  }

 private:
  ffi::AnyBuffer Next() {
    size_t index = next_++;
    if (index < arguments_.size()) return *arguments_.get<ffi::AnyBuffer>(index);
    return **results_.get<ffi::AnyBuffer>(index - arguments_.size());
  }

  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  size_t next_ = 0;
};

// Work items, which XLA's threads and the calling one take from a counter. Each thread makes its own Worker.
template <typename Worker, typename Job>
struct WorkQueue {
  explicit WorkQueue(Buffers buffers) : job(buffers) {}

  // A thread that comes after the last item touches no buffer, since they may be gone.
  void Work() {
    [[maybe_unused]] FlushDenormals flush;
    std::unique_ptr<Worker> worker;
    for (int item = next++; item < items; item = next++) {
      try {
        if (!worker) worker = std::make_unique<Worker>(job);
        worker->Run(item);
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
      ++done;
    }
  }

  const Job job;
  const int items = job.Items();
  std::atomic<int> next{0}, done{0};
  std::atomic<bool> out_of_memory{false};
};

template <typename Worker, typename Job>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  auto queue = std::make_shared<WorkQueue<Worker, Job>>(Buffers(arguments, results));
  for (int helper = 1; helper < std::min(queue->job.settings.threads, queue->items); ++helper) {
    pool.Schedule([queue] { queue->Work(); });
  }
  queue->Work();
  // Wait for items, never for threads: a helper may be queued behind this very call.
  while (queue->done < queue->items) std::this_thread::yield();
  if (queue->out_of_memory) return {ffi::ErrorCode::kResourceExhausted, "Out of memory in attention."};
  return ffi::Error::Success();
}

inline auto Binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets(); }
