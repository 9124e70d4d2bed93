// Vectors of floats in the compiler's own notation, which serves AVX-512, AVX2, NEON and SSE alike.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <utility>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // a comparison gives -1 for true
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2e = 1.44269504089f;
constexpr float kLn2 = 0.69314718056f;

constexpr int VectorsFor(int count) { return (count + kLanes - 1) / kLanes; }
constexpr int Padded(int count) { return VectorsFor(count) * kLanes; }

inline Floats Load(const float* from) {
  Floats x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

inline void Store(float* to, Floats x) { __builtin_memcpy(to, &x, sizeof x); }

inline Floats Broadcast(float x) { return x - Floats{}; }

// Where either is NaN, these two return x.
inline Floats AtLeast(Floats x, Floats bound) { return bound > x ? bound : x; }
inline Floats AtMost(Floats x, Floats bound) { return bound < x ? bound : x; }

inline Floats Abs(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }

inline Floats Sqrt(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

inline float Sum(Floats x) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

inline float Largest(Floats x) {
  float largest = x[0];
  for (int lane = 1; lane < kLanes; ++lane) largest = largest > x[lane] ? largest : x[lane];
  return largest;
}

// 2^x for x up to 127, with a relative error of 2e-7. It is exactly 0 from -127 down.
inline Floats Exp2(Floats x) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding this leaves a biased exponent in the lowest bits
  x = AtLeast(x, Broadcast(-127));
  Floats shifted = x + kRound;
  Floats f = x - (shifted - kRound);
  Floats power = 0.00132647271f * f + 0.00967151286f;
  power = power * f + 0.0555073375f;
  power = power * f + 0.240222421f;
  power = power * f + 0.693146978f;
  power = power * f + 1;
  return power * (Floats)((Words)shifted << 23);
}

inline Floats Tanh(Floats x) {
  Floats large = 1 - 2 / (Exp2(AtMost(x, Broadcast(20)) * (2 * kLog2e)) + 1);
  // Near 0 that difference cancels, and Taylor's series takes over.
  Floats square = x * x;
  Floats series = (62.f / 2835) * square - 17.f / 315;
  series = series * square + 2.f / 15;
  series = series * square - 1.f / 3;
  return square < 0.1f ? x + x * square * series : large;
}

struct CosSin {
  Floats cos, sin;
};

// Whole half turns are taken off in double precision, so that far positions keep their accuracy.
inline CosSin CosAndSin(Floats angle) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  constexpr double kPi = 3.141592653589793;
  constexpr double kRound = 0x1.8p52;
  Doubles half_turns = __builtin_convertvector(angle, Doubles) * (1 / kPi);
  Doubles even = 2 * ((0.5 * half_turns + kRound) - kRound);
  Floats x = __builtin_convertvector((half_turns - even) * kPi, Floats);  // from -pi to pi

  // Reflect it to within a quarter turn of 0, where Taylor's series converge quickly.
  Ints reflected = Abs(x) > float(kPi / 2);
  Floats pi = x < 0 ? Broadcast(-float(kPi)) : Broadcast(float(kPi));
  x = reflected ? pi - x : x;
  Floats square = x * x;
  Floats cos = Broadcast(1.f / 479001600), sin = Broadcast(1.f / 6227020800);  // 12! and 13!
#pragma GCC unroll 6
  for (float factorial : {-3628800.f, 40320.f, -720.f, 24.f, -2.f, 1.f}) cos = cos * square + 1 / factorial;
#pragma GCC unroll 6
  for (float factorial : {-39916800.f, 362880.f, -5040.f, 120.f, -6.f, 1.f}) sin = sin * square + 1 / factorial;
  return {reflected ? -cos : cos, x * sin};
}

// Take lanes from a and b in turn, starting at lane kFirst of each.
template <int kFirst, int... kLane>
inline Floats Interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Transpose a square of kLanes by kLanes floats.
inline void TransposeSquare(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  Floats rows[kLanes], next[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = Load(from + i * from_stride);
#pragma GCC unroll 4
  for (int step = 1; step < kLanes; step *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = Interleave<0>(rows[i], rows[i + kLanes / 2], lanes);
      next[2 * i + 1] = Interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) Store(to + i * to_stride, rows[i]);
}

// While one exists, this thread treats denormal numbers as 0. ALiBi makes many, and x86 is very slow on them.
class FlushDenormals {
#if defined(__SSE__)
 public:
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved_ | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved_); }

 private:
  unsigned saved_ = __builtin_ia32_stmxcsr();
#endif
};
