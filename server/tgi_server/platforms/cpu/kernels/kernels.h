// The kernels and their arguments, which native.py mirrors. Every thread of an OpenMP parallel region must
// call a kernel, and all threads have finished their work when it returns.
#pragma once

#include <cstdint>

enum Dtype { FLOAT32, BFLOAT16, FLOAT16, INT8, FP8_E4M3, FP8_E5M2, INT4, FP4 };  // as in native.py

// How a weight's inputs fall into groups, each of which has its own scales. `values` holds the end of each
// group and then, if the inputs are reordered, the index of each.
struct InputGroups {
  enum Form : int32_t { IN_INT16, IN_FLOAT32, IN_INT8 };  // what the inputs become, as in quantized.py
  int32_t count, padded_inputs, is_reordered;
  Form form;
  int32_t values[];
};

struct Weights {
  const void* panels;
  const void* scales;  // per output channel, or also per group if there are `groups`; may be null, like the rest
  const float* bias;
  const InputGroups* groups;
};

struct Linear {
  const float* input;
  float* output;
  Weights weights;
  float* workspace;  // [token][prepared_stride]
  int64_t input_stride, output_stride, inputs, outputs, dtype;
};

struct GroupedLinear {
  const float* input;       // [token][inputs], or [token][top_k][inputs] if choice_stride is not 0
  const float* expert_ids;  // [token][top_k]; floats, like every value of a replay
  float* output;            // [token][top_k][outputs]
  const Weights* weights;
  int64_t input_stride, ids_stride, output_stride, choice_stride, experts, top_k, inputs, outputs, dtype;
};

struct Heads {  // [token][head][head_dim]
  float* data;
  int64_t token_stride, head_stride;
  float* at(int64_t token, int64_t head) const { return data + token * token_stride + head * head_stride; }
};

struct TokenPositions {
  int32_t own;
  int32_t last_visible;  // never less than that of the request's token before
};

// The attention inputs that change with every step.
struct PagedMetadata {
  const int32_t* block_table;   // the requests' block ids, concatenated
  const int32_t* table_starts;  // per token: where its request's block ids start; negative for padding
  const TokenPositions* positions;
};

struct Attention {
  Heads query, key, value, output;
  void *keys, *values;
  const float *sinks, *alibi_slopes;  // per head; may be null
  // Latent attention has these in the place of `values`, each as [head][panel of outputs][input][PANEL].
  const void *key_weight, *value_weight;
  const PagedMetadata* metadata;
  int64_t heads, kv_heads, head_dim;
  int64_t rank, key_dim, value_dim;  // of latent attention; `rank` is otherwise 0
  int64_t block_size, window, is_chunked, dtype, weight_dtype;
  float scale, softcap;  // softcap and window are 0 when unused
};

struct Lora {
  const float *base, *input;
  float* output;
  const float *lora_a, *lora_b;  // [slot][max_rank][inputs] and [slot][max_rank][outputs]
  const int32_t* ranks;          // per slot
  const int32_t* slots;          // per token; negative for no adapter
  int64_t base_stride, input_stride, output_stride, inputs, outputs, max_rank;
};

// A weight with `groups` takes its input rows in a form of its own, of this many 32-bit words.
int64_t prepared_size(const Weights& weights);
void prepare_row(const Weights& weights, const float* input, float* prepared);
// Multiplies prepared rows by one strip of such a weight, on the calling thread.
void multiply_by_groups(const Weights& weights, int64_t dtype, const float* prepared, int64_t rows,
                        float* const* outputs, int64_t strip, int64_t columns);

// These say which products the processor is fast at, which decides how a weight is packed.
extern "C" int tgi_has_fast_bfloat16();
extern "C" int tgi_has_vnni();

void lora(const Lora& arguments, int64_t tokens);
// Returns the 32-bit words of an input row in the form that the weight takes, or 0 if it takes rows as they are.
int64_t prepared_stride(const Linear& arguments);
// Writes one token's input to the workspace in that form, on the calling thread.
void prepare_input(const Linear& arguments, int64_t token);
void linear(const Linear& arguments, int64_t tokens, bool is_prepared = false);
void grouped_linear(const GroupedLinear& arguments, int64_t tokens);
void attention(const Attention& arguments, int64_t tokens);
