// The only file that knows instructions. With LANES set, it is plain C++ for any processor, so that
// the shapes of a wider path can be tested on a machine that lacks it.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if !defined(LANES) && defined(__AVX512F__)
#define LANES 16
#define WITH_AVX512
#elif !defined(LANES)
#define LANES 8
#define WITH_AVX2
#endif

#define INLINE inline __attribute__((always_inline))

using Size = std::int64_t;
using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = std::uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = std::uint16_t __attribute__((vector_size(4 * LANES)));
using EachLane = std::make_index_sequence<LANES>;

constexpr Size divided_up(Size count, Size by) { return (count + by - 1) / by; }
constexpr Size rounded_up(Size count, Size to) { return divided_up(count, to) * to; }

template <std::size_t... I>
INLINE Floats splat(float x, std::index_sequence<I...>) {
  return Floats{(void(I), x)...};
}
INLINE Floats splat(float x) { return splat(x, EachLane{}); }

#ifdef WITH_AVX2
INLINE __m256i first_lanes(Size count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
#endif

// Lanes from `count` on are zero, and their memory is not touched.
INLINE Floats load(const float* from, Size count = LANES) {
  Floats x{};
  if (count >= LANES) {
    std::memcpy(&x, from, sizeof x);
  } else if (count > 0) {
#if defined(WITH_AVX512)
    x = _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(WITH_AVX2)
    x = _mm256_maskload_ps(from, first_lanes(count));
#else
    std::memcpy(&x, from, 4 * count);
#endif
  }
  return x;
}

INLINE void store(float* to, Floats x, Size count = LANES) {
  if (count >= LANES) {
    std::memcpy(to, &x, sizeof x);
  } else if (count > 0) {
#if defined(WITH_AVX512)
    _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#elif defined(WITH_AVX2)
    _mm256_maskstore_ps(to, first_lanes(count), x);
#else
    std::memcpy(to, &x, 4 * count);
#endif
  }
}

// Calls `visit(start, count)` for each vector of a row. All but the last have a constant count.
template <class Visit>
INLINE void each_vector(Size length, Visit visit) {
  Size start = 0;
  for (; start + LANES <= length; start += LANES) visit(start, Size{LANES});
  if (start < length) visit(start, length - start);
}

INLINE Floats square_root(Floats x) {
#if defined(WITH_AVX512)
  return _mm512_sqrt_ps(x);
#elif defined(WITH_AVX2)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < LANES; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

#ifdef __clang__
#define SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif

template <std::size_t Side, std::size_t... I>
INLINE void swap_corners(Floats& upper, Floats& lower, std::index_sequence<I...>) {
  const Floats a = upper, b = lower;
  upper = SHUFFLE(Words, a, b, (I & Side ? LANES + I - Side : I)...);
  lower = SHUFFLE(Words, a, b, (I & Side ? LANES + I : I + Side)...);
}

template <std::size_t Side = LANES / 2>
INLINE void transpose(Floats (&rows)[LANES]) {
#pragma GCC unroll 16
  for (std::size_t row = 0; row < LANES; ++row)
    if (!(row & Side)) swap_corners<Side>(rows[row], rows[row + Side], EachLane{});
  if constexpr (Side > 1) transpose<Side / 2>(rows);
}

template <std::size_t... I>
INLINE Floats zipped(Floats a, Floats b, int half, std::index_sequence<I...>) {
  return half ? SHUFFLE(Words, a, b, ((LANES + I) / 2 + I % 2 * LANES)...)
              : SHUFFLE(Words, a, b, (I / 2 + I % 2 * LANES)...);
}
// One half of the lanes of each, in turn.
INLINE Floats zipped(Floats a, Floats b, int half) { return zipped(a, b, half, EachLane{}); }

// Below, a lane of `Floats` is a word that holds two bfloat16 values.

// The upper half of each lane is its nearest bfloat16, with ties to even. NaN stays NaN.
INLINE Words nearest(Floats x) {
  const Words bits = (Words)x;
  return x == x ? bits + 0x7fffu + (bits >> 16 & 1u) : bits | 0x400000u;
}

template <std::size_t... I>
INLINE Floats alternate(Floats a, Floats b, int first, std::index_sequence<I...>) {
  return first ? SHUFFLE(Words, a, b, (2 * I + 1)...) : SHUFFLE(Words, a, b, (2 * I)...);
}

template <std::size_t... I>
INLINE Halves interleaved(Halves x, std::index_sequence<I...>) {
  return SHUFFLE(Halves, x, x, (I / 2 + I % 2 * LANES)...);
}

#if defined(WITH_AVX512) && defined(__AVX512BF16__)

INLINE Floats pair_neighbours(Floats first, Floats second) {
  return (Floats)_mm512_cvtne2ps_pbh(second, first);
}
INLINE Floats pair_lanes(Floats low, Floats high) {
  const Halves in_turn = (Halves)pair_neighbours(low, high);
  return (Floats)interleaved(in_turn, std::make_index_sequence<2 * LANES>{});
}
// Pairs are multiplied in so many passes, each of which takes its `share` of both operands.
constexpr int kPasses = 1;
INLINE Floats share(Floats pairs, int) { return pairs; }
INLINE Floats add_shares(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

#else

// Word i is lane i of each.
INLINE Floats pair_lanes(Floats low, Floats high) {
  return (Floats)(nearest(low) >> 16 | (nearest(high) & 0xffff0000u));
}
// Word i is values 2i and 2i + 1 of the two vectors, end to end.
INLINE Floats pair_neighbours(Floats first, Floats second) {
  const Floats even = alternate(first, second, 0, EachLane{});
  return pair_lanes(even, alternate(first, second, 1, EachLane{}));
}
// The high halves, and then the low ones. Both at once would not fit in the registers.
constexpr int kPasses = 2;
INLINE Floats share(Floats pairs, int pass) {
  return (Floats)(pass ? (Words)pairs << 16 : (Words)pairs & 0xffff0000u);
}
INLINE Floats add_shares(Floats sum, Floats a, Floats b) { return sum + a * b; }

#endif
