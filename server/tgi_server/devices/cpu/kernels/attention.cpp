// Causal attention over a paged cache, read in place. One routine serves prompts and single tokens.
// Keys are [block][kv head][panel of tokens][head_dim][PANEL]; values are [block][kv head][token][head_dim].
#include <algorithm>
#include <cmath>
#include <vector>

#include "vector.h"

namespace {

struct Heads {  // [token][head][head_dim]
  const float* data;
  int64_t token_stride, head_stride;
  const float* at(int64_t token, int64_t head) const { return data + token * token_stride + head * head_stride; }
};

struct Problem {
  Heads query, key, value;
  void *keys, *values;
  const int32_t* tables;        // the requests' block ids, one list after another
  const int32_t* table_starts;  // per token; negative for padding
  const int32_t* positions;     // per token
  float* output;
  int64_t tokens, heads, kv_heads, head_dim, block_size, window;
  float scale;

  // Where a block of one head starts, in either cache.
  int64_t block_offset(int64_t token, int64_t kv_head, int64_t position) const {
    return (tables[table_starts[token] + position / block_size] * kv_heads + kv_head) * block_size * head_dim;
  }
  int64_t first_visible(int64_t token) const { return window ? std::max<int64_t>(0, positions[token] + 1 - window) : 0; }
};

// Rows of one request that share a kv head: row r is token r / group, and query head r % group of the group.
struct Rows {
  int64_t first;
  int count;
};

// For x <= 0. NaN stays NaN.
INLINE Floats exponential(Floats x) {
  const Floats round = splat(12582912.f);  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  const Floats shifted = multiply_add(x, splat(1.44269504f), round), power = shifted - round;
  const Floats rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), x));
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
    series = multiply_add(series, rest, splat(term));
  const Floats result = series * (Floats)((((Ints)shifted & 0x1ff) + 127 & 0x1ff) << 23);
  return x < -87.f ? Floats{} : result;
}

// Turns scores into unnormalised weights, and returns their sum.
float weigh(float* scores, int64_t length) {
  Floats peaks = splat(-INFINITY), sums = {};
  for (int64_t at = 0; at < length; at += LANES) peaks = load(scores + at) > peaks ? load(scores + at) : peaks;
  float peak = -INFINITY, sum = 0;
  for (int lane = 0; lane < LANES; lane++) peak = std::max(peak, peaks[lane]);
  for (int64_t at = 0; at < length; at += LANES) {
    const Floats weights = exponential(load(scores + at) - peak);
    store(scores + at, weights);
    sums += weights;
  }
  for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
  return sum;
}

template <class Stored>
void store_token(const Problem& p, int64_t token) {
  const int64_t position = p.positions[token], slot = position % p.block_size;
  for (int64_t head = 0; head < p.kv_heads; head++) {
    const int64_t block = p.block_offset(token, head, position);
    Stored* keys = static_cast<Stored*>(p.keys) + block + slot / PANEL * PANEL * p.head_dim + slot % PANEL;
    Stored* values = static_cast<Stored*>(p.values) + block + slot * p.head_dim;
    for (int64_t d = 0; d < p.head_dim; d++) {
      narrow(keys + d * PANEL, p.key.at(token, head)[d]);
      narrow(values + d, p.value.at(token, head)[d]);
    }
  }
}

template <int ROWS, class Stored>
__attribute__((noinline)) void attend(const Problem& p, int64_t first_row, int64_t kv_head) {
  const int64_t group = p.heads / p.kv_heads, dim = p.head_dim, first_token = first_row / group;
  const int64_t first_visible = p.first_visible(first_token), begin = first_visible / PANEL * PANEL;
  const int64_t end = p.positions[(first_row + ROWS - 1) / group] + 1;
  const int64_t length = (end - begin + PANEL - 1) / PANEL * PANEL;
  static thread_local std::vector<float> scratch;
  scratch.resize(std::max<size_t>(scratch.size(), ROWS * (dim + length)));
  float *queries = scratch.data(), *scores = queries + ROWS * dim, *outputs[ROWS], totals[ROWS];

  for (int row = 0; row < ROWS; row++) {
    const int64_t token = (first_row + row) / group, head = kv_head * group + (first_row + row) % group;
    for (int64_t d = 0; d < dim; d++) queries[row * dim + d] = p.query.at(token, head)[d] * p.scale;
    outputs[row] = p.output + (token * p.heads + head) * dim;
  }
  const auto locate = [&](void* cache, int64_t position) {
    return static_cast<const Stored*>(cache) + p.block_offset(first_token, kv_head, position) +
           position % p.block_size * dim;
  };

  for (int64_t position = begin; position < end; position += PANEL) {
    // Blocks lie scattered, where the hardware cannot foresee them.
    const Stored *next_keys = locate(p.keys, position + PANEL < end ? position + PANEL : position),
                 *values = locate(p.values, position);
    for (int64_t at = 0; at < PANEL * dim; at += 64 / sizeof(Stored)) {
      __builtin_prefetch(next_keys + at);
      __builtin_prefetch(values + at, 0, 2);
    }
    Tile<ROWS, 1> tile;
    tile.add(queries, dim, locate(p.keys, position), PANEL, 0, dim);
    UNROLL for (int row = 0; row < ROWS; row++) tile.write(row, scores + row * length + position - begin);
  }
  for (int row = 0; row < ROWS; row++) {
    const int64_t token = (first_row + row) / group;
    float* own = scores + row * length;
    std::fill(own, own + p.first_visible(token) - begin, -INFINITY);
    std::fill(own + p.positions[token] + 1 - begin, own + length, -INFINITY);
    totals[row] = weigh(own, length);
  }
  // Only slots that this request wrote are read: what an earlier owner left there may be NaN.
  for (int64_t d = 0; d < dim; d += PANEL) {
    Tile<ROWS, 1> tile;
    for (int64_t position = begin; position < end; position += PANEL)
      tile.add(scores + position - begin, length, locate(p.values, position) + d, dim, 0,
               std::min<int64_t>(PANEL, end - position));
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) store(outputs[row] + d + v * LANES, tile.sums[row][v] / totals[row]);
    }
  }
}

template <class Stored>
void run(const Problem& p, int threads) {
  const int64_t group = p.heads / p.kv_heads, width = p.heads * p.head_dim;
  std::vector<Rows> tiles;
  for (int64_t token = 0, next; token < p.tokens; token = next) {
    for (next = token + 1; next < p.tokens && p.table_starts[next] == p.table_starts[token];) next++;
    if (p.table_starts[token] < 0) std::fill(p.output + token * width, p.output + next * width, 0.f);
    else
      for (int64_t row = token * group; row < next * group; row += TILE_ROWS)
        tiles.push_back({row, static_cast<int>(std::min<int64_t>(TILE_ROWS, next * group - row))});
  }
  const int64_t count = tiles.size();
#pragma omp parallel num_threads(threads)
  {
#pragma omp for
    for (int64_t token = 0; token < p.tokens; token++)
      if (p.table_starts[token] >= 0) store_token<Stored>(p, token);
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < count * p.kv_heads; task++) {
      const Rows rows = tiles[task % count];
      with_rows(rows.count, [&](auto constant) { attend<constant.value, Stored>(p, rows.first, task / count); });
    }
  }
}

}  // namespace

extern "C" void tgi_attention(const float* query, int64_t query_token_stride, int64_t query_head_stride,
                              const float* key, int64_t key_token_stride, int64_t key_head_stride,
                              const float* value, int64_t value_token_stride, int64_t value_head_stride,
                              void* keys, void* values, const int32_t* tables, const int32_t* table_starts,
                              const int32_t* positions, float* output, int64_t tokens, int64_t heads,
                              int64_t kv_heads, int64_t head_dim, int64_t block_size, int64_t window,
                              int64_t dtype, int64_t threads, float scale) {
  const Problem problem{{query, query_token_stride, query_head_stride},
                        {key, key_token_stride, key_head_stride},
                        {value, value_token_stride, value_head_stride},
                        keys, values, tables, table_starts, positions, output,
                        tokens, heads, kv_heads, head_dim, block_size, window, scale};
  with_stored_type(dtype, [&](auto* type) { run<std::remove_pointer_t<decltype(type)>>(problem, threads); });
}
