// Vectors of the processor's widest kind, in the notation that GCC and Clang share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))  // INLINE, as a lambda takes it
#define UNLIKELY(condition) __builtin_expect(bool(condition), false)
#define UNROLL _Pragma("GCC unroll 16")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr Index divide_up(Index count, Index size) { return (count + size - 1) / size; }
constexpr Index round_up(Index count, Index size) { return divide_up(count, size) * size; }

// The distance between rows of scratch: whole vectors, and no large power of two, at which the
// rows would compete for a few sets of the cache.
constexpr Index pitch_for(Index floats) {
  Index whole = round_up(floats, kLanes);
  return whole % 128 ? whole : whole + 16;
}

INLINE Vector broadcast(float value) { return value - Vector{}; }
INLINE Vector load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINE void store(float* to, Vector value) { *reinterpret_cast<Unaligned*>(to) = value; }
INLINE void add_to(float* to, Vector value) { store(to, load(to) + value); }

// Without this, GCC may load a value again for each of its uses.
INLINE Vector in_register(Vector value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#endif
  return value;
}

// All bits are set in the first `count` lanes, and none in the rest.
INLINE Integers first_lanes(Index count) {
  Integers numbers;
  UNROLL for (int lane = 0; lane < kLanes; lane++) numbers[lane] = lane;
  return numbers < int32_t(count);
}

// XLA's arrays have no padding, so of these, only the `left` floats that exist are touched.
INLINE Vector load(const float* from, Index left) {
  if (left >= kLanes) return load(from);
#ifdef __AVX512F__
  return _mm512_maskz_loadu_ps((1 << left) - 1, from);
#elif defined(__AVX__)
  return _mm256_maskload_ps(from, __m256i(first_lanes(left)));
#else
  Vector value{};
  std::memcpy(&value, from, left * sizeof(float));
  return value;
#endif
}

INLINE void store(float* to, Vector value, Index left) {
  if (left >= kLanes) return store(to, value);
#ifdef __AVX512F__
  _mm512_mask_storeu_ps(to, (1 << left) - 1, value);
#else  // AVX has a masked store too, but AMD's processors take longer for it than for these.
  UNROLL for (int lane = 0; lane < kLanes - 1; lane++) {
    if (lane < left) to[lane] = value[lane];
  }
#endif
}

INLINE void add_to(float* to, Vector value, Index left) { store(to, load(to, left) + value, left); }

// Of each two neighbouring groups of `kGroup` lanes, the `kWhich`th: first of `a`, then of `b`.
template <int kGroup, int kWhich, size_t... kLane>
INLINE Vector mix(Vector a, Vector b, std::index_sequence<kLane...>) {
  constexpr int kOfA = kWhich * kGroup, kOfB = kLanes + kOfA - kGroup;
#ifdef __clang__
  return __builtin_shufflevector(a, b, kLane + (kLane & kGroup ? kOfB : kOfA)...);
#else
  return __builtin_shuffle(a, b, Integers{kLane + (kLane & kGroup ? kOfB : kOfA)...});
#endif
}

// Each round exchanges one bit of the row's number with that bit of the lane's.
template <int kBit = 1>
INLINE void transpose(Vector (&rows)[kLanes]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (i & kBit) continue;
    const Vector a = rows[i], b = rows[i + kBit];
    rows[i] = mix<kBit, 0>(a, b, lanes), rows[i + kBit] = mix<kBit, 1>(a, b, lanes);
  }
  if constexpr (2 * kBit < kLanes) transpose<2 * kBit>(rows);
}
