// Multi-scale relation pooling. A block takes 32 columns of one item, and no subset is ever stored.
#pragma once

#include "common.cuh"

namespace relations {

constexpr int kScales = 3, kSlots = 9, kMaxWarps = 8;
constexpr int kPair = 0, kTriple = 2, kQuadruple = 5;  // Each scale's first slot.

struct Problem {
  const void *projections, *bias;
  void* out;
  int regions, width;
};

// Every subset is built around one pair j < k: the pair itself, the triples (j, k, l), and the quadruples
// (i, j, k, l). The warps take the pairs in turn, and each lane has a column.
template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarp) pool(Problem p) {
  __shared__ float slots[EDGE_MAX_REGIONS * kSlots][kWarp];
  __shared__ float partial[kMaxWarps][kScales][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int64_t item = blockIdx.x / ceil_div(p.width, kWarp);
  const int column = blockIdx.x % ceil_div(p.width, kWarp) * kWarp + lane;
  const auto read = [&](const void* tensor, int64_t row) {
    return float(static_cast<const T*>(tensor)[row * p.width + min(column, p.width - 1)]);
  };

  const int m = p.regions;
#pragma unroll 6
  for (int row = warp; row < m * kSlots; row += warps) slots[row][lane] = read(p.projections, item * m * kSlots + row);
  float bias[kScales], sums[kScales] = {};
#pragma unroll
  for (int scale = 0; scale < kScales; ++scale) bias[scale] = read(p.bias, item * kScales + scale);
  __syncthreads();

  const auto at = [&](int region, int slot) { return slots[region * kSlots + slot][lane]; };
  for (int j = 0, k = 1 + warp;; k += warps) {
    while (k >= m && j < m - 1) k += ++j + 1 - m;  // Past the end of row j, into the next.
    if (j >= m - 1) break;
    sums[0] += fmaxf(bias[0] + at(j, kPair) + at(k, kPair + 1), 0.f);
    const float triple = bias[1] + at(j, kTriple) + at(k, kTriple + 1);
    const float middle = bias[2] + at(j, kQuadruple + 1) + at(k, kQuadruple + 2);
    for (int l = k + 1; l < m; ++l) {
      sums[1] += fmaxf(triple + at(l, kTriple + 2), 0.f);
      const float three = middle + at(l, kQuadruple + 3);
#pragma unroll 4
      for (int i = 0; i < j; ++i) sums[2] += fmaxf(three + at(i, kQuadruple), 0.f);
    }
  }

#pragma unroll
  for (int scale = 0; scale < kScales; ++scale) partial[warp][scale][lane] = sums[scale];
  __syncthreads();
  if (const int scale = warp; scale < kScales && column < p.width) {
    float sum = 0;
    for (int part = 0; part < warps; ++part) sum += partial[part][scale][lane];
    int subsets = m;
    for (int size = 2; size <= scale + 2; ++size) subsets = subsets * (m - size + 1) / size;
    static_cast<T*>(p.out)[(item * kScales + scale) * p.width + column] = T(sum / subsets);
  }
}

}  // namespace relations
