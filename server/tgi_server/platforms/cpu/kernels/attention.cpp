// Causal paged attention, which reads the KV cache in place. One routine serves both prefill and decode.
// Keys are [block][kv head][panel of tokens][head_dim][PANEL]; values are [block][kv head][token][head_dim].
// Latent attention has only keys, laid out as values are. Their first `rank` columns are its values.
// In an 8-bit cache, each panel of tokens is followed by their scales, in bfloat16.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels.h"
#include "vector.h"

namespace {

struct Problem : Attention, PagedMetadata {
  int64_t tokens;
  int64_t token_size;  // what one head of one token takes in the cache, with its scale

  // Returns the offset of one head's block, which is the same in the key and the value cache.
  int64_t block_offset(int64_t token, int64_t kv_head, int64_t position) const {
    return (block_table[table_starts[token] + position / block_size] * kv_heads + kv_head) * block_size * token_size;
  }
  // Returns the offsets of `count` panels, starting at `position`, without a division for each panel.
  const int64_t* panel_offsets(int64_t token, int64_t kv_head, int64_t position, int64_t count) const {
    static thread_local std::vector<int64_t> offsets;
    offsets.resize(count);
    const int32_t* block = block_table + table_starts[token] + position / block_size;
    int64_t slot = position % block_size;
    for (int64_t& offset : offsets) {
      offset = ((*block * kv_heads + kv_head) * block_size + slot) * token_size;
      if ((slot += PANEL) == block_size) slot = 0, block++;
    }
    return offsets.data();
  }
  int64_t first_visible(int64_t token) const {
    if (!window) return 0;
    const int64_t position = positions[token].own;
    return is_chunked ? position / window * window : std::max<int64_t>(0, position + 1 - window);
  }
};

// Query rows of one request that share a KV head. Row r is token r / group and head r % group of the group.
struct Rows {
  int64_t first;
  int count;
};

// Soft-caps each score to limit * tanh(score / limit).
void soft_cap(float* scores, int64_t length, float limit) {
  for (int64_t at = 0; at < length; at += LANES) {
    const Floats score = load(scores + at), decay = exponential((score < 0 ? score : -score) * (2 / limit));
    const Floats size = limit * (1 - decay) / (1 + decay);
    store(scores + at, score < 0 ? -size : size);
  }
}

// Subtracts from each score the slope times its distance from the query, whose own score is at `own`.
void add_alibi(float* scores, int64_t length, float slope, int64_t own) {
  Floats lanes;
  for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
  for (int64_t at = 0; at < length; at += LANES)
    store(scores + at, multiply_add(splat(slope), lanes + float(at - own), load(scores + at)));
}

// Turns scores into unnormalized softmax weights, and returns their sum with the weight of the sink.
float softmax_weights(float* scores, int64_t length, float sink) {
  Floats maxima = splat(sink), sums = {};
  for (int64_t at = 0; at < length; at += LANES) maxima = load(scores + at) > maxima ? load(scores + at) : maxima;
  const float maximum = max_of_lanes(maxima);
  for (int64_t at = 0; at < length; at += LANES) {
    const Floats weights = exponential(load(scores + at) - maximum);
    store(scores + at, weights);
    sums += weights;
  }
  return sum_of_lanes(sums) + exponential(splat(sink - maximum))[0];
}

template <class Stored>
constexpr bool HAS_SCALES = sizeof(Stored) == 1;

// Stores one head's vector in a panel, whose elements for it lie `step` apart from `first` on.
template <class Stored>
INLINE void store_head(const float* vector, int64_t dim, Stored* panel, int64_t slot, int64_t first, int64_t step) {
  if constexpr (HAS_SCALES<Stored>) {
    int32_t peak = 0;  // as integers, a NaN is the largest magnitude, and so reaches the scale
    for (int64_t d = 0; d < dim; d++) peak = std::max(peak, read_as<int32_t>(vector + d) & 0x7fffffff);
    BFloat16* stored = reinterpret_cast<BFloat16*>(panel + PANEL * dim) + slot;
    store_scalar(stored, std::max(read_as<float>(&peak), 1e-20f) / Stored::LARGEST);
    const uint32_t bits = uint32_t(stored->bits) << 16;
    for (int64_t d = 0; d < dim; d++)
      store_scalar(panel + first + d * step, std::clamp(vector[d] / read_as<float>(&bits), -Stored::LARGEST, Stored::LARGEST));
  } else {
    for (int64_t d = 0; d < dim; d++) store_scalar(panel + first + d * step, vector[d]);
  }
}

template <class Stored>
void store_token(const Problem& p, int64_t token) {
  const int64_t position = p.positions[token].own, slot = position % PANEL, dim = p.head_dim;
  for (int64_t head = 0; head < p.kv_heads; head++) {
    const int64_t panel = p.block_offset(token, head, position) + (position % p.block_size - slot) * p.token_size;
    Stored* keys = static_cast<Stored*>(p.keys) + panel;
    if (p.rank) {
      store_head(p.key.at(token, head), dim, keys, slot, slot * dim, 1);
      continue;
    }
    store_head(p.key.at(token, head), dim, keys, slot, slot, PANEL);
    store_head(p.value.at(token, head), dim, static_cast<Stored*>(p.values) + panel, slot, slot * dim, 1);
  }
}

// Multiplies each row's scores or weights for one panel of tokens by those tokens' scales.
template <int ROWS, class Stored>
INLINE void apply_scales(const Stored* panel, int64_t dim, float* scores, int64_t length) {
  if constexpr (HAS_SCALES<Stored>) {
    UNROLL for (int at = 0; at < PANEL; at += LANES) {
      const Floats scales = load(reinterpret_cast<const BFloat16*>(panel + PANEL * dim) + at) * Stored::UNIT;
      UNROLL for (int row = 0; row < ROWS; row++) store(scores + row * length + at, load(scores + row * length + at) * scales);
    }
  }
}

// Sums a vector's lanes by halves, which takes fewer instructions than one lane at a time.
INLINE float sum_by_halves(Floats lanes) {
  UNROLL for (int half = LANES / 2; half; half /= 2) {
    Floats swapped;
    UNROLL for (int lane = 0; lane < LANES; lane++) swapped[lane] = lanes[lane ^ half];
    lanes += swapped;
  }
  return lanes[0];
}

// Scores one panel of tokens whose keys lie token by token.
template <int ROWS, class Stored>
INLINE void score_latents(const float* queries, const Stored* latents, int64_t dim, float* scores, int64_t length) {
  constexpr int TOKENS = ACCUMULATORS / TILE_ROWS;
  for (int first = 0; first < PANEL; first += TOKENS) {
    Floats sums[ROWS][TOKENS] = {};
    for (int64_t d = 0; d < dim; d += LANES) {
      Floats keys[TOKENS];
      UNROLL for (int at = 0; at < TOKENS; at++) keys[at] = load(latents + (first + at) * dim + d);
      UNROLL for (int row = 0; row < ROWS; row++) {
        const Floats query = load(queries + row * dim + d);
        UNROLL for (int at = 0; at < TOKENS; at++) sums[row][at] = multiply_add(query, keys[at], sums[row][at]);
      }
    }
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int at = 0; at < TOKENS; at++) scores[row * length + first + at] = sum_by_halves(sums[row][at]);
    }
  }
}

template <int ROWS, class Stored>
__attribute__((noinline)) void attend(const Problem& p, int64_t first_row, int64_t kv_head) {
  const int64_t group = p.heads / p.kv_heads, dim = p.head_dim, first_token = first_row / group;
  const int64_t first_visible = p.first_visible(first_token), begin = first_visible / PANEL * PANEL;
  const int64_t end = p.positions[(first_row + ROWS - 1) / group].last_visible + 1;
  const int64_t length = (end - begin + PANEL - 1) / PANEL * PANEL;
  float *queries = thread_buffer<Problem>(ROWS * (dim + length)), *scores = queries + ROWS * dim, *outputs[ROWS], totals[ROWS];

  for (int row = 0; row < ROWS; row++) {
    const int64_t token = (first_row + row) / group, head = kv_head * group + (first_row + row) % group;
    for (int64_t d = 0; d < dim; d++) queries[row * dim + d] = p.query.at(token, head)[d] * p.scale;
    outputs[row] = p.output.at(token, head);
  }
  const int64_t panels = length / PANEL, *offsets = p.panel_offsets(first_token, kv_head, begin, panels);
  const Stored *keys = static_cast<const Stored*>(p.keys), *values = p.rank ? keys : static_cast<const Stored*>(p.values);
  // Only a request's first tile needs prefetching: later tiles find its blocks in the CPU cache.
  const bool is_cold = first_token == 0 || p.table_starts[first_token - 1] != p.table_starts[first_token];

  for (int64_t panel = 0; panel < panels; panel++) {
    // Blocks are scattered in memory, so the hardware prefetcher cannot predict them.
    for (int64_t at = 0; is_cold && at < PANEL * p.token_size; at += 64 / sizeof(Stored)) {
      __builtin_prefetch(keys + offsets[std::min(panel + 2, panels - 1)] + at);
      __builtin_prefetch(values + offsets[panel] + at, 0, 2);
    }
    if (p.rank) {
      score_latents<ROWS>(queries, keys + offsets[panel], dim, scores + panel * PANEL, length);
    } else {
      Tile<ROWS, 1> tile;
      tile.add(queries, dim, keys + offsets[panel], PANEL, 0, dim);
      UNROLL for (int row = 0; row < ROWS; row++) tile.write(row, scores + row * length + panel * PANEL);
    }
    apply_scales<ROWS>(keys + offsets[panel], dim, scores + panel * PANEL, length);
  }
  for (int row = 0; row < ROWS; row++) {
    const int64_t token = (first_row + row) / group, head = kv_head * group + (first_row + row) % group;
    float* row_scores = scores + row * length;
    if (p.softcap) soft_cap(row_scores, length, p.softcap);
    if (p.alibi_slopes) add_alibi(row_scores, length, p.alibi_slopes[head], p.positions[token].own - begin);
    std::fill(row_scores, row_scores + p.first_visible(token) - begin, -INFINITY);
    std::fill(row_scores + p.positions[token].last_visible + 1 - begin, row_scores + length, -INFINITY);
    totals[row] = softmax_weights(row_scores, length, p.sinks ? p.sinks[head] : -INFINITY);
  }
  for (int64_t panel = 0; HAS_SCALES<Stored> && panel < panels; panel++)
    apply_scales<ROWS>(values + offsets[panel], dim, scores + panel * PANEL, length);
  // Read only the slots that this request wrote, because stale data in the others may be NaN.
  for (int64_t d = 0; d < (p.rank ? p.rank : dim); d += PANEL) {
    Tile<ROWS, 1> tile;
    for (int64_t panel = 0; panel < panels; panel++)
      tile.add(scores + panel * PANEL, length, values + offsets[panel] + d, dim, 0,
               std::min<int64_t>(PANEL, end - begin - panel * PANEL));
    UNROLL for (int row = 0; row < ROWS; row++) {
      UNROLL for (int v = 0; v < PANEL_VECTORS; v++) store(outputs[row] + d + v * LANES, tile.sums[row][v] / totals[row]);
    }
  }
}

template <class Stored>
void run(const Problem& p) {
  const int64_t group = p.heads / p.kv_heads;
  std::vector<Rows> tiles;
  for (int64_t token = 0, next; token < p.tokens; token = next) {
    for (next = token + 1; next < p.tokens && p.table_starts[next] == p.table_starts[token];) next++;
    if (p.table_starts[token] >= 0)
      for (int64_t row = token * group; row < next * group; row += TILE_ROWS)
        tiles.push_back({row, static_cast<int>(std::min<int64_t>(TILE_ROWS, next * group - row))});
  }
  const int64_t count = tiles.size();
#pragma omp for
  for (int64_t token = 0; token < p.tokens; token++) {
    if (p.table_starts[token] >= 0) store_token<Stored>(p, token);
    else std::fill_n(p.output.at(token, 0), p.heads * p.output.head_stride, 0.f);
  }
#pragma omp for schedule(dynamic)
  for (int64_t task = 0; task < count * p.kv_heads; task++) {
    const Rows rows = tiles[task % count];
    with_rows(rows.count, [&](auto constant) { attend<constant.value, Stored>(p, rows.first, task / count); });
  }
}

// Multiplies each head of each token by that head's matrix.
template <class Stored>
void project(const Problem& p, Heads input, int64_t inputs, const void* weight, Heads output, int64_t outputs) {
  const int64_t panels = outputs / PANEL;
#pragma omp for schedule(guided)
  for (int64_t task = 0; task < p.heads * panels; task++) {
    const int64_t head = task / panels;
    const Stored* panel = static_cast<const Stored*>(weight) + task * inputs * PANEL;
    for (int64_t token = 0; token < p.tokens; token += TILE_ROWS)
      with_rows(std::min<int64_t>(TILE_ROWS, p.tokens - token), [&](auto rows) {
        Tile<rows.value, 1> tile;
        tile.add(input.at(token, head), input.token_stride, panel, PANEL, 0, inputs);
        for (int row = 0; row < rows.value; row++) tile.write(row, output.at(token + row, head) + task % panels * PANEL);
      });
  }
}

void run_any(const Problem& p) {
  switch (p.dtype) {
    case FLOAT32: return run<float>(p);
    case BFLOAT16: return run<BFloat16>(p);
    case FLOAT16: return run<Float16>(p);
    case INT8: return run<Int8>(p);
    case FP8_E4M3: return run<E4M3>(p);
    default: return run<E5M2>(p);
  }
}

// Projects the queries down, attends to the latents, and projects the outputs up.
template <class Weight>
void run_absorbed(const Problem& p) {
  float* buffer;
#pragma omp single copyprivate(buffer)
  buffer = thread_buffer<Heads>(p.tokens * p.heads * (p.head_dim + p.rank));
  Problem absorbed = p;
  absorbed.query = {buffer, p.heads * p.head_dim, p.head_dim};
  absorbed.output = {buffer + p.tokens * p.heads * p.head_dim, p.heads * p.rank, p.rank};
#pragma omp for nowait
  for (int64_t token = 0; token < p.tokens; token++)
    for (int64_t head = 0; head < p.heads; head++)
      std::copy_n(p.query.at(token, head) + p.key_dim, p.head_dim - p.rank, absorbed.query.at(token, head) + p.rank);
  project<Weight>(p, p.query, p.key_dim, p.key_weight, absorbed.query, p.rank);
  run_any(absorbed);
  project<Weight>(p, absorbed.output, p.rank, p.value_weight, p.output, p.value_dim);
}

}  // namespace

void attention(const Attention& arguments, int64_t tokens) {
  const int64_t scale_size = arguments.dtype >= INT8 ? sizeof(BFloat16) : 0;
  const Problem problem{arguments, *arguments.metadata, tokens, arguments.head_dim + scale_size};
  if (!problem.rank) run_any(problem);
  else if (problem.weight_dtype == FLOAT32) run_absorbed<float>(problem);
  else if (problem.weight_dtype == BFLOAT16) run_absorbed<BFloat16>(problem);
  else run_absorbed<Float16>(problem);
}
