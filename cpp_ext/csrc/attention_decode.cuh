// Attention for a few queries. It is bound by memory, so it reads each key once for all its queries, and
// only the values that some query keeps. It takes any size and type, so it is also the general case.
#pragma once

#include "common.cuh"

namespace decode {

constexpr int kThreads = EDGE_MAX_WIDTH / kVector;  // One vector each covers the widest row.
constexpr int kChunk = 512;                         // Keys whose scores are held at a time.
constexpr int kInFlight = 4;                        // Rows that a thread loads before it uses any.

template <class T>
struct alignas(16) Vector {
  T at[kVector];
};

template <bool kAligned, class T>
__device__ Vector<T> load(const T* row, int column, int width) {
  if constexpr (kAligned) {
    return *reinterpret_cast<const Vector<T>*>(row + column);
  } else {
    Vector<T> vector;
#pragma unroll
    for (int i = 0; i < kVector; ++i) vector.at[i] = column + i < width ? row[column + i] : T(0.f);
    return vector;
  }
}

// The power of two, up to `most`, of threads that cover a row with one vector each.
__device__ inline int threads_across(int width, int most) {
  int threads = 1;
  while (threads < most && threads * kVector < width) threads *= 2;
  return threads;
}

template <class T, int kQueries, bool kAligned>
__device__ void score_keys(const edge_attention& p, Rows<const T> keys, int start, int count,
                           const float (&queries)[kQueries][EDGE_MAX_WIDTH], float (&scores)[kQueries][kChunk]) {
  const int lanes = threads_across(p.width, kWarp), teams = kThreads / lanes;
  const int lane = threadIdx.x % lanes, team = threadIdx.x / lanes;
  for (int first = 0; first < count; first += kInFlight * teams) {
    float dot[kInFlight][kQueries] = {};
    for (int column = lane * kVector; column < p.width; column += lanes * kVector) {
      Vector<T> key[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n)
        key[n] = load<kAligned>(keys[start + min(first + n * teams + team, count - 1)], column, p.width);
#pragma unroll
      for (int q = 0; q < kQueries; ++q) {
        const Vector<float> query = load<true>(queries[q], column, p.width);
#pragma unroll
        for (int i = 0; i < kInFlight * kVector; ++i)
          dot[i / kVector][q] += query.at[i % kVector] * float(key[i / kVector].at[i % kVector]);
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight * kQueries; ++i) {
      const int n = i / kQueries, q = i % kQueries, index = first + n * teams + team;
      const float score = sum_over(dot[n][q], lanes) * p.scale;
      if (lane == 0 && index < count) scores[q][index] = score;
    }
  }
}

// One query's softmax so far.
struct Softmax {
  float best, total, decay;  // `decay` is what the latest chunk multiplies the earlier sums by.
  int best_key;
};

// One warp turns a query's scores into weights, in place.
template <class T>
__device__ Softmax weigh_keys(const edge_attention& p, const Share<T>& share, int row, int start, int count,
                              float* scores, Softmax before) {
  const int lane = threadIdx.x % kWarp;
  float top = -INFINITY;
  int top_key = kNoKey;
  for (int i = lane; i < count; i += kWarp) {
    if (!share.is_valid(p, row, start + i)) scores[i] = -INFINITY;
    if (scores[i] > top) top = scores[i], top_key = start + i;
  }
  const float best = fmaxf(before.best, max_over(top, kWarp)), reference = reference_point(best);
  top_key = min_over(top == best ? top_key : kNoKey, kWarp);
  float sum = 0;
  for (int i = lane; i < count; i += kWarp) sum += scores[i] = weight_of(scores[i], reference, p.threshold);
  const float decay = weight_of(before.best, reference, -INFINITY);
  return {best, before.total * decay + sum_over(sum, kWarp), decay, best > before.best ? top_key : before.best_key};
}

// One warp lists the keys that any query gives weight to, and returns their number.
template <int kQueries>
__device__ int list_kept(const float (&weights)[kQueries][kChunk], int count, int16_t* kept) {
  int length = 0;
  for (int first = 0; first < count; first += kWarp) {
    const int i = first + threadIdx.x;
    bool keep = false;
#pragma unroll
    for (int q = 0; q < kQueries; ++q) keep |= i < count && weights[q][i] != 0;
    const unsigned votes = votes_of(keep);
    if (keep) kept[length + __popc(votes & ((1u << threadIdx.x) - 1))] = i;
    length += __popc(votes);
  }
  return length;
}

template <class T, int kQueries, bool kAligned>
__global__ void __launch_bounds__(kThreads) attention(edge_attention p) {
  static_assert(kQueries <= kThreads / kWarp, "each query needs a warp for its softmax");
  alignas(16) __shared__ float rows[kQueries][EDGE_MAX_WIDTH];  // The queries, and at the end each thread's sums.
  __shared__ float weights[kQueries][kChunk];
  __shared__ Softmax softmax[kQueries];
  __shared__ int16_t kept[kChunk];
  __shared__ int kept_count;

  const Share<T> share(p, kQueries);
  const int thread = threadIdx.x, warp = thread / kWarp;
  const auto row_of = [&](int q) { return min(share.first_query + q, p.queries - 1); };
  for (int q = 0; q < kQueries; ++q)
    for (int i = thread; i < ceil_div(p.width, kVector) * kVector; i += kThreads)
      rows[q][i] = i < p.width ? float(share.query[row_of(q)][i]) : 0.f;

  // Threads lie across a value's columns. If it is narrow, several teams of them split the keys.
  const int across = threads_across(p.value_width, kThreads), teams = kThreads / across;
  const int column = thread % across * kVector, team = thread / across;
  Softmax state = {-INFINITY, 0, 0, kNoKey};
  Vector<float> sums[kQueries] = {};
  for (int start = 0; start < p.keys; start += kChunk) {
    const int count = min(kChunk, p.keys - start);
    __syncthreads();
    score_keys<T, kQueries, kAligned>(p, share.key, start, count, rows, weights);
    __syncthreads();
    if (warp < kQueries) {
      state = weigh_keys(p, share, row_of(warp), start, count, weights[warp], state);
      if (thread % kWarp == 0) softmax[warp] = state;
    }
    __syncthreads();
    if (warp == 0) {
      const int length = list_kept(weights, count, kept);
      if (thread == 0) kept_count = length;
    }
    __syncthreads();

#pragma unroll
    for (int i = 0; i < kQueries * kVector; ++i) sums[i / kVector].at[i % kVector] *= softmax[i / kVector].decay;
    for (int first = team; first < kept_count && column < p.value_width; first += kInFlight * teams) {
      Vector<T> value[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const int key = start + kept[min(first + n * teams, kept_count - 1)];
        value[n] = load<kAligned>(share.value[key], column, p.value_width);
      }
#pragma unroll
      for (int i = 0; i < kInFlight * kQueries; ++i) {
        const int n = i / kQueries, q = i % kQueries, place = first + n * teams;
        const float weight = place < kept_count ? weights[q][kept[place]] : 0.f;
#pragma unroll
        for (int e = 0; e < kVector; ++e) sums[q].at[e] += weight * float(value[n].at[e]);
      }
    }
  }

#pragma unroll
  for (int q = 0; q < kQueries; ++q) reinterpret_cast<Vector<float>*>(rows[q])[thread] = sums[q];
  __syncthreads();
  for (int q = 0; q < min(kQueries, p.queries - share.first_query); ++q) {
    const Softmax result = softmax[q];
    for (int i = thread; i < p.value_width; i += kThreads) {
      float sum = 0;
      for (int part = 0; part < teams; ++part) sum += rows[q][part * across * kVector + i];
      share.out[row_of(q)][i] = result.total != 0           ? T(sum / result.total)
                                : result.best_key != kNoKey ? share.value[result.best_key][i]
                                                            : T(0.f);
    }
  }
}

}  // namespace decode
