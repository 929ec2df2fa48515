// Stands in for csrc/platform/device.cuh, so that the real kernels run on a CPU.
//
// Each thread is a fiber, and one warp runs as far as it can before the next, so a missing barrier gives a wrong
// result. The order flips from block to block. An asynchronous copy spoils its target at once and lands only when
// it is waited for. The matrix instructions follow the layouts in NVIDIA's PTX manual.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __launch_bounds__(...)
#define __popc __builtin_popcount

using std::min;

template <class To, class From>
To bits_as(const From& from) {
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

using f16 = _Float16;

struct bf16 {
  uint16_t bits;
  bf16() = default;
  explicit bf16(float x) {
    const auto wide = bits_as<uint32_t>(x);
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
};

inline struct {
  unsigned x;
} threadIdx, blockIdx, blockDim;

namespace emulator {

enum class Waiting { kNo, kForWarp, kForBlock, kDone };

struct Fiber {
  ucontext_t context;
  Waiting waiting;
  std::vector<std::function<void()>> copies;
  std::vector<char> stack = std::vector<char>(1 << 16);
};

inline Fiber fibers[256];
inline ucontext_t scheduler;
inline std::function<void()> body;

inline void pause(Waiting reason) {
  Fiber& self = fibers[threadIdx.x];
  self.waiting = reason;
  swapcontext(&self.context, &scheduler);
}

inline void run_block(unsigned threads) {
  for (unsigned t = 0; t < threads; ++t) {
    getcontext(&fibers[t].context);
    fibers[t].context.uc_stack = {fibers[t].stack.data(), 0, fibers[t].stack.size()};
    makecontext(&fibers[t].context, [] { body(), pause(Waiting::kDone); }, 0);
  }
  const auto nth = [&](unsigned n) { return blockIdx.x % 2 ? threads - 1 - n : n; };
  do {
    for (unsigned first = 0; first < threads; first += 32) {
      do {
        for (unsigned n = first; n < first + 32; ++n) {
          swapcontext(&scheduler, &fibers[threadIdx.x = nth(n)].context);
          assert(fibers[nth(n)].waiting == fibers[nth(first)].waiting && "a warp diverged at a collective call");
        }
      } while (fibers[nth(first)].waiting == Waiting::kForWarp);
      assert(fibers[nth(first)].waiting == fibers[nth(0)].waiting && "a barrier was not reached by all");
    }
  } while (fibers[0].waiting != Waiting::kDone);
}

// Gives `combine` what every lane of the warp offers.
template <class T, class Combine>
void with_warp(T offer, Combine combine) {
  static T offers[32];
  offers[threadIdx.x % 32] = offer;
  pause(Waiting::kForWarp);
  combine(offers, threadIdx.x % 32);
  pause(Waiting::kForWarp);
}

}  // namespace emulator

template <class Problem>
int launch(void (*kernel)(Problem), unsigned blocks, unsigned threads, void*, Problem problem) {
  emulator::body = [&] { kernel(problem); };
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) emulator::run_block(threads);
  return 0;
}

inline const char* launch_error(int) { return "unknown"; }
inline void __syncthreads() { emulator::pause(emulator::Waiting::kForBlock); }
inline float fast_exp2(float x) { return std::exp2(x); }

template <class T>
T shuffle_xor(T value, int lanes) {
  emulator::with_warp(value, [&](const T* all, int lane) { value = all[lane ^ lanes]; });
  return value;
}

inline unsigned votes_of(bool vote) {
  unsigned votes = 0;
  emulator::with_warp(vote, [&](const bool* all, int) {
    for (int lane = 0; lane < 32; ++lane) votes |= unsigned{all[lane]} << lane;
  });
  return votes;
}

template <class T>
uint32_t pack(float low, float high) {
  return bits_as<uint16_t>(T(low)) | uint32_t{bits_as<uint16_t>(T(high))} << 16;
}

inline void copy_async(void* shared, const void* global, bool real) {
  assert((uintptr_t(shared) | uintptr_t(global)) % 16 == 0);
  std::memset(shared, 0xff, 16);
  emulator::fibers[threadIdx.x].copies.push_back([=] { real ? std::memcpy(shared, global, 16) : std::memset(shared, 0, 16); });
}

inline void wait_for_copies() {
  for (auto& copy : emulator::fibers[threadIdx.x].copies) copy();
  emulator::fibers[threadIdx.x].copies.clear();
}

template <bool kTransposed>
void load_matrices(uint32_t (&m)[4], const void* row) {
  assert(uintptr_t(row) % 16 == 0);
  emulator::with_warp(static_cast<const uint16_t*>(row), [&](const uint16_t* const* rows, int lane) {
    const int group = lane / 4, pair = lane % 4 * 2;
    for (int i = 0; i < 4; ++i) {
      const auto at = [&](int e) -> uint32_t { return kTransposed ? rows[8 * i + e][group] : rows[8 * i + group][e]; };
      m[i] = at(pair) | at(pair + 1) << 16;
    }
  });
}

template <class T>
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Fragments {
    uint32_t a[4], b[2];
  };
  emulator::with_warp(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}}, [&](const Fragments* all, int lane) {
    const auto half = [](uint32_t both, int k) { return float(bits_as<T>(uint16_t(both >> k % 2 * 16))); };
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
      for (int k = 0; k < 16; ++k)
        c[i] += half(all[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], k) * half(all[column * 4 + k % 8 / 2].b[k / 8], k);
    }
  });
}
