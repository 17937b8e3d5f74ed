// The hash behind JAX's random numbers: Threefry-2x32 with 20 rounds (Salmon et al., 2011).
#pragma once

#include "simd.h"

// The hashes of the pairs (0, counter), for consecutive counters from `start` on.
struct Threefry {
  // The rounds of one hash wait for each other, so a few vectors go side by side.
  static constexpr Index kVectors = 4, kCount = kVectors * kLanes;
  typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
  Words first[kVectors], second[kVectors];

  INLINE Threefry(const uint32_t* key, uint32_t start) {
    constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA};
    Words lanes;
    UNROLL for (uint32_t lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
    UNROLL for (int v = 0; v < kVectors; v++) {
      first[v] = Words{} + schedule[0];
      second[v] = lanes + uint32_t(start + v * kLanes + schedule[1]);
    }
    UNROLL for (uint32_t group = 1; group <= 5; group++) {
      UNROLL for (int round = 0; round < 4; round++) {
        const int rotation = kRotations[(group - 1) % 2 * 4 + round];
        UNROLL for (int v = 0; v < kVectors; v++) {
          first[v] += second[v];
          second[v] = (second[v] << rotation | second[v] >> (32 - rotation)) ^ first[v];
        }
      }
      UNROLL for (int v = 0; v < kVectors; v++) {
        first[v] += schedule[group % 3];
        second[v] += schedule[(group + 1) % 3] + group;
      }
    }
  }
};

// Hashes `count` counters from `start` on. Each gives a new key of two words, or else one word.
inline void hash_counters(const uint32_t* key, uint32_t start, Index count, bool as_keys,
                          uint32_t* out) {
  for (Index done = 0; done < count; done += Threefry::kCount) {
    Threefry hashes(key, start + done);
    const Index left = std::min(Threefry::kCount, count - done);
    if (as_keys) {
      for (Index i = 0; i < left; i++) {
        *out++ = hashes.first[i / kLanes][i % kLanes];
        *out++ = hashes.second[i / kLanes][i % kLanes];
      }
    } else {
      UNROLL for (int v = 0; v < Threefry::kVectors; v++) hashes.first[v] ^= hashes.second[v];
      std::memcpy(out + done, hashes.first, left * sizeof(uint32_t));
    }
  }
}
