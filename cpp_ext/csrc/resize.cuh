// Stretches pictures of any sizes to one square, with Pillow's antialiased filters. A thread makes one pixel.
#pragma once

#include "common.cuh"

namespace resize {

constexpr int kPictures = 64, kThreads = 128;  // The descriptions travel in a launch's 4 kB of parameters.

struct Problem {
  edge_picture pictures[kPictures];
  int size;
};

// A filter is named by its radius.
template <int Radius>
__device__ float weight(float x) {
  x = fabsf(x);
  if (x >= Radius) return 0.f;
  if (Radius == EDGE_BILINEAR) return 1.f - x;
  if (Radius == EDGE_BICUBIC) return x < 1.f ? (1.5f * x - 2.5f) * x * x + 1.f : ((2.5f - 0.5f * x) * x - 4.f) * x + 2.f;
  const float angle = 3.14159265f * x;
  return x < 1e-4f ? 1.f : Radius * sinf(angle) * sinf(angle / Radius) / (angle * angle);
}

// The source pixels along one axis that make up one pixel of the result.
template <int Radius>
struct Window {
  float centre, narrowing;
  int first, end;

  __device__ Window(int place, int length, int size) {
    const float scale = float(length) / size, width = fmaxf(scale, 1.f);
    centre = (place + 0.5f) * scale;
    narrowing = 1.f / width;
    first = int(fmaxf(centre - Radius * width + 0.5f, 0.f));
    end = min(int(centre + Radius * width + 0.5f), length);
  }

  __device__ float operator[](int place) const { return weight<Radius>((place + 0.5f - centre) * narrowing); }
};

__device__ inline float level(float value) { return fminf(fmaxf(value, 0.f), 255.f); }

template <int Radius>
__global__ void __launch_bounds__(kThreads) stretch(const Problem p) {
  const int blocks = ceil_div(p.size * p.size, kThreads), pixel = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (pixel >= p.size * p.size) return;
  const edge_picture picture = p.pictures[blockIdx.x / blocks];
  const Window<Radius> down(pixel / p.size, picture.height, p.size), across(pixel % p.size, picture.width, p.size);
  float sums[3] = {}, total = 0;
  for (int y = down.first; y < down.end; ++y) {
    float row[3] = {}, row_total = 0;
    for (int x = across.first; x < across.end; ++x) {
      const uint8_t* source = picture.data + y * picture.strides[0] + x * picture.strides[1];
      const float share = across[x];
      row_total += share;
#pragma unroll
      for (int c = 0; c < 3; ++c) row[c] += share * source[c * picture.strides[2]];
    }
    const float share = down[y];
    total += share;
#pragma unroll
    for (int c = 0; c < 3; ++c) sums[c] += share * level(row[c] / row_total);
  }
#pragma unroll
  for (int c = 0; c < 3; ++c) picture.out[3 * pixel + c] = uint8_t(level(sums[c] / total) + 0.5f);
}

}  // namespace resize
