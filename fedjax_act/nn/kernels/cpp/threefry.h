// The hash behind JAX's random numbers: Threefry-2x32 with 20 rounds (Salmon et al., 2011).
#pragma once

#include "simd.h"

typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

// Each lane hashes the pair (0, counter).
INLINE std::pair<Words, Words> threefry(const uint32_t* key, Words counters) {
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
  Words first = Words{} + schedule[0], second = counters + schedule[1];
  UNROLL for (uint32_t group = 1; group <= 5; group++) {
    UNROLL for (int round = 0; round < 4; round++) {
      const int rotation = kRotations[(group - 1) % 2 * 4 + round];
      first += second;
      second = (second << rotation | second >> (32 - rotation)) ^ first;
    }
    first += schedule[group % 3];
    second += schedule[(group + 1) % 3] + group;
  }
  return {first, second};
}

// Hashes `count` counters from `start` on. Each gives a new key of two words, or else one word.
inline void hash_counters(const uint32_t* key, uint32_t start, Index count, bool as_keys,
                          uint32_t* out) {
  Words counters;
  UNROLL for (uint32_t lane = 0; lane < kLanes; lane++) counters[lane] = start + lane;
  Index done = 0;
  // The rounds of one hash wait for each other, so a few hashes go side by side.
  constexpr Index kHashes = 4;
  for (; !as_keys && done + kHashes * kLanes <= count; done += kHashes * kLanes) {
    Words bits[kHashes];
    UNROLL for (Index i = 0; i < kHashes; i++, counters += uint32_t(kLanes)) {
      const auto [first, second] = threefry(key, counters);
      bits[i] = first ^ second;
    }
    std::memcpy(out + done, bits, sizeof(bits));
  }
  for (; done < count; done += kLanes, counters += uint32_t(kLanes)) {
    const auto [first, second] = threefry(key, counters);
    for (Index lane = 0; lane < std::min(kLanes, count - done); lane++) {
      if (as_keys) {
        out[2 * (done + lane)] = first[lane], out[2 * (done + lane) + 1] = second[lane];
      } else {
        out[done + lane] = first[lane] ^ second[lane];
      }
    }
  }
}
