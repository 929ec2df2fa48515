// Attention for many queries, on tensor cores. Scores stay in registers, a tile at a time, under a running
// softmax. The values of a tile load while its scores are computed, and the next keys while it is summed.
#pragma once

#include "common.cuh"

namespace tiled {

constexpr int kTile = 64;  // Queries of a block, and keys of a step.
constexpr int kThreads = kTile / 16 * kWarp;
constexpr int kMaxWidth = 128;

// The padding puts the rows of an 8 x 8 matrix in different banks.
template <class T, int kWidth>
using Tile = T[kTile][kWidth + kVector];

// Whatever lies past the last row or column becomes zero.
template <class T, int kWidth>
__device__ void start_load(Tile<T, kWidth>& tile, Rows<const T> source, int first, int rows, int width) {
  constexpr int kAcross = kWidth / kVector, kDown = kThreads / kAcross;
  const int column = threadIdx.x % kAcross * kVector;
#pragma unroll
  for (int pass = 0; pass < kTile / kDown; ++pass) {
    const int row = pass * kDown + threadIdx.x / kAcross;
    const bool real = first + row < rows && column < width;
    copy_async(&tile[row][column], real ? source[first + row] + column : source.first, real);
  }
}

__device__ inline void finish_load() {
  wait_for_copies();
  __syncthreads();
}

// Each warp has 16 queries. Of each 16 x 8 product, a thread holds elements 2r and 2r + 1 for row
// lane / 4 + 8r, in columns 2 * (lane % 4) and the next. So four neighbouring lanes share a row.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 256 / kWidth) attention(edge_attention p) {
  alignas(16) __shared__ Tile<T, kWidth> keys;
  alignas(16) __shared__ Tile<T, kWidth> values;
  const Share<T> share(p, kTile);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, pair = lane % 4 * 2;
  const int first_row = share.first_query + warp * 16 + lane / 4;

  start_load<T, kWidth>(values, share.query, share.first_query, p.queries, p.width);
  start_load<T, kWidth>(keys, share.key, 0, p.keys, p.width);
  finish_load();
  uint32_t query[kWidth / 16][4];
#pragma unroll
  for (int d = 0; d < kWidth / 16; ++d)
    load_matrices<false>(query[d], &values[warp * 16 + lane % 16][d * 16 + lane / 16 * 8]);

  float sums[kWidth / 8][4] = {}, best[2] = {-INFINITY, -INFINITY}, total[2] = {};
  int best_key[2] = {kNoKey, kNoKey};
  for (int start = 0; start < p.keys; start += kTile) {
    finish_load();
    start_load<T, kWidth>(values, share.value, start, p.keys, p.value_width);
    float scores[kTile / 8][4] = {};
#pragma unroll
    for (int i = 0; i < kWidth / 16 * kTile / 16; ++i) {
      const int d = i / (kTile / 16), n = i % (kTile / 16);
      uint32_t key[4];
      load_matrices<false>(key, &keys[n * 16 + lane / 16 * 8 + lane % 8][d * 16 + lane / 8 % 2 * 8]);
      multiply_add<T>(scores[2 * n], query[d], key[0], key[1]);
      multiply_add<T>(scores[2 * n + 1], query[d], key[2], key[3]);
    }
    finish_load();
    if (start + kTile < p.keys) start_load<T, kWidth>(keys, share.key, start + kTile, p.keys, p.width);

#pragma unroll
    for (int r = 0; r < 2; ++r) {
      constexpr int kOwn = kTile / 4;
      const auto score = [&](int i) -> float& { return scores[i / 2][2 * r + i % 2]; };
      const auto key_of = [&](int i) { return start + i / 2 * 8 + pair + i % 2; };
#pragma unroll
      for (int i = 0; i < kOwn; ++i) score(i) *= p.scale;
      if (p.mask || start + kTile > p.keys) {
        const int row = min(first_row + 8 * r, p.queries - 1);
#pragma unroll
        for (int i = 0; i < kOwn; ++i)
          if (key_of(i) >= p.keys || !share.is_valid(p, row, key_of(i))) score(i) = -INFINITY;
      }
      float top = best[r];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) top = fmaxf(top, score(i));
      top = max_over(top, 4);
      if (top > best[r] && top < p.threshold) {  // Which key is best matters only while none has passed.
        best_key[r] = kNoKey;
#pragma unroll
        for (int i = kOwn - 1; i >= 0; --i)
          if (score(i) == top) best_key[r] = key_of(i);
      }
      const float reference = reference_point(top), decay = weight_of(best[r], reference, -INFINITY);
      best[r] = top;
      total[r] *= decay;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) total[r] += score(i) = weight_of(score(i), reference, p.threshold);
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) sums[i / 2][2 * r + i % 2] *= decay;
    }

#pragma unroll
    for (int n = 0; n < kTile / 16; ++n) {
      const float(&left)[4] = scores[2 * n], (&right)[4] = scores[2 * n + 1];
      const uint32_t weights[4] = {pack<T>(left[0], left[1]), pack<T>(left[2], left[3]),
                                   pack<T>(right[0], right[1]), pack<T>(right[2], right[3])};
#pragma unroll
      for (int d = 0; d < kWidth / 16; ++d) {
        uint32_t value[4];
        load_matrices<true>(value, &values[n * 16 + lane % 16][d * 16 + lane / 16 * 8]);
        multiply_add<T>(sums[2 * d], weights, value[0], value[1]);
        multiply_add<T>(sums[2 * d + 1], weights, value[2], value[3]);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float sum = sum_over(total[r], 4), inverse = sum != 0 ? 1 / sum : 0.f;
    const int row = first_row + 8 * r, alone = min_over(best_key[r], 4);
#pragma unroll
    for (int d = 0; d < kWidth / 8; ++d) {
      const int column = d * 8 + pair;
      if (row < p.queries && column < p.value_width)
        *reinterpret_cast<uint32_t*>(share.out[row] + column) =
            sum == 0 && alone != kNoKey ? *reinterpret_cast<const uint32_t*>(share.value[alone] + column)
                                        : pack<T>(sums[d][2 * r] * inverse, sums[d][2 * r + 1] * inverse);
    }
  }
}

}  // namespace tiled
