// Small pieces that the kernels share.
#pragma once

#include <climits>
#include <cmath>
#include <device.cuh>

#include "edge_kernels.h"

constexpr int kWarp = 32;
constexpr int kVector = 8;  // Elements that a thread loads at once.
constexpr int kNoKey = INT_MAX;
constexpr float kLog2e = 1.4426950408889634f;

__host__ __device__ constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }

// Combines a value over each run of `lanes` lanes, a power of two. The whole warp must call it.
template <class T, class Combine>
__device__ T reduce(T value, int lanes, Combine combine) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) value = combine(value, shuffle_xor(value, distance));
  return value;
}

__device__ inline float sum_over(float x, int lanes) { return reduce(x, lanes, [](float a, float b) { return a + b; }); }
__device__ inline float max_over(float x, int lanes) { return reduce(x, lanes, [](float a, float b) { return fmaxf(a, b); }); }
__device__ inline int min_over(int x, int lanes) { return reduce(x, lanes, [](int a, int b) { return a < b ? a : b; }); }

// The rows of one head of one batch item.
template <class T>
struct Rows {
  T* first;
  int64_t stride;

  __device__ Rows(const edge_tensor& tensor, int batch, int head)
      : first(static_cast<T*>(tensor.data) + batch * tensor.batch_stride + head * tensor.head_stride),
        stride(tensor.row_stride) {}

  __device__ T* operator[](int row) const { return first + row * stride; }
};

// A block's share of an attention problem: `size` queries of one head. Neighbouring blocks share their keys.
template <class T>
struct Share {
  int first_query, head, batch;
  Rows<const T> query, key, value;
  Rows<T> out;

  __device__ Share(const edge_attention& p, int size)
      : first_query(blockIdx.x % ceil_div(p.queries, size) * size),
        head(blockIdx.x / ceil_div(p.queries, size) % p.heads),
        batch(blockIdx.x / ceil_div(p.queries, size) / p.heads),
        query(p.query, batch, head),
        key(p.key, batch, head),
        value(p.value, batch, head),
        out(p.out, batch, head) {}

  __device__ bool is_valid(const edge_attention& p, int row, int column) const {
    const int64_t* step = p.mask_strides;
    return !p.mask || p.mask[batch * step[0] + head * step[1] + row * step[2] + column * step[3]];
  }
};

// The best score so far, as the softmax's reference point. Before any valid key it is 0, which keeps sums finite.
__device__ inline float reference_point(float best) { return best == -INFINITY ? 0.f : best; }

// A key's share of the softmax before it is normalized. An invalid key's score is minus infinity.
__device__ inline float weight_of(float score, float reference, float threshold) {
  return score >= threshold ? fast_exp2((score - reference) * kLog2e) : 0.f;
}
