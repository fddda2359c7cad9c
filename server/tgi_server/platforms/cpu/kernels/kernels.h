// The kernels' arguments, mirrored in native.py. Every thread of a parallel region calls a kernel, and all
// have finished when it returns.
#pragma once

#include <cstdint>

struct Linear {
  const float* input;
  float* output;
  const void* panels;
  const float *scales, *bias;  // by output; either may be null
  void* workspace;
  int64_t input_stride, output_stride, inputs, outputs, dtype;
};

struct Heads {  // [token][head][head_dim]
  float* data;
  int64_t token_stride, head_stride;
  float* at(int64_t token, int64_t head) const { return data + token * token_stride + head * head_stride; }
};

struct Places {
  const int32_t* tables;        // the requests' block ids, one list after another
  const int32_t* table_starts;  // per token; negative for padding
  const int32_t* positions;     // per token
};

struct Attention {
  Heads query, key, value, output;
  void *keys, *values;
  const Places* places;
  int64_t heads, kv_heads, head_dim, block_size, window, dtype;
  float scale, softcap;  // the second is 0 for none, like the window
};

struct Lora {
  const float *base, *input;
  float* output;
  const float *down, *up;  // [slot][most_rank][inputs], and [slot][most_rank][outputs]
  const int32_t* ranks;    // per slot
  const int32_t* slots;    // per token; negative for none
  int64_t base_stride, input_stride, output_stride, inputs, outputs, most_rank;
};

void lora(const Lora& arguments, int64_t tokens);
void linear(const Linear& arguments, int64_t tokens);
void attention(const Attention& arguments, int64_t tokens);
