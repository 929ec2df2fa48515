/* edge's CUDA kernels. No call allocates or synchronizes, so each can be captured in a CUDA graph.
 * Pointers are device memory, `stream` is a cudaStream_t, and sums are kept in FP32. */
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum edge_type { EDGE_FLOAT16, EDGE_BFLOAT16, EDGE_FLOAT32 };

/* A positive status is a cudaError_t. */
enum edge_status { EDGE_OK = 0, EDGE_BAD_TYPE = -1, EDGE_BAD_SIZE = -2, EDGE_NULL_POINTER = -3 };

enum { EDGE_MAX_WIDTH = 1024, EDGE_MIN_REGIONS = 4, EDGE_MAX_REGIONS = 16 };

/* A (batch, heads, rows, width) tensor whose last axis is contiguous. Strides count elements, and may be 0. */
typedef struct {
  void* data;
  int64_t batch_stride, head_stride, row_stride;
} edge_tensor;

typedef struct {
  edge_tensor query, key, value, out;
  const uint8_t* mask;     /* Nonzero where a key is valid, or null if all are. */
  int64_t mask_strides[4]; /* Over (batch, heads, queries, keys). */
  int32_t batch, heads, queries, keys, width, value_width;
  float scale, threshold;
} edge_attention;

/* Softmax attention over the valid keys whose score reaches the threshold. If none does, the first best valid
 * key counts alone. A row with no valid key gives zeros. */
int edge_sparse_attention(const edge_attention* problem, int type, void* stream);

/* For d = 2, 3, 4: the mean of relu(P[d,1][i1] + ... + P[d,d][id] + bias[d]) over all i1 < ... < id.
 * projections: (batch, regions, 9, width); bias and out: (batch, 3, width); all contiguous. */
int edge_relation_pooling(const void* projections, const void* bias, void* out, int batch, int regions,
                          int width, int type, void* stream);

enum edge_filter { EDGE_BILINEAR = 1, EDGE_BICUBIC, EDGE_LANCZOS };

/* A uint8 (height, width, 3) picture with any strides, and the contiguous (size, size, 3) that it goes to. */
typedef struct {
  const uint8_t* data;
  uint8_t* out;
  int64_t strides[3];
  int32_t height, width;
} edge_picture;

/* Stretches each picture, with antialiasing. `pictures` itself is host memory. */
int edge_resize(const edge_picture* pictures, int count, int size, int filter, void* stream);

const char* edge_status_text(int status);

#ifdef __cplusplus
}
#endif
