// The C interface: it checks the arguments and picks a kernel.
#include "attention_decode.cuh"
#include "attention_tiled.cuh"
#include "relation_pooling.cuh"
#include "resize.cuh"

namespace {

constexpr int kFewestTiledQueries = 16;

// Calls `run` with a value of the C++ type that `type` names.
template <class Run>
int with_type(int type, Run run) {
  switch (type) {
    case EDGE_FLOAT16: return run(f16());
    case EDGE_BFLOAT16: return run(bf16());
    case EDGE_FLOAT32: return run(float());
    default: return EDGE_BAD_TYPE;
  }
}

template <class Problem>
int launch_blocks(void (*kernel)(Problem), int64_t blocks, int threads, void* stream, const Problem& problem) {
  return blocks > INT_MAX ? EDGE_BAD_SIZE : launch(kernel, blocks, threads, stream, problem);
}

// Whether every row can be read in whole 16-byte vectors.
template <class T>
bool is_aligned(const edge_tensor& t, int width) {
  const uint64_t strides = (t.batch_stride | t.head_stride | t.row_stride) * sizeof(T);
  return (reinterpret_cast<uintptr_t>(t.data) | strides) % 16 == 0 && width % kVector == 0;
}

template <class T>
int attention(const edge_attention& p, void* stream) {
  const auto run = [&](void (*kernel)(edge_attention), int queries, int threads) {
    return launch_blocks(kernel, int64_t{p.batch} * p.heads * ceil_div(p.queries, queries), threads, stream, p);
  };
  if (!is_aligned<T>(p.key, p.width) || !is_aligned<T>(p.value, p.value_width))
    return run(decode::attention<T, 1, false>, 1, decode::kThreads);
  if constexpr (sizeof(T) == 2) {
    const int width = p.width > p.value_width ? p.width : p.value_width;
    if (p.queries >= kFewestTiledQueries && width <= tiled::kMaxWidth && is_aligned<T>(p.query, p.width) &&
        is_aligned<T>(p.out, p.value_width))
      return run(width <= 64 ? tiled::attention<T, 64> : tiled::attention<T, 128>, tiled::kTile, tiled::kThreads);
  }
  if (p.queries == 1) return run(decode::attention<T, 1, true>, 1, decode::kThreads);
  return run(decode::attention<T, 4, true>, 4, decode::kThreads);
}

}  // namespace

int edge_sparse_attention(const edge_attention* problem, int type, void* stream) {
  if (!problem) return EDGE_NULL_POINTER;
  const edge_attention& p = *problem;
  if (p.batch < 0 || p.heads < 0 || p.queries < 0 || p.keys < 1 || p.width < 1 || p.value_width < 1 ||
      p.width > EDGE_MAX_WIDTH || p.value_width > EDGE_MAX_WIDTH || (p.queries | p.keys) >> 30)
    return EDGE_BAD_SIZE;
  if (!p.batch || !p.heads || !p.queries) return EDGE_OK;
  if (!p.query.data || !p.key.data || !p.value.data || !p.out.data) return EDGE_NULL_POINTER;
  return with_type(type, [&](auto zero) { return attention<decltype(zero)>(p, stream); });
}

int edge_relation_pooling(const void* projections, const void* bias, void* out, int batch, int regions,
                          int width, int type, void* stream) {
  if (batch < 0 || width < 0 || width >> 30 || regions < EDGE_MIN_REGIONS || regions > EDGE_MAX_REGIONS)
    return EDGE_BAD_SIZE;
  if (!batch || !width) return EDGE_OK;
  if (!projections || !bias || !out) return EDGE_NULL_POINTER;
  const relations::Problem problem = {projections, bias, out, regions, width};
  const int threads = kWarp * (regions <= 8 ? relations::kMaxWarps / 2 : relations::kMaxWarps);
  return with_type(type, [&](auto zero) {
    const int64_t blocks = int64_t{batch} * ceil_div(width, kWarp);
    return launch_blocks(relations::pool<decltype(zero)>, blocks, threads, stream, problem);
  });
}

int edge_resize(const edge_picture* pictures, int count, int size, int filter, void* stream) {
  if (count < 0 || size < 1 || size > 8192 || filter < EDGE_BILINEAR || filter > EDGE_LANCZOS) return EDGE_BAD_SIZE;
  if (count && !pictures) return EDGE_NULL_POINTER;
  void (*const kernels[])(resize::Problem) = {resize::stretch<1>, resize::stretch<2>, resize::stretch<3>};
  for (int done = 0; done < count;) {
    resize::Problem problem = {{}, size};
    int taken = 0;
    for (; taken < resize::kPictures && done < count; ++taken) {
      const edge_picture& picture = problem.pictures[taken] = pictures[done++];
      if (picture.height < 1 || picture.width < 1) return EDGE_BAD_SIZE;
      if (!picture.data || !picture.out) return EDGE_NULL_POINTER;
    }
    const int64_t blocks = int64_t{taken} * ceil_div(size * size, resize::kThreads);
    if (const int status = launch_blocks(kernels[filter - 1], blocks, resize::kThreads, stream, problem)) return status;
  }
  return EDGE_OK;
}

const char* edge_status_text(int status) {
  switch (status) {
    case EDGE_OK: return "no error";
    case EDGE_BAD_TYPE: return "the type is not FP16, BF16 or FP32";
    case EDGE_BAD_SIZE: return "a size is out of range";
    case EDGE_NULL_POINTER: return "a pointer is null";
    default: return launch_error(status);
  }
}
